"""Save and load a model with its optimizers, as a checkpoint folder."""

import os
from pathlib import Path
from typing import Any

from torch import nn

from manyhot.checkpoint.store import read_checkpoint, write_checkpoint
from manyhot.saving.packing import packed, ranks_of, unpack


def save(path: str | os.PathLike[str], model: nn.Module, *optimizers: Any) -> None:
    """Write a model and its optimizers to the folder `path`, replacing an earlier checkpoint.

    A failure or a kill at any moment leaves the old checkpoint or the new one. Anything with a
    `state_dict`, such as a scheduler or a GradScaler, may be passed among the optimizers.

    For a sharded model every rank calls this, with a folder that all of them share. Each writes
    its own rows, and rank 0 the rest.
    """
    with packed(model, *optimizers) as (state, groups):
        write_checkpoint(Path(path), state, groups, replace=True, ranks=ranks_of(model))


def load(path: str | os.PathLike[str], model: nn.Module, *optimizers: Any) -> None:
    """Read what `save` wrote into a model built the same way, and into its optimizers.

    Pass the optimizers in the order of the save. Leave them out to load the weights alone.
    A checkpoint that is damaged or does not fit raises ValueError and changes nothing.

    For a sharded model every rank calls this, whatever the number of ranks that saved.
    """
    with read_checkpoint(Path(path), ranks_of(model)) as checkpoint:
        unpack(checkpoint, model, *optimizers)
