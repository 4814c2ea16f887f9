"""Rows in bfloat16 and float16 beside float32: memory, speed and loss.

The loss is that of a matrix factorization of `movielens`.
"""

import argparse
import itertools
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow.csv
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits as log_loss

import manyhot as mh
from benchmarks.common.public_sets import files_of
from benchmarks.common.table import Table, time_text
from benchmarks.common.timing import measure

TYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
FIELDS, IDS_PER_FIELD, WIDTH, BATCH, BATCHES = 26, 100_000, 64, 4096, 8
EPOCHS, RATINGS_BATCH, SEEDS = 3, 256, 3
RANDOM = np.random.default_rng(0)
RAW_IDS = RANDOM.integers(-(2**63), 2**63 - 1, IDS_PER_FIELD)


def filled(dtype: torch.dtype) -> nn.Module:
    layer = mh.nn.DynamicEmbeddingBag(WIDTH, fields=FIELDS, dtype=dtype)
    for piece in torch.from_numpy(RAW_IDS).split(10_000):
        layer(piece.view(-1, 1, 1).expand(-1, FIELDS, 1))
    return layer


def skewed_batches(length: int) -> list[Tensor]:
    chances = np.arange(1, IDS_PER_FIELD + 1) ** -1.05
    shape = BATCHES, BATCH, FIELDS, length
    ids = RANDOM.choice(RANDOM.permutation(RAW_IDS), shape, p=chances / chances.sum())
    return list(torch.from_numpy(ids))


def step_of(
    layer: nn.Module, optimizer: torch.optim.Optimizer, batches: list[Tensor]
) -> Callable[[], None]:
    coming = itertools.cycle(batches)
    grad = torch.randn(BATCH, FIELDS, WIDTH).to(layer.table.dtype)

    def step() -> None:
        layer(next(coming)).backward(grad)
        optimizer.step()
        optimizer.zero_grad()

    return step


def lookup_of(layer: nn.Module, batches: list[Tensor]) -> Callable[[], Tensor]:
    coming = itertools.cycle(batches)
    return torch.no_grad()(lambda: layer(next(coming)))


def bytes_per_id(layers: dict[str, nn.Module]) -> list[int]:
    return [round(layer.table.nbytes / len(layer.table)) for layer in layers.values()]


def compare_speed(rounds: int) -> None:
    layers = {name: filled(dtype) for name, dtype in TYPES.items()}
    optimizers = {name: mh.optim.RowwiseAdagrad(x.parameters()) for name, x in layers.items()}
    table = Table("Case", *TYPES)
    table.row("Bytes an ID, with the index", *bytes_per_id(layers))
    for length in (1, 20):
        batches = skewed_batches(length)
        steps = {name: step_of(x, optimizers[name], batches) for name, x in layers.items()}
        lookups = {name: lookup_of(layer, batches) for name, layer in layers.items()}
        for title, calls in {"Step": steps, "Lookup alone": lookups}.items():
            seconds = measure(calls, rounds=rounds, seconds=0.15)
            table.row(f"{title}, bags of {length}", *map(time_text, seconds.values()))
    table.row("Bytes with RowwiseAdagrad's state", *bytes_per_id(layers))


def read_ratings(path: Path) -> tuple[Tensor, Tensor]:
    log = pyarrow.csv.read_csv(path)
    ids = torch.stack([mh.hash_ids(log[name]) for name in ("user", "movie")], 1)
    return ids, torch.tensor(log["label"].to_numpy(), dtype=torch.float32)


def loss_after_training(
    dtype: torch.dtype, seed: int, train: tuple[Tensor, Tensor], test: tuple[Tensor, Tensor]
) -> float:
    """A matrix factorization, in whose rows the first number is a bias."""
    torch.manual_seed(seed)
    layer = mh.nn.DynamicEmbedding(WIDTH, fields=2, dtype=dtype)
    optimizer = mh.optim.Adagrad(layer.parameters(), lr=0.1, initial_accumulator_value=1)

    def logits(ids: Tensor) -> Tensor:
        users, movies = layer(ids).float().unbind(1)
        return users[:, 0] + movies[:, 0] + (users[:, 1:] * movies[:, 1:]).sum(1)

    ids, labels = train
    for _ in range(EPOCHS):
        for chosen in torch.randperm(len(ids)).split(RATINGS_BATCH):
            optimizer.zero_grad()
            log_loss(logits(ids[chosen]), labels[chosen], reduction="sum").backward()
            optimizer.step()
    with torch.no_grad():
        return log_loss(logits(test[0]), test[1]).item()


def compare_loss(train_path: Path, test_path: Path) -> None:
    train, test = read_ratings(train_path), read_ratings(test_path)
    constant = log_loss(train[1].mean().logit().expand_as(test[1]), test[1])
    table = Table(f"Over {SEEDS} seeds", "Test log loss", "Furthest from float32")
    table.row("A constant", f"{constant:.5f}", "")
    losses = {}
    for name, dtype in TYPES.items():
        losses[name] = np.array([loss_after_training(dtype, x, train, test) for x in range(SEEDS)])
        furthest = np.abs(losses[name] - losses["float32"]).max()
        table.row(name, f"{losses[name].mean():.5f}", f"{furthest:.5f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    compare_speed(options.rounds)
    compare_loss(*files_of("movielens"))


if __name__ == "__main__":
    main()
