"""How far the rows that Lightning trains on two ranks lie from those of one process."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import lightning
import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, StackDataset

import manyhot as mh
from benchmarks.common.table import Table

IDS, SAMPLES, BATCH, WIDTH = 20_000, 51_200, 512, 16


class Model(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        features = {"user": WIDTH, "item": WIDTH, "history": "item"}
        self.features = mh.nn.EmbeddingCollection(features, "mean", entry=mh.CountFilterEntry(2))
        self.head = nn.Sequential(nn.Linear(3 * WIDTH, 32), nn.SiLU(), nn.Linear(32, 1))

    def training_step(self, batch: dict[str, Tensor | mh.Ragged]) -> Tensor:
        logits = self.head(torch.cat(list(self.features(batch).values()), 1))[:, 0]
        labels = (batch["user"] % 4 == 0) | (batch["item"] % 4 == 0)
        return nn.functional.binary_cross_entropy_with_logits(logits, labels.float())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return mh.optim.AdamW(self.parameters(), lr=0.01)


def train(ranks: int, checkpoint: Path) -> None:
    torch.manual_seed(0)
    ids = mh.hash_ids(np.random.default_rng(0).zipf(1.1, (SAMPLES, 7)) % IDS)
    history = mh.Ragged.from_padded(ids[:, 2:], torch.randint(6, (SAMPLES,)))
    samples = StackDataset(user=ids[:, 0], item=ids[:, 1], history=history)
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=ranks,
        strategy=mh.lightning.ShardedTables() if ranks > 1 else "auto",
        max_epochs=1,
        gradient_clip_val=0.1,
        use_distributed_sampler=False,
        barebones=True,
    )
    own = range(trainer.global_rank, SAMPLES, ranks)
    trainer.fit(Model(), DataLoader(samples, BATCH // ranks, sampler=own))
    trainer.save_checkpoint(checkpoint)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--two-ranks", type=Path, help="only train on two ranks, and save here")
    if path := parser.parse_args().two_ranks:
        train(2, path)
        return
    with tempfile.TemporaryDirectory() as name:
        one, two = Path(name, "one.ckpt"), Path(name, "two.ckpt")
        train(1, one)
        # Lightning starts its second rank by running the whole command again.
        subprocess.run([sys.executable, "-m", __spec__.name, "--two-ranks", two], check=True)
        alone, sharded = Model.load_from_checkpoint(one), Model()
        mh.load(two, sharded)
    table = Table("Feature", "Rows", "IDs", "Largest number", "Largest difference")
    for feature in ("user", "item"):
        expected, actual = (model.features.tables[feature] for model in (alone, sharded))
        ids = expected.ids()
        same = "the same" if torch.equal(ids, actual.ids()) else "OTHER"
        gap = (expected.get(ids) - actual.get(ids)).abs().max()
        largest = expected.get(ids).abs().max()
        table.row(feature, f"{len(ids):,}", same, f"{largest:.2f}", f"{gap:.1e}")


if __name__ == "__main__":
    main()
