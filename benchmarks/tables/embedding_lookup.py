"""Lookup, backward and an Adagrad step, against FBGEMM and torch.

manyhot gets raw 64-bit IDs and its peers get ready row numbers, each in the layout and integer
type that suits it. Needs the `bench` extra and about 8 GB of memory.
"""

import argparse
import itertools
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator

import numpy as np
import torch
from fbgemm_gpu import split_table_batched_embeddings_ops_training as fbgemm

import manyhot as mh
from benchmarks.common.table import Table, ratio_text
from benchmarks.common.timing import OURS, SpeedTable, measure

FIELDS, IDS_PER_FIELD, BATCH, RATE = 26, 200_000, 4096, 0.01
# Batches take turns, so that the cache holds no more of the next one than it would in training.
BATCHES = 8
RANDOM = np.random.default_rng(0)
RAW_IDS = RANDOM.integers(-(2**63), 2**63 - 1, IDS_PER_FIELD)
# The lengths of the bags in each kind of case.
KINDS = {"training": (1, 20), "cold": (1, 20), "small": (1, 20), "inference": (1, 2, 20)}

Call = Callable[[], object]
Lookup = Callable[[], torch.Tensor]


class Manyhot:
    """Like its peers, it turns batches of row numbers (samples, fields, length) into a lookup."""

    def __init__(self, width: int, *, empty: bool = False) -> None:
        self.layer = mh.nn.DynamicEmbeddingBag(width, fields=FIELDS)
        self.optimizer = mh.optim.Adagrad(self.layer.parameters(), lr=RATE)
        for piece in () if empty else torch.from_numpy(RAW_IDS).split(10_000):
            self.layer(piece.view(-1, 1, 1).expand(-1, FIELDS, 1))

    def lookup(self, batches: list[np.ndarray]) -> Lookup:
        ids = in_turn([RAW_IDS[rows] for rows in batches])
        return lambda: self.layer(next(ids))


class Fbgemm:
    optimizer = None  # It updates its rows in backward.

    def __init__(self, width: int) -> None:
        place = fbgemm.EmbeddingLocation.HOST, fbgemm.ComputeDevice.CPU
        self.layer = fbgemm.SplitTableBatchedEmbeddingBagsCodegen(
            [(IDS_PER_FIELD, width, *place)] * FIELDS,
            optimizer=fbgemm.OptimType.EXACT_ADAGRAD,
            learning_rate=RATE,
            bounds_check_mode=fbgemm.BoundsCheckMode.NONE,
        )

    def lookup(self, batches: list[np.ndarray]) -> Lookup:
        offsets = torch.arange(0, batches[0].size + 1, batches[0].shape[2])
        rows = in_turn([rows.transpose(1, 0, 2).flatten() for rows in batches])
        return lambda: self.layer(next(rows), offsets)


class Torch:
    def __init__(self, width: int) -> None:
        self.layer = torch.nn.EmbeddingBag(FIELDS * IDS_PER_FIELD, width, mode="sum", sparse=True)
        self.optimizer = torch.optim.Adagrad(self.layer.parameters(), lr=RATE)

    def lookup(self, batches: list[np.ndarray]) -> Lookup:
        first_rows = np.arange(FIELDS)[:, None] * IDS_PER_FIELD
        rows = in_turn([(rows + first_rows).reshape(-1, rows.shape[2]) for rows in batches])
        return lambda: self.layer(next(rows))


PEERS = {"FBGEMM": Fbgemm, "torch": Torch}
Contender = Manyhot | Fbgemm | Torch


def in_turn(arrays: list[np.ndarray]) -> Iterator[torch.Tensor]:
    return itertools.cycle([torch.from_numpy(array) for array in arrays])


def train(out: torch.Tensor, grad: torch.Tensor, optimizer: torch.optim.Optimizer | None) -> None:
    out.backward(grad.view(out.shape))
    if optimizer:
        optimizer.step()
        optimizer.zero_grad()


def call_for(kind: str, contender: Contender, batches: list[np.ndarray], width: int) -> Call:
    contender.layer.train(kind != "inference")
    look_up, grad = contender.lookup(batches), torch.randn(len(batches[0]), FIELDS, width)
    if kind == "inference":
        return torch.no_grad()(look_up)
    if kind != "cold" or not isinstance(contender, Manyhot):
        return lambda: train(look_up(), grad, contender.optimizer)
    ids = torch.from_numpy(RAW_IDS[batches[0]])

    def on_an_empty_table() -> None:
        fresh = Manyhot(width, empty=True)
        # The first step lays out the optimizer's state, which a table does once in its life.
        train(fresh.layer(ids[:1]), grad[:1], fresh.optimizer)
        train(fresh.layer(ids), grad, fresh.optimizer)

    return on_an_empty_table


def batches_for(kind: str, length: int, exponent: float) -> list[np.ndarray]:
    """The k-th commonest ID has a chance in proportion to k^-exponent. Cold IDs never repeat."""
    samples = 32 if kind == "small" else BATCH
    shape = samples, FIELDS, length
    if kind == "cold":
        orders = (RANDOM.permutation(IDS_PER_FIELD)[: samples * length] for _ in range(BATCHES))
        return [np.broadcast_to(x.reshape(samples, 1, length), shape).copy() for x in orders]
    chances = np.arange(1, IDS_PER_FIELD + 1) ** -exponent
    rows, count = RANDOM.permutation(IDS_PER_FIELD), BATCHES * max(512 // samples, 1)
    return list(RANDOM.choice(rows, (count, *shape), p=chances / chances.sum()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--widths", nargs="+", type=int, default=[16, 64])
    parser.add_argument("--exponent", type=float, default=1.05, help="of the IDs' Zipf law")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    torch.sparse.check_sparse_tensor_invariants.disable()

    cases = [(kind, length) for kind in options.kinds for length in KINDS[kind]]
    inputs = {case: batches_for(*case, options.exponent) for case in cases}
    ratios, table = defaultdict(list), SpeedTable("Case")
    for width in options.widths:
        ours = Manyhot(width)
        # One peer at a time, since each table of width 64 takes 2.7 GB.
        for peer in options.peers:
            pair = {OURS: ours, peer: PEERS[peer](width)}
            for (kind, length), batches in inputs.items():
                calls = {name: call_for(kind, x, batches, width) for name, x in pair.items()}
                title = f"{kind}: batch {len(batches[0])}, width {width}, bags of {length}"
                seconds = measure(calls, rounds=options.rounds)
                ratios[kind, peer].append(table.add(title, seconds)[peer])
            del pair, calls

    means = Table("Kind", "Peer", "Geometric mean", "Least")
    for (kind, peer), found in ratios.items():
        means.row(kind, peer, ratio_text(statistics.geometric_mean(found)), ratio_text(min(found)))


if __name__ == "__main__":
    main()
