"""A strategy under which Lightning's Trainer shards a model's tables over its processes."""

import contextlib
import io
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import TrainerFn
from torch.optim import Optimizer

from manyhot.checkpoint.store import read_checkpoint, write_checkpoint
from manyhot.distributed import clip_grad_norm_, shard
from manyhot.distributed.ranks import all_ranks
from manyhot.distributed.replicas import hide_tables_from_ddp
from manyhot.errors import CheckpointError
from manyhot.nn.parameter import split_parameters
from manyhot.nn.store import tables_left_out
from manyhot.ranks import SINGLE_PROCESS
from manyhot.saving import load, packed
from manyhot.saving.members import ranks_of

# The group of a checkpoint that holds Lightning's own dict, as `torch.save` writes it.
_GROUP = "lightning"


class ShardedTables(DDPStrategy):
    """`DDPStrategy`, with its keywords, for a model that has growing tables.

    The checkpoint of several ranks is a folder, and that of one is Lightning's usual file. Either
    resumes on any number of ranks, and `mh.load` opens it too.
    """

    _restored_path: Path
    # The arguments of a `load_model_state_dict` that waits for the shards and the optimizers.
    _to_restore: tuple[Mapping[str, Any], bool] | None = None

    def __init__(self, **options: Any) -> None:
        if options.get("start_method", "popen") != "popen":
            raise ValueError("sharded rows cannot return to a parent process; omit start_method")
        super().__init__(**options)

    def setup(self, trainer: Trainer) -> None:
        """Set up, and then restore. Lightning's own late restoring would drop `weights_only`."""
        super().setup(trainer)
        if self._to_restore:
            checkpoint, strict = self._to_restore
            self._to_restore = None
            self._restore_folder(checkpoint, strict)

    def model_to_device(self) -> None:
        """Move and shard the model. Every stage does so before it makes DDP or optimizers."""
        super().model_to_device()
        if self.world_size == 1:
            hide_tables_from_ddp(self._module)
        elif ranks_of(self._module) is SINGLE_PROCESS:
            shard(self._module, dense=False)

    def configure_ddp(self) -> None:
        # DDP refuses a model that leaves it nothing to train.
        if any(parameter.requires_grad for parameter in split_parameters(self._module)[1]):
            super().configure_ddp()

    def setup_precision_plugin(self) -> None:
        super().setup_precision_plugin()
        # Lightning clips in this plugin, whose class depends on the precision.
        self.precision_plugin.clip_grad_by_norm = self._clip_by_norm  # type: ignore[method-assign]

    def lightning_module_state_dict(self) -> dict[str, Any]:
        with tables_left_out() if self.world_size > 1 else contextlib.nullcontext():
            return super().lightning_module_state_dict()

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        """Nothing of several ranks, since `save_checkpoint` writes them along with the model."""
        return {} if self.world_size > 1 else super().optimizer_state(optimizer)

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: str | Path, storage_options: Any = None
    ) -> None:
        if self.world_size == 1:
            with _in_place_of(Path(filepath), Path(filepath).is_dir()):
                super().save_checkpoint(checkpoint, filepath, storage_options)
            return
        if storage_options is not None:
            raise TypeError("ShardedTables takes no storage_options")
        own = io.BytesIO()
        torch.save(checkpoint, own)
        optimizers = self.optimizers if "optimizer_states" in checkpoint else []
        folder = self._folder(filepath)
        with (
            _in_place_of(folder, self.is_global_zero and folder.is_file()),
            packed(self._module, *optimizers) as (state, groups),
        ):
            groups[_GROUP] = [{"bytes": np.frombuffer(own.getbuffer(), np.uint8)}]
            state[_GROUP] = True
            write_checkpoint(folder, state, groups, replace=True, ranks=all_ranks())

    def load_checkpoint(
        self, checkpoint_path: str | Path, weights_only: bool | None = None
    ) -> dict[str, Any]:
        path = self._restored_path = Path(self.broadcast(os.fspath(checkpoint_path)))
        if not path.is_dir():
            return super().load_checkpoint(checkpoint_path, weights_only)
        with read_checkpoint(path, all_ranks()) as saved:
            if _GROUP not in saved.state:
                raise CheckpointError(f"{path} has no Trainer's state; open it with mh.load")
            (part,) = saved.parts(_GROUP)
        own = io.BytesIO(part["bytes"].tobytes())
        checkpoint: dict[str, Any] = torch.load(own, "cpu", weights_only=weights_only)
        return checkpoint

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        if self._restored_path.is_dir():
            self._to_restore = checkpoint, strict
        else:
            super().load_model_state_dict(checkpoint, strict)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        """Load a file's states. Those of a folder came with the model, beside their rows."""
        if not self._restored_path.is_dir():
            super().load_optimizer_state_dict(checkpoint)

    def _restore_folder(self, checkpoint: Mapping[str, Any], strict: bool) -> None:
        is_fitting = self._module.trainer.state.fn == TrainerFn.FITTING
        optimizers = self.optimizers if is_fitting and "optimizer_states" in checkpoint else []
        load(self._restored_path, self._module, *optimizers, strict=strict)
        # Hooks may have changed Lightning's own copy of the dense weights, as averaging does.
        with tables_left_out():
            super().load_model_state_dict(checkpoint, strict)

    @property
    def _module(self) -> LightningModule:
        assert self.lightning_module is not None
        return self.lightning_module

    def _clip_by_norm(self, optimizer: Optimizer, clip_val: float) -> None:
        clip_grad_norm_(self.precision_plugin.main_params(optimizer), clip_val)

    def _folder(self, path: str | Path) -> Path:
        """Rank 0's path, which is the one that Lightning's own strategies save to."""
        name: str = self.broadcast(os.fspath(path))
        if "://" in name:
            raise ValueError(f"a sharded checkpoint needs a folder that all ranks share: {name}")
        return Path(name)


@contextlib.contextmanager
def _in_place_of(path: Path, is_in_the_way: bool) -> Iterator[None]:
    """Keep a checkpoint of the other kind, file or folder, beside `path` until the new is whole."""
    if not is_in_the_way:
        yield
        return
    if path.is_dir() and not (path / "manifest.json").exists():
        raise CheckpointError(f"{path} is a folder, and no checkpoint")
    earlier = path.rename(path.with_name(f"{path.name}.earlier"))
    yield
    if earlier.is_file():
        earlier.unlink()
        return
    for file in (*earlier.glob("manyhot-*.safetensors"), earlier / "manifest.json"):
        file.unlink()
    # Any other files are the user's.
    with contextlib.suppress(OSError):
        earlier.rmdir()
