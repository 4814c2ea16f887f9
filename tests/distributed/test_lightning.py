"""Lightning's Trainer on two ranks gives one process's rows."""

import os
from pathlib import Path

import lightning
import pytest
import torch
import torch.distributed as dist
from distributed.launch import on_ranks
from distributed.models import assert_alike
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch.utils.data import DataLoader, StackDataset

import manyhot as mh

pytestmark = pytest.mark.filterwarnings("ignore")


class Model(lightning.LightningModule):
    def __init__(self, has_head, data=None):
        super().__init__()
        self.save_hyperparameters()
        features = {"user": 4, "item": 4, "history": "item"}
        self.features = mh.nn.EmbeddingCollection(
            features, entry=mh.CountFilterEntry(2), init_std=1
        )
        self.head = torch.nn.Linear(4, 1) if has_head else torch.nn.Identity()

    def training_step(self, batch):
        rows = self.features(batch)
        scores = self.head(rows["user"] * (rows["item"] + rows["history"])).sum(1)
        return (scores - batch["user"] % 2).square().mean()

    def validation_step(self, batch):
        self.log("loss", self.training_step(batch), sync_dist=True, batch_size=1)

    def configure_optimizers(self):
        optimizer = mh.optim.Adam(self.parameters(), lr=0.1, eps=0.1)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]


def fit(folder, has_head, epochs, seed=0, resume=None, data=None, strategy=None):
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    torch.manual_seed(0)
    users, items = torch.randint(30, (2, 64))
    history = mh.Ragged.from_padded(torch.randint(30, (64, 3)), torch.randint(4, (64,)))
    samples = StackDataset(user=users, item=items, history=history)
    own = range(dist.get_rank() if ranks > 1 else 0, 64, ranks)
    loader = DataLoader(samples, 16 // ranks, sampler=own)
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=ranks,
        strategy=mh.lightning.ShardedTables() if ranks > 1 else strategy or "auto",
        plugins=LightningEnvironment(),
        max_epochs=epochs,
        accumulate_grad_batches=2,
        gradient_clip_val=0.5,
        use_distributed_sampler=False,
        callbacks=ModelCheckpoint(folder, save_last=True),
        logger=False,
        enable_progress_bar=False,
    )
    torch.manual_seed(seed)
    model = Model(has_head, data)
    trusted = {"weights_only": data is None}
    trainer.fit(model, loader, loader, ckpt_path=resume, **trusted)
    return model, trainer.validate(model, loader, "best", verbose=False, **trusted)


def with_a_restart(folder, has_head):
    # This tells Lightning that the processes are there already.
    os.environ["LOCAL_RANK"] = str(dist.get_rank())
    fit(folder, has_head, epochs=1)
    model, metrics = fit(folder, has_head, epochs=3, seed=1, resume=folder / "last.ckpt")
    with pytest.raises(RuntimeError, match="is sharded"):
        mh.freeze(model)
    return metrics


@pytest.mark.parametrize("has_head", [True, False])
def test_two_ranks_train_clip_resume_and_validate_as_one_process(has_head, tmp_path):
    expected, metrics = fit(tmp_path / "one", has_head, epochs=3)
    assert_alike(on_ranks(with_a_restart, 2, tmp_path / "two", has_head), [metrics] * 2)
    saved = sorted(path.name for path in (tmp_path / "two").iterdir())
    assert saved == ["epoch=2-step=6.ckpt", "last.ckpt"]
    mh.load(tmp_path / "two/last.ckpt", loaded := Model(has_head))
    assert_alike(loaded.state_dict(), expected.state_dict())


def resumed(folder, epochs, data):
    os.environ["LOCAL_RANK"] = str(dist.get_rank())
    strategy = mh.lightning.ShardedTables()
    fit(folder, True, epochs, seed=1, resume=folder / "last.ckpt", data=data, strategy=strategy)


def test_a_run_moves_between_one_device_and_several(tmp_path):
    expected, _ = fit(tmp_path / "one", True, epochs=4)
    folder = tmp_path / "moved"
    # Only `weights_only=False` opens a checkpoint that has a Path.
    fit(folder, True, epochs=1, data=Path("data"))
    on_ranks(resumed, 2, folder, 2, Path("data"))
    on_ranks(resumed, 1, folder, 3, Path("data"))
    model, _ = fit(folder, True, epochs=4, resume=folder / "last.ckpt", data=Path("data"))
    assert_alike(model.state_dict(), expected.state_dict())
    assert not [*folder.glob("*.earlier")]
    mh.load(tmp_path / "one/last.ckpt", loaded := Model(True))
    assert_alike(loaded.state_dict(), expected.state_dict())


def test_processes_that_would_take_their_rows_with_them_are_refused():
    with pytest.raises(ValueError, match="start_method"):
        mh.lightning.ShardedTables(start_method="spawn")
