"""The rows of a table on a GPU that have the greatest dot products with some queries."""

import torch
from torch import Tensor

from manyhot.table.gpu.table import GpuTable

# The most numbers in a block of rows, and in its scores.
_NUMBERS_PER_BLOCK = 1 << 24
_FEWEST_ROWS = 256


def top_k(table: GpuTable, queries: Tensor, k: int, field: int) -> tuple[Tensor, Tensor]:
    ids, rows = table.members(field)
    length = max(_NUMBERS_PER_BLOCK // max(queries.shape), _FEWEST_ROWS)
    best = queries.new_empty(len(queries), 0)
    best_ids = ids.new_empty(len(queries), 0)
    for start in range(0, len(rows), length):
        block = slice(start, start + length)
        scores = queries @ table.weights(rows[block]).to(queries.dtype).T
        scores, places = scores.topk(min(k, scores.shape[1]))
        scores = torch.cat([best, scores], 1)
        best, kept = scores.topk(min(k, scores.shape[1]))
        best_ids = torch.cat([best_ids, ids[block][places]], 1).gather(1, kept)
    return best, best_ids
