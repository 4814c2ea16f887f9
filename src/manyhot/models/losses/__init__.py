"""The losses. Each is one object, in a file of its own."""

import functools

from manyhot.data.features.schema import Schema
from manyhot.errors import CheckpointError
from manyhot.models.losses.logistic import Logistic
from manyhot.models.losses.loss import Loss
from manyhot.models.losses.poisson import Poisson
from manyhot.models.losses.softmax import Softmax
from manyhot.models.losses.squared import Squared

DEFAULT_LOSS = Logistic.name
LOSSES: dict[str, Loss] = {x.name: x for x in (Logistic(), Softmax(), Squared(), Poisson())}


def loss_of(schema: Schema) -> Loss:
    """A model's loss, which knows its outputs."""
    if schema.loss not in LOSSES:
        raise CheckpointError(f"this manyhot knows no loss named {schema.loss!r}; upgrade it")
    return _with_outputs(schema.loss, LOSSES[schema.loss].output_names(schema))


@functools.lru_cache
def _with_outputs(name: str, outputs: tuple[str, ...]) -> Loss:
    return type(LOSSES[name])(outputs) if outputs else LOSSES[name]
