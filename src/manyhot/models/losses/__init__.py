"""The losses. Each is one object, in a file of its own."""

from manyhot.errors import InputError
from manyhot.models.losses.logistic import Logistic
from manyhot.models.losses.loss import Loss
from manyhot.models.losses.squared import Squared

DEFAULT_LOSS = Logistic.name
LOSSES: dict[str, Loss] = {loss.name: loss for loss in (Logistic(), Squared())}


def loss_named(name: str) -> Loss:
    if name not in LOSSES:
        raise InputError(f"--loss must be one of {', '.join(LOSSES)}, not {name!r}")
    return LOSSES[name]
