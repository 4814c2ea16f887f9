"""A two-tower recommender, from a log of string IDs to ONNX Runtime.

    python examples/two_tower.py TRAIN TEST
    torchrun --standalone --nproc-per-node 2 examples/two_tower.py TRAIN TEST

TRAIN and TEST are CSV files with the columns label, user, movie and history. The label is 1 for
a film that the user liked, and the history has those liked before, separated by `|`. GroupLens's
MovieLens ratings make such a log. The export needs `pip install onnxruntime onnxscript`.
"""

import argparse
import math
from pathlib import Path

import onnxruntime
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.export import Dim
from torch.utils.data import DataLoader, DistributedSampler, StackDataset

import manyhot as mh

WIDTH, LENGTH, BATCH, NEGATIVES, TOP = 32, 50, 512, 256, 50


class TwoTower(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        # No vocabulary and no table size. A film has one row, as a candidate and in a history.
        features = {"user": WIDTH, "movie": WIDTH, "history": "movie"}
        self.features = mh.nn.EmbeddingCollection(features, "mean", init_std=0.05)
        self.tower = nn.Linear(WIDTH, WIDTH)

    def forward(self, batch: dict[str, Tensor | mh.Ragged]) -> Tensor:
        """The loss of telling each liked film from films drawn by their popularity."""
        rows = self.features(batch | {"history": batch["history"].last(LENGTH)})
        queries = self.queries(rows)
        drawn, log_chances = self.features.tables["movie"].sample(NEGATIVES, power=0.5)
        negatives = self.features({"movie": drawn}, partial=True, count=False)["movie"]
        liked = (queries * rows["movie"]).sum(1, keepdim=True)
        # Each draw stands for as many films as its chance is small.
        others = queries @ negatives.T - log_chances - math.log(NEGATIVES)
        others = others.masked_fill(drawn == batch["movie"][:, None], -torch.inf)
        return -torch.cat([liked, others], 1).log_softmax(1)[:, 0].mean()

    def queries(self, rows: dict[str, Tensor]) -> Tensor:
        return self.tower(rows["history"]) + rows["user"]


class Recommender(nn.Module):
    """What the server runs: the scores and IDs of each user's best films not yet seen."""

    def __init__(self, model: TwoTower) -> None:
        super().__init__()
        self.model = model

    def forward(self, user: Tensor, history: mh.Ragged) -> tuple[Tensor, Tensor]:
        features = self.model.features
        rows = features({"user": user, "history": history.last(LENGTH)}, partial=True)
        return features.tables["movie"].topk(self.model.queries(rows), TOP, without=history)


def read_likes(path: Path) -> dict[str, Tensor | mh.Ragged]:
    as_text = dict.fromkeys(["user", "movie", "history"], pa.string())
    log = pa.csv.read_csv(path, convert_options=pa.csv.ConvertOptions(column_types=as_text))
    log = log.filter(pc.field("label") == 1)
    return {
        "user": mh.hash_ids(log["user"]),
        "movie": mh.hash_ids(log["movie"]),
        "history": mh.hash_ids(pc.split_pattern(log["history"], "|")),
    }


def train(likes: dict[str, Tensor | mh.Ragged], epochs: int, checkpoint: Path) -> None:
    torch.manual_seed(0)
    model = TwoTower()
    rank, ranks = 0, 1
    if dist.is_torchelastic_launched():
        dist.init_process_group("gloo")
        rank, ranks = dist.get_rank(), dist.get_world_size()
        model = mh.distributed.shard(model)
    optimizer = mh.optim.AdamW(model.parameters(), lr=0.02, weight_decay=1.0)
    samples = StackDataset(**likes)
    sampler = DistributedSampler(samples, ranks, rank)
    for epoch in range(epochs):
        sampler.set_epoch(epoch)
        for batch in DataLoader(samples, BATCH // ranks, sampler=sampler):
            optimizer.zero_grad()
            model(batch).backward()
            optimizer.step()
    mh.save(checkpoint, model)


def recall(recommended: Tensor, liked: Tensor) -> float:
    return (recommended == liked[:, None]).any(1).float().mean().item()


def serve(model: Recommender, user: Tensor, history: mh.Ragged, file: Path) -> Tensor:
    """Export the model, and give ONNX Runtime's scores. A Ragged is its values and offsets."""
    batch = Dim("batch")
    axes = {0: batch}, [{0: Dim("entries")}, {0: batch + 1}]
    example = user[-8:], history[-8:]
    torch.onnx.export(mh.freeze(model), example, file, dynamic_shapes=axes, verbose=False)
    session = onnxruntime.InferenceSession(file)
    feed = {"user": user, "history_values": history.values, "history_offsets": history.offsets}
    scores, _ = session.run(None, {name: tensor.numpy() for name, tensor in feed.items()})
    return torch.from_numpy(scores)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("train", type=Path)
    parser.add_argument("test", type=Path)
    parser.add_argument("--epochs", type=int, default=16)
    parser.add_argument("--out", type=Path, default=Path("two_tower"))
    arguments = parser.parse_args()
    earlier, later = read_likes(arguments.train), read_likes(arguments.test)
    train(earlier, arguments.epochs, arguments.out)
    if dist.is_initialized():
        rank = dist.get_rank()
        dist.destroy_process_group()
        if rank > 0:
            return

    model = Recommender(TwoTower()).eval()
    mh.load(arguments.out, model.model)
    with torch.no_grad():
        scores, recommended = model(later["user"], later["history"])
    movies, counts = earlier["movie"].unique(return_counts=True)
    by_count = mh.nn.DynamicEmbedding.from_pretrained(counts[:, None].float(), movies).table
    _, popular = by_count.topk(torch.ones(len(scores), 1), TOP, without=later["history"])
    print(f"recall at {TOP}: {recall(recommended, later['movie']):.3f}")
    print(f"recall of the {TOP} most popular films: {recall(popular, later['movie']):.3f}")
    served = serve(model, later["user"], later["history"], arguments.out / "model.onnx")
    print(f"ONNX Runtime's scores differ by at most {(served - scores).abs().max():.1e}")


if __name__ == "__main__":
    main()
