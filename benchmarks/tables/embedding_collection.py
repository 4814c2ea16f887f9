"""The sparse step of a DLRM, against TorchRec's fused collection on the CPU.

A step looks up 26 named features of three widths, joins their rows into one matrix, and takes its
backward and an Adagrad update. manyhot gets raw 64-bit IDs, and TorchRec ready row numbers.

Needs the `bench` extra and TorchRec, whose own requirements name the CUDA build of FBGEMM:

    pip install --no-deps torchrec==1.8.0
    pip install iopath pyre-extensions tensordict torchmetrics
"""

import argparse
import itertools
from collections.abc import Callable

import numpy as np
import torch
from fbgemm_gpu.split_table_batched_embeddings_ops_common import BoundsCheckMode
from torchrec import EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection

import manyhot as mh
from benchmarks.common.timing import OURS, SpeedTable, measure

IDS_PER_FEATURE, RATE, BATCHES = 200_000, 0.01, 8
WIDTHS = {f"feature_{number}": (16, 32, 64)[number % 3] for number in range(26)}
BAGS = {
    "one ID": [1] * 26,
    # Those of MLPerf's DLRM-DCNv2.
    "1 to 100 IDs": [
        3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1
    ],
}  # fmt: skip
RANDOM = np.random.default_rng(0)
RAW_IDS = torch.from_numpy(RANDOM.integers(-(2**63), 2**63 - 1, IDS_PER_FEATURE))

Batch = dict[str, torch.Tensor]


def skewed_batch(samples: int, lengths: list[int]) -> Batch:
    chances = np.arange(1, IDS_PER_FEATURE + 1) ** -1.05
    rows = np.random.default_rng(1).permutation(IDS_PER_FEATURE)
    drawn = RANDOM.choice(rows, (samples, sum(lengths)), p=chances / chances.sum())
    bags = torch.from_numpy(drawn).split(lengths, 1)
    return {name: bag.squeeze(1).contiguous() for name, bag in zip(WIDTHS, bags, strict=True)}


def keyed_jagged(batch: Batch) -> KeyedJaggedTensor:
    lengths = torch.cat([torch.full((len(x),), x[0].numel()) for x in batch.values()])
    values = torch.cat([x.flatten() for x in batch.values()])
    offsets = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
    return KeyedJaggedTensor(list(batch), values, lengths=lengths, offsets=offsets).sync()


class Manyhot:
    def __init__(self) -> None:
        self.layer = mh.nn.EmbeddingCollection(WIDTHS)
        self.optimizer = mh.optim.Adagrad(self.layer.parameters(), lr=RATE)
        for piece in RAW_IDS.split(10_000):
            self.layer(dict.fromkeys(WIDTHS, piece))

    def step(self, batch: Batch | KeyedJaggedTensor, grad: torch.Tensor) -> None:
        torch.cat(list(self.layer(batch).values()), 1).backward(grad)
        self.optimizer.step()
        self.optimizer.zero_grad()


class TorchRec:
    def __init__(self) -> None:
        tables = [
            EmbeddingBagConfig(IDS_PER_FEATURE, width, name, feature_names=[name])
            for name, width in WIDTHS.items()
        ]
        settings = {"lr": RATE, "bounds_check_mode": BoundsCheckMode.NONE}
        self.layer = FusedEmbeddingBagCollection(tables, torch.optim.Adagrad, settings)

    def step(self, batch: KeyedJaggedTensor, grad: torch.Tensor) -> None:
        """It updates its rows in backward."""
        self.layer(batch).values().backward(grad)


def in_turn(contender: Manyhot | TorchRec, batches: list, grad: torch.Tensor) -> Callable[[], None]:
    coming = itertools.cycle(batches)
    return lambda: contender.step(next(coming), grad)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=4096)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    ours, theirs = Manyhot(), TorchRec()
    grad = torch.randn(options.batch, sum(WIDTHS.values()))
    table = SpeedTable("Bags of")
    for title, lengths in BAGS.items():
        numbers = [skewed_batch(options.batch, lengths) for _ in range(BATCHES)]
        raw = [{name: RAW_IDS[rows] for name, rows in batch.items()} for batch in numbers]
        calls = {
            OURS: in_turn(ours, raw, grad),
            f"{OURS}, from a KeyedJaggedTensor": in_turn(ours, [*map(keyed_jagged, raw)], grad),
            "TorchRec": in_turn(theirs, [*map(keyed_jagged, numbers)], grad),
        }
        seconds = measure(calls, rounds=options.rounds, seconds=0.25)
        table.add(title, seconds)


if __name__ == "__main__":
    main()
