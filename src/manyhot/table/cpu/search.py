"""The rows of a table in the host's memory that have the greatest dot products with some queries.

Rows are scored a block at a time, so that the scores stay in the cache and never add up to much.
"""

import numpy as np
import torch
from torch import Tensor

from manyhot.arrays import Array
from manyhot.kernels.compiler import parallel
from manyhot.kernels.cpu import search
from manyhot.kernels.devices import cpu_threads
from manyhot.table.backend import weight_type
from manyhot.table.cpu.table import Table

# The most numbers in a block of rows, and in its scores.
_NUMBERS_PER_BLOCK = 1 << 19
_FEWEST_ROWS = 256
# For so few, reading the rows takes all the time, and a matrix product reads them more slowly.
_FEW_QUERIES = 8


def top_k(
    table: Table, members: Array, ids_by_row: Array, queries: Tensor, k: int
) -> tuple[Tensor, Tensor]:
    """`Backend.top_k`, among the rows that `Table.members` has listed."""
    count, width = queries.shape
    shape = count, min(k, len(members))
    best = np.full(shape, -np.inf, table.dtype)
    best_rows = np.full(shape, -1, np.int32)
    are_few = count <= _FEW_QUERIES
    score = _score_in_place if are_few else _score_by_product
    length = max(_NUMBERS_PER_BLOCK // max(count, 1 if are_few else width), _FEWEST_ROWS)
    room = queries.new_empty(count * length)
    for start in range(0, len(members) if count else 0, length):
        rows = members[start : start + length]
        scores = room[: count * len(rows)].view(count, -1)
        score(table, rows, queries, scores)
        threads = parallel.threads_for(scores.numel(), cpu_threads())
        parallel.run(search.keep_best, count, threads, scores.numpy(), rows, best, best_rows)
    scores, order = torch.from_numpy(best).sort(descending=True, stable=True)
    return scores, torch.from_numpy(ids_by_row[best_rows]).gather(1, order)


def _score_in_place(table: Table, rows: Array, queries: Tensor, scores: Tensor) -> None:
    threads = parallel.threads_for(len(rows) * queries.numel(), cpu_threads())
    arguments = table.weight_matrix, rows, queries.contiguous().numpy(), scores.numpy()
    real: type = table.dtype.type
    parallel.run(search.score_rows(real), len(rows), threads, *arguments)


def _score_by_product(table: Table, rows: Array, queries: Tensor, scores: Tensor) -> None:
    weights = torch.from_numpy(table.rows).view(weight_type(table))[:, : queries.shape[1]]
    if rows[-1] - rows[0] == len(rows) - 1:
        block = weights[rows[0] : rows[-1] + 1]
    else:
        block = weights.index_select(0, torch.from_numpy(rows))
    torch.mm(queries, block.to(queries.dtype).T, out=scores)
