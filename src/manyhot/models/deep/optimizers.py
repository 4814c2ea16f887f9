"""How `manyhot train` updates each part of a deep model."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.optim.optimizer import ParamsT

from manyhot.models.deep.networks import WideAndDeep
from manyhot.models.linear.lanes import WIDEST
from manyhot.optim import FTRL, Optimizer, State

EMBEDDING_RATE = 0.2
EMBEDDING_PRIOR = 20.0
NETWORK_RATE = 0.002
# Of the rate that suits a linear model, which learns alone and in one pass.
WIDE_SHARE = 0.7
# The last share of a pass, in which the rates fall.
COOLING = 0.7


class AdagradWithPrior(Optimizer):
    """Adagrad under a Gaussian prior: each pass adds `prior`·w²/2 to a row's loss, once.

    Plain weight decay acts at every step, so it pulls hardest on the IDs with the most evidence.
    Here a row counts its steps while `fresh` is 1, and each step takes its share of the prior.
    """

    def __init__(self, params: ParamsT, lr: float, prior: float) -> None:
        super().__init__(params, {"lr": lr, "prior": prior, "fresh": 1.0})

    def states(self, group: dict[str, Any]) -> dict[str, State]:
        return {"sum": State(1.0), "steps": State(per_row=True)}

    @staticmethod
    def rule(weight: Any, grad: Any, sum: Any, steps: Any, lr: Any, prior: Any, fresh: Any) -> None:
        steps += fresh
        sum += grad * grad
        rate = lr / np.sqrt(sum)
        weight[:] = (weight - rate * grad) / (1 + rate * prior / np.maximum(steps, 1))


class WideRates(NamedTuple):
    """FTRL's settings for a linear model of the same log, and a mean row's sum of |values|."""

    rate: float = 0.0
    beta: float = 0.0
    row_size: float = 1.0


class Optimizers(NamedTuple):
    wide: FTRL
    embeddings: AdagradWithPrior
    network: torch.optim.Adam


def optimizers_for(model: WideAndDeep, rates: WideRates) -> Optimizers:
    """The optimizers of a loss that is summed over the batch."""
    crowding = min(float(WIDEST) / max(rates.row_size, 1), 1)
    parts: dict[str, list[torch.nn.Parameter]] = {"wide": [], "embeddings": [], "network": []}
    homes = {"bias": "wide", "wide": "wide", "embeddings": "embeddings", "items": "embeddings"}
    for name, parameter in model.named_parameters():
        parts[homes.get(name.partition(".")[0], "network")].append(parameter)
    return Optimizers(
        FTRL(parts["wide"], rates.rate * WIDE_SHARE * crowding, beta=rates.beta),
        AdagradWithPrior(parts["embeddings"], EMBEDDING_RATE * crowding**0.5, EMBEDDING_PRIOR),
        torch.optim.Adam([{"params": parts["network"]}], NETWORK_RATE, fused=True),
    )


def set_pace(optimizers: Iterable[torch.optim.Optimizer], share_left: float) -> None:
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["lr"] = group.setdefault("initial_lr", group["lr"]) * min(share_left / COOLING, 1)
