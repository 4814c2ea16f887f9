"""A strategy under which Lightning's Trainer shards a model's tables over its processes."""

import io
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import TrainerFn
from torch.optim import Optimizer

from manyhot.checkpoint.store import read_checkpoint, write_checkpoint
from manyhot.distributed import clip_grad_norm_, shard
from manyhot.distributed.ranks import all_ranks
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

    A checkpoint is a folder that `mh.load` opens too, in one process or on any number of ranks.
    """

    _restored_path: Path

    def __init__(self, **options: Any) -> None:
        if options.get("start_method", "popen") != "popen":
            raise ValueError("sharded rows cannot return to a parent process; omit start_method")
        super().__init__(**options)

    @property
    def restore_checkpoint_after_setup(self) -> bool:
        return True

    def model_to_device(self) -> None:
        """Every stage comes here before it makes DDP or its optimizers."""
        super().model_to_device()
        if ranks_of(self._module) is SINGLE_PROCESS:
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
        with tables_left_out():
            return super().lightning_module_state_dict()

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        """Nothing, since `save_checkpoint` writes the optimizers along with the model."""
        return {}

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: str | Path, storage_options: Any = None
    ) -> None:
        if storage_options is not None:
            raise TypeError("ShardedTables takes no storage_options")
        own = io.BytesIO()
        torch.save(checkpoint, own)
        optimizers = self.optimizers if "optimizer_states" in checkpoint else []
        with packed(self._module, *optimizers) as (state, groups):
            groups[_GROUP] = [{"bytes": np.frombuffer(own.getbuffer(), np.uint8)}]
            state[_GROUP] = True
            write_checkpoint(self._folder(filepath), state, groups, replace=True, ranks=all_ranks())

    def load_checkpoint(
        self, checkpoint_path: str | Path, weights_only: bool | None = None
    ) -> dict[str, Any]:
        path = self._restored_path = self._folder(checkpoint_path)
        with read_checkpoint(path, all_ranks()) as saved:
            if _GROUP not in saved.state:
                raise CheckpointError(f"{path} has no Trainer's state; open it with mh.load")
            (part,) = saved.parts(_GROUP)
        own = io.BytesIO(part["bytes"].tobytes())
        checkpoint: dict[str, Any] = torch.load(own, "cpu", weights_only=weights_only)
        return checkpoint

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        is_fitting = self._module.trainer.state.fn == TrainerFn.FITTING
        optimizers = self.optimizers if is_fitting and "optimizer_states" in checkpoint else []
        load(self._restored_path, self._module, *optimizers, strict=strict)
        # Hooks may have changed Lightning's own copy of the dense weights, as averaging does.
        with tables_left_out():
            super().load_model_state_dict(checkpoint, strict)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        """`load_model_state_dict` has loaded them, since a row's state lies beside it."""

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
