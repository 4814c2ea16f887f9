"""Lookup, backward and an Adagrad step, against FBGEMM and torch.

manyhot gets raw 64-bit IDs and its peers get ready row numbers, each in the layout and integer
type that suits it. Needs the `bench` extra and about 12 GB of memory.
"""

import argparse
import itertools
import statistics
from collections.abc import Callable, Iterator

import numpy as np
import torch
from fbgemm_gpu import split_table_batched_embeddings_ops_training as fbgemm
from timing import OURS, compare, describe_machine

import manyhot as mh

FIELDS, IDS_PER_FIELD, BATCH, RATE = 26, 200_000, 4096, 0.01
# Batches take turns, so that the cache holds no more of the next one than it would in training.
BATCHES = 8
RANDOM = np.random.default_rng(0)
RAW_IDS = RANDOM.integers(-(2**63), 2**63 - 1, IDS_PER_FIELD)

Call = Callable[[], object]


class Contenders:
    """The three tables of one width, each with a row for every ID."""

    def __init__(self, width: int) -> None:
        self.width = width
        self.ours, self.our_optimizer = self.empty_table()
        for piece in torch.from_numpy(RAW_IDS).split(10_000):
            self.ours(piece.view(-1, 1, 1).expand(-1, FIELDS, 1))
        place = fbgemm.EmbeddingLocation.HOST, fbgemm.ComputeDevice.CPU
        self.fbgemm = fbgemm.SplitTableBatchedEmbeddingBagsCodegen(
            [(IDS_PER_FIELD, width, *place)] * FIELDS,
            optimizer=fbgemm.OptimType.EXACT_ADAGRAD,
            learning_rate=RATE,
            bounds_check_mode=fbgemm.BoundsCheckMode.NONE,
        )
        self.torch = torch.nn.EmbeddingBag(FIELDS * IDS_PER_FIELD, width, mode="sum", sparse=True)
        self.torch_optimizer = torch.optim.Adagrad(self.torch.parameters(), lr=RATE)

    def empty_table(self) -> tuple[torch.nn.Module, torch.optim.Optimizer]:
        bag = mh.nn.DynamicEmbeddingBag(self.width, fields=FIELDS)
        return bag, mh.optim.Adagrad(bag.parameters(), lr=RATE)

    def lookups(self, batches: list[np.ndarray]) -> dict[str, Call]:
        """Each batch holds row numbers, of shape (samples, fields, length)."""
        samples, _, length = batches[0].shape
        offsets = torch.arange(0, samples * FIELDS * length + 1, length)
        first_rows = np.arange(FIELDS)[:, None] * IDS_PER_FIELD
        raw = in_turn([RAW_IDS[rows] for rows in batches])
        by_field = in_turn([rows.transpose(1, 0, 2).flatten() for rows in batches])
        joined = in_turn([(rows + first_rows).reshape(-1, length) for rows in batches])
        return {
            OURS: lambda: self.ours(next(raw)),
            "FBGEMM": lambda: self.fbgemm(next(by_field), offsets),
            "torch": lambda: self.torch(next(joined)),
        }

    def steps(self, batches: list[np.ndarray]) -> dict[str, Call]:
        # FBGEMM updates its rows in backward.
        optimizers = {OURS: self.our_optimizer, "FBGEMM": None, "torch": self.torch_optimizer}
        grad = torch.randn(len(batches[0]), FIELDS, self.width)
        lookups = self.lookups(batches)
        return {name: training_step(lookups[name], grad, optimizers[name]) for name in lookups}

    def cold_steps(self, length: int) -> dict[str, Call]:
        """No ID repeats within a step, and ours has seen none of them before."""
        shape = BATCH, FIELDS, length
        orders = (RANDOM.permutation(IDS_PER_FIELD)[: BATCH * length] for _ in range(BATCHES))
        batches = [np.broadcast_to(x.reshape(BATCH, 1, length), shape).copy() for x in orders]
        ids, grad = torch.from_numpy(RAW_IDS[batches[0]]), torch.randn(BATCH, FIELDS, self.width)

        def on_an_empty_table() -> None:
            bag, optimizer = self.empty_table()
            training_step(lambda: bag(ids), grad, optimizer)()

        return self.steps(batches) | {OURS: on_an_empty_table}


def in_turn(arrays: list[np.ndarray]) -> Iterator[torch.Tensor]:
    return itertools.cycle([torch.from_numpy(array) for array in arrays])


def training_step(
    look_up: Callable[[], torch.Tensor], grad: torch.Tensor, optimizer: torch.optim.Optimizer | None
) -> Call:
    def step() -> None:
        out = look_up()
        out.backward(grad.view(out.shape))
        if optimizer:
            optimizer.step()
            optimizer.zero_grad()

    return step


def skewed_batches(samples: int, length: int, exponent: float) -> list[np.ndarray]:
    """The k-th commonest ID has a chance in proportion to k^-exponent, and a random row."""
    chances = np.arange(1, IDS_PER_FIELD + 1) ** -exponent
    rows, count = RANDOM.permutation(IDS_PER_FIELD), BATCHES * max(512 // samples, 1)
    return list(RANDOM.choice(rows, (count, samples, FIELDS, length), p=chances / chances.sum()))


def main() -> None:
    kinds = ["training", "cold", "small", "inference"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kinds", nargs="+", choices=kinds, default=kinds)
    parser.add_argument("--widths", nargs="+", type=int, default=[16, 64])
    parser.add_argument("--exponent", type=float, default=1.05, help="of the IDs' Zipf law")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    torch.sparse.check_sparse_tensor_invariants.disable()
    print(f"{describe_machine()}, {torch.get_num_threads()} threads, torch {torch.__version__}")

    ratios: dict[str, list[dict[str, float]]] = {kind: [] for kind in options.kinds}
    for width in options.widths:
        tables = Contenders(width)
        for kind, length in itertools.product(options.kinds, (1, 20)):
            samples = 32 if kind == "small" else BATCH
            batches = skewed_batches(samples, length, options.exponent)
            if kind == "cold":
                calls = tables.cold_steps(length)
            else:
                calls = (tables.lookups if kind == "inference" else tables.steps)(batches)
            tables.ours.train(kind != "inference")
            title = f"{kind}: batch {samples}, width {width}, bags of {length}"
            with torch.set_grad_enabled(kind != "inference"):
                ratios[kind].append(compare(title, calls, rounds=options.rounds))
        del tables, calls

    print()
    for kind, peer in itertools.product(ratios, ("FBGEMM", "torch")):
        cases = [case[peer] for case in ratios[kind]]
        mean = statistics.geometric_mean(cases)
        print(
            f"{kind}: {peer} takes {mean:.2f} times ours in geometric mean, least {min(cases):.2f}"
        )


if __name__ == "__main__":
    main()
