"""How `manyhot train` updates each part of a deep model."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.optim.optimizer import ParamsT

from manyhot.data.batch import Batch
from manyhot.models.deep.networks import FM, WideAndDeep
from manyhot.models.learner import Pass, Setup
from manyhot.models.linear.learner import learn_sample
from manyhot.optim import FTRL, Adam, Optimizer, State

EMBEDDING_RATE = 0.2
EMBEDDING_PRIOR = 20.0
NETWORK_RATE = 0.002
# The weights' rate, over the deviation that the linear model finds them to have.
WIDE_SHARE = 0.7
# Over many passes, large weights would overfit at that rate before any dense layers have learned,
# and at too low a one the embeddings overfit first. So it is as near this as these shares allow.
WIDE_RATE_IN_MANY_PASSES = 0.12
WIDE_SHARES_IN_MANY_PASSES = 0.15, 0.3
FEW_PASSES = 5
WIDE_BETA = 1.0
# The steps of a row's features add up, so rates shrink for a row with more features than this.
WIDEST = 64
# The last share of a pass, in which the rates fall.
COOLING = 0.7
# An update with this share of all the rows met is learned like a new log.
_SHARE_AT_FULL_PACE = 1 / 6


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
    """The weights' rate in a row of few features, and a mean row's sum of |values|."""

    rate: float = 0.0
    row_size: float = 1.0


def rates_for(setup: Setup, sample: Batch, network: type[WideAndDeep]) -> WideRates:
    """The weights' rates, from the priors that a linear model learns on a sample."""
    linear, _ = learn_sample(setup.schema, sample)
    common = linear.common
    sizes = np.bincount(sample.fields, np.abs(sample.values), len(common.priors.precisions))
    variances = sizes @ (1 / common.priors.precisions.astype(np.float64)) / (sizes.sum() or 1)
    # A network learns labels over their own scale.
    scale, _ = linear.baseline.scale_and_offset()
    deviations = np.sqrt(variances) * common.noise / np.where(scale > 0, scale, common.noise)
    is_short = setup.passes is not None and setup.passes <= FEW_PASSES
    deviation = float(deviations.mean())
    rate = WIDE_SHARE * deviation
    if not is_short and network is not FM:
        least, most = (share * deviation for share in WIDE_SHARES_IN_MANY_PASSES)
        rate = min(max(WIDE_RATE_IN_MANY_PASSES, least), most)
    return WideRates(rate, float(sizes.sum()) / len(sample))


class Optimizers(NamedTuple):
    wide: FTRL
    embeddings: AdagradWithPrior
    network: Adam


def optimizers_for(model: WideAndDeep, rates: WideRates) -> Optimizers:
    """The optimizers of a loss that is summed over the batch."""
    crowding = min(WIDEST / max(rates.row_size, 1), 1)
    parts: dict[str, list[torch.nn.Parameter]] = {"wide": [], "embeddings": [], "network": []}
    homes = {"bias": "wide", "wide": "wide", "embeddings": "embeddings", "items": "embeddings"}
    for name, parameter in model.named_parameters():
        parts[homes.get(name.partition(".")[0], "network")].append(parameter)
    return Optimizers(
        FTRL(parts["wide"], rates.rate * crowding, beta=WIDE_BETA),
        AdagradWithPrior(parts["embeddings"], EMBEDDING_RATE * crowding**0.5, EMBEDDING_PRIOR),
        Adam([{"params": parts["network"]}], NETWORK_RATE),
    )


def pace_of_pass(where: Pass, rows_met: int) -> float:
    """The share of the rates that a pass starts at.

    Many passes over a small update would outweigh all that was learned before, so they fade.
    """
    if where.is_first or not where.rows:
        return 1.0
    return min(where.rows / (rows_met * _SHARE_AT_FULL_PACE), 1.0) ** where.number


def set_pace(optimizers: Iterable[torch.optim.Optimizer], pace: float, share_left: float) -> None:
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            full = group.setdefault("initial_lr", group["lr"])
            group["lr"] = full * pace * min(share_left / COOLING, 1)
