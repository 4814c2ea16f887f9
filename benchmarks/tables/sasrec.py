"""examples/sasrec.py against the same model on `nn.Embedding` under torch's fused dense Adam.

It compares their steps on a million items, or with `--recall` their recall on `beauty`.
"""

import argparse
import runpy
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
from torch import Tensor

import manyhot as mh
from benchmarks.common.folders import ROOT
from benchmarks.common.ids import SCATTER
from benchmarks.common.public_sets import files_of
from benchmarks.common.table import Table
from benchmarks.common.timing import OURS, SpeedTable, measure

example = SimpleNamespace(**runpy.run_path(str(ROOT / "examples/sasrec.py")))
ITEMS, MEAN_LENGTH = 1_000_000, 9


class Twin(example.SASRec):
    """It takes row numbers, and knows how often each occurs."""

    def __init__(self, counts: Tensor) -> None:
        super().__init__()
        self.items = torch.nn.Embedding(len(counts), example.WIDTH)
        torch.nn.init.normal_(self.items.weight, std=example.INIT_STD)
        self.chances = counts.double() ** 0.75 / (counts.double() ** 0.75).sum()
        self.bounds = self.chances.cumsum(0)[:-1]

    def rows(self, history: mh.Ragged) -> mh.Ragged:
        return history.with_values(self.items(history.values))

    def negatives(self) -> tuple[Tensor, Tensor, Tensor]:
        drawn = torch.searchsorted(self.bounds, torch.rand(example.NEGATIVES, dtype=torch.float64))
        return drawn, self.items(drawn), self.chances[drawn].log().float()

    def best(self, queries: Tensor, without: mh.Ragged) -> Tensor:
        scores = queries @ self.items.weight.T
        scores[without.row_numbers(), without.values] = -torch.inf
        return scores.topk(example.TOP).indices


def optimizer_for(model: torch.nn.Module) -> torch.optim.Optimizer:
    if isinstance(model, Twin):
        return torch.optim.Adam(model.parameters(), lr=example.RATE, fused=True)
    return example.optimizer_for(model)


def compare_recall(train: Path, test: Path, epochs: int) -> None:
    histories, earlier, later = example.read_histories(train, test)
    known, counts = histories.values.unique(return_counts=True)

    def numbered(ids: Tensor) -> Tensor:
        return torch.searchsorted(known, ids).masked_fill(~torch.isin(ids, known), -1)

    as_numbers = [x.with_values(numbered(x.values)) for x in (histories, earlier)]
    contenders = {
        OURS: (example.SASRec, histories, earlier, later),
        "nn.Embedding": (partial(Twin, counts), *as_numbers, numbered(later)),
    }
    table = Table("Rows", f"Recall at {example.TOP}")
    for name, (build, data, *held_out) in contenders.items():
        torch.manual_seed(0)
        model = build()
        example.train(model, optimizer_for(model), data, epochs)
        table.row(name, f"{example.recall(model, *held_out):.4f}")


def compare_steps(rounds: int) -> None:
    ours, twin = example.SASRec(), Twin(torch.ones(ITEMS))
    ours.items({"item": torch.arange(ITEMS) * SCATTER}, partial=True)

    def step(model: torch.nn.Module, optimizer: torch.optim.Optimizer, factor: int) -> None:
        lengths = torch.empty(example.BATCH).geometric_(1 / MEAN_LENGTH).long() + 1
        offsets = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
        history = mh.Ragged(torch.randint(ITEMS, (int(offsets[-1]),)) * factor, offsets)
        optimizer.zero_grad()
        model(history).backward()
        optimizer.step()

    calls = {
        OURS: partial(step, ours, optimizer_for(ours), SCATTER),
        "nn.Embedding": partial(step, twin, optimizer_for(twin), 1),
    }
    SpeedTable("Items").add(f"{ITEMS:,}", measure(calls, rounds=rounds))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recall", action="store_true")
    parser.add_argument("--epochs", type=int, default=12)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if options.recall:
        compare_recall(*files_of("beauty", "positives"), options.epochs)
    else:
        compare_steps(options.rounds)


if __name__ == "__main__":
    main()
