"""SASRec, which predicts a user's next item by attention over their last ones, on string IDs.

    python examples/sasrec.py TRAIN TEST

TRAIN and TEST are CSV files with the columns user, item and time. TEST has each user's next item.
The model is from Kang and McAuley (2018), with a sampled softmax in place of their loss.
"""

import argparse
import math
from pathlib import Path

import pyarrow as pa
import pyarrow.csv
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

import manyhot as mh

WIDTH, LENGTH, BATCH, NEGATIVES, TOP = 64, 20, 128, 256, 20
INIT_STD, RATE, DROPOUT = 0.02, 0.003, 0.3


class Block(nn.Module):
    """A transformer's block. Histories are padded only for attention, since most are short."""

    def __init__(self) -> None:
        super().__init__()
        self.project = nn.Linear(WIDTH, 3 * WIDTH)
        self.feed = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH))
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH) for _ in range(3))
        self.drop = nn.Dropout(DROPOUT)

    def forward(self, rows: mh.Ragged) -> Tensor:
        x = self.drop(self.norms[0](rows.values))
        padded = rows.with_values(self.project(x)).to_padded()
        # No item attends to later places, and so none to the padding.
        mixed = nn.functional.scaled_dot_product_attention(*padded.chunk(3, 2), is_causal=True)
        x = self.norms[1](x + self.drop(mh.Ragged.from_padded(mixed, rows.lengths()).values))
        return self.norms[2](x + self.drop(self.feed(x)))


class SASRec(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        # No vocabulary and no table size. A history gives a row for each of its items.
        self.items = mh.nn.EmbeddingCollection(
            {"item": WIDTH, "history": "item"}, mode={"history": None}, init_std=INIT_STD
        )
        self.positions = nn.Parameter(INIT_STD * torch.randn(LENGTH + 1, WIDTH))
        self.block = Block()

    def forward(self, history: mh.Ragged) -> Tensor:
        """The loss of telling each next item from items drawn by their popularity."""
        history = history.last(LENGTH + 1)
        rows = self.rows(history)
        (followers,) = places_in(history).nonzero(as_tuple=True)
        queries = self.queries(rows)[followers - 1]
        liked = (queries * rows.values[followers]).sum(1, keepdim=True)
        drawn, negatives, log_chances = self.negatives()
        # The logQ correction: each draw stands for as many items as its chance is small.
        others = queries @ negatives.T - log_chances - math.log(NEGATIVES)
        others = others.masked_fill(drawn == history.values[followers, None], -torch.inf)
        return -torch.cat([liked, others], 1).log_softmax(1)[:, 0].mean()

    def recommend(self, history: mh.Ragged) -> Tensor:
        """Each user's best items among all that they have not had yet."""
        rows = self.rows(history.last(LENGTH))
        return self.best(self.queries(rows)[rows.offsets[1:] - 1], without=history)

    def queries(self, rows: mh.Ragged) -> Tensor:
        """For each item of each history, a query for the next."""
        return self.block(rows + rows.with_values(self.positions[places_in(rows)]))

    def rows(self, history: mh.Ragged) -> mh.Ragged:
        return self.items({"history": history}, partial=True)["history"]

    def negatives(self) -> tuple[Tensor, Tensor, Tensor]:
        drawn, log_chances = self.items.tables["item"].sample(NEGATIVES)
        return drawn, self.items({"item": drawn}, partial=True, count=False)["item"], log_chances

    def best(self, queries: Tensor, without: mh.Ragged) -> Tensor:
        _, ids = self.items.tables["item"].topk(queries, TOP, without=without)
        return ids


def places_in(rows: mh.Ragged) -> Tensor:
    """Each entry's place in its row."""
    return torch.arange(len(rows.values)) - rows.offsets[rows.row_numbers()]


def read_log(path: Path) -> pa.Table:
    as_text = pa.csv.ConvertOptions(column_types={"user": pa.string(), "item": pa.string()})
    return pa.csv.read_csv(path, convert_options=as_text).sort_by("time")


def read_histories(train: Path, test: Path) -> tuple[mh.Ragged, mh.Ragged, Tensor]:
    """All users' histories, and for each row of the test its user's history and its item."""
    users = read_log(train).group_by("user", use_threads=False).aggregate([("item", "list")])
    histories = mh.hash_ids(users["item_list"])
    numbers = pa.table({"user": users["user"], "number": range(len(users))})
    later = read_log(test).join(numbers, "user", join_type="inner")
    return histories, histories[later["number"].to_pylist()], mh.hash_ids(later["item"])


def optimizer_for(model: SASRec) -> torch.optim.Optimizer:
    """Adam passes over rows without a gradient, and a row is in about one batch of ten.

    Dense Adam would move such a row √10 times as far, and spend its momentum before its next batch.
    """
    tables, dense = mh.split_parameters(model)
    for_rows = {"params": tables, "lr": 3 * RATE, "betas": (0.0, 0.999)}
    return mh.optim.Adam([for_rows, {"params": dense}], lr=RATE)


def train(model: SASRec, optimizer: torch.optim.Optimizer, data: mh.Ragged, epochs: int) -> None:
    loader = DataLoader(data[data.lengths() > 1], BATCH, shuffle=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, epochs * len(loader))
    for _ in range(epochs):
        for history in loader:
            optimizer.zero_grad()
            model(history).backward()
            optimizer.step()
            schedule.step()


@torch.no_grad()
def recall(model: SASRec, histories: mh.Ragged, next_items: Tensor) -> float:
    model.eval()
    lists = torch.cat([model.recommend(batch) for batch in DataLoader(histories, 1024)])
    return (lists == next_items[:, None]).any(1).float().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("train", type=Path)
    parser.add_argument("test", type=Path)
    parser.add_argument("--epochs", type=int, default=12)
    arguments = parser.parse_args()
    histories, *later = read_histories(arguments.train, arguments.test)
    torch.manual_seed(0)
    model = SASRec()
    train(model, optimizer_for(model), histories, arguments.epochs)
    print(f"recall at {TOP}: {recall(model, *later):.4f}")


if __name__ == "__main__":
    main()
