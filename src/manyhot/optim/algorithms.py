"""The optimizers' settings and states. Their mathematics is in `manyhot.rules`.

All are lazy on tables and sparse gradients: a row without a gradient keeps its weight and state,
and counts no step. With g the gradient, each first adds `weight_decay`·w to g where it has one.
Their `options` are the keywords of `Optimizer`, such as `capturable`.
"""

import math
from typing import Any, ClassVar

from torch.optim.optimizer import ParamsT

from manyhot import rules
from manyhot.optim.optimizer import Group, Optimizer
from manyhot.table.state import State

_STEP = {"step": State(per_row=True)}


class SGD(Optimizer):
    """Gradient descent, as `torch.optim.SGD`.

        b ← momentum·b + (1 - dampening)·g, or g at a row's first step
        w ← w - lr·b, or w - lr·(g + momentum·b) with `nesterov`

    >>> layer = mh.nn.DynamicEmbedding(2, init_std=0)
    >>> optimizer = mh.optim.SGD(layer.parameters(), lr=0.1)
    >>> layer(torch.tensor([7, 7])).sum().backward()
    >>> optimizer.step()
    >>> layer.table.get(7)
    tensor([-0.2000, -0.2000])
    """

    rule = staticmethod(rules.sgd)

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        **options: Any,
    ) -> None:
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "dampening": dampening,
            "nesterov": nesterov,
            "weight_decay": weight_decay,
            "maximize": maximize,
        }
        super().__init__(params, defaults, **options)

    def check(self, group: Group) -> None:
        _check_not_negative(group, "lr", "momentum", "dampening", "weight_decay")
        if group["nesterov"] and (not group["momentum"] or group["dampening"]):
            raise ValueError("nesterov needs a momentum and no dampening")

    def states(self, group: Group) -> dict[str, State]:
        if not group["momentum"]:
            return {}
        return {"momentum_buffer": State(), **(_STEP if group["dampening"] else {})}

    def settings(self, group: Group) -> dict[str, Any]:
        return _without_zeros(group, "dampening", "weight_decay", "nesterov")


class Adagrad(Optimizer):
    """Adagrad (Duchi, Hazan and Singer, 2011), as `torch.optim.Adagrad`. At a row's step t:

        s ← s + g²
        w ← w - lr / (1 + (t - 1)·lr_decay) · g / (√s + eps)

    >>> layer = mh.nn.DynamicEmbedding(2, init_std=0)
    >>> optimizer = mh.optim.Adagrad(layer.parameters(), lr=0.1)
    >>> (layer(torch.tensor(7)) @ torch.tensor([3.0, -4.0])).backward()
    >>> optimizer.step()
    >>> layer.table.get(7)
    tensor([-0.1000,  0.1000])
    """

    rule = staticmethod(rules.adagrad)

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        *,
        maximize: bool = False,
        **options: Any,
    ) -> None:
        defaults = {
            "lr": lr,
            "lr_decay": lr_decay,
            "weight_decay": weight_decay,
            "initial_accumulator_value": initial_accumulator_value,
            "eps": eps,
            "maximize": maximize,
        }
        super().__init__(params, defaults, **options)

    def check(self, group: Group) -> None:
        _check_not_negative(
            group, "lr", "lr_decay", "weight_decay", "initial_accumulator_value", "eps"
        )

    def states(self, group: Group) -> dict[str, State]:
        squares = State(group["initial_accumulator_value"])
        return {"sum": squares, **(_STEP if group["lr_decay"] else {})}

    def settings(self, group: Group) -> dict[str, Any]:
        return _without_zeros(group, "lr_decay", "weight_decay")


class RowwiseAdagrad(Adagrad):
    """Adagrad with one accumulator for each row, which nearly halves a table's memory.

        s ← s + mean(g²)
        w ← w - lr / (1 + (t - 1)·lr_decay) · g / (√s + eps)

    A dense parameter's rows lie along its first axis, and a vector is one row.

    >>> layer = mh.nn.DynamicEmbedding(2, init_std=0)
    >>> optimizer = mh.optim.RowwiseAdagrad(layer.parameters(), lr=0.1)
    >>> (layer(torch.tensor(7)) @ torch.tensor([1.0, -7.0])).backward()
    >>> optimizer.step()
    >>> layer.table.get(7)
    tensor([-0.0200,  0.1400])
    """

    rule = staticmethod(rules.rowwise_adagrad)

    def states(self, group: Group) -> dict[str, State]:
        return {name: State(x.initial, per_row=True) for name, x in super().states(group).items()}


class Adam(Optimizer):
    """Adam (Kingma and Ba, 2015), as `torch.optim.Adam`, but each row counts its own steps t.

        m ← β₁·m + (1 - β₁)·g
        v ← β₂·v + (1 - β₂)·g²
        w ← w - lr · m / (1 - β₁ᵗ) / (√(v / (1 - β₂ᵗ)) + eps)

    >>> layer = mh.nn.DynamicEmbedding(2, init_std=0)
    >>> optimizer = mh.optim.Adam(layer.parameters())
    >>> (layer(torch.tensor(7)) @ torch.tensor([3.0, -4.0])).backward()
    >>> optimizer.step()
    >>> layer.table.get(7)
    tensor([-0.0010,  0.0010])
    """

    rule = staticmethod(rules.adam)
    newer_settings: ClassVar[Group] = {"decoupled_weight_decay": False}

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        decoupled_weight_decay: bool = False,
        **options: Any,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "amsgrad": amsgrad,
            "decoupled_weight_decay": decoupled_weight_decay,
            "weight_decay": weight_decay,
            "maximize": maximize,
        }
        super().__init__(params, defaults, **options)

    def check(self, group: Group) -> None:
        _check_not_negative(group, "lr", "eps", "weight_decay")
        if len(group["betas"]) != 2 or not all(0 <= beta < 1 for beta in group["betas"]):
            raise ValueError(f"betas must be two numbers in [0, 1), not {group['betas']}")

    def states(self, group: Group) -> dict[str, State]:
        maximum = {"max_exp_avg_sq": State()} if group["amsgrad"] else {}
        return {"exp_avg": State(), "exp_avg_sq": State(), **maximum, **_STEP}

    def settings(self, group: Group) -> dict[str, Any]:
        beta1, beta2 = group["betas"]
        settings = _without_zeros(group, "weight_decay") | {"beta1": beta1, "beta2": beta2}
        if group.get("decoupled_weight_decay"):
            settings["decoupled_decay"] = settings.pop("weight_decay")
        return settings


class AdamW(Adam):
    """Adam with decoupled weight decay (Loshchilov and Hutter, 2019), as `torch.optim.AdamW`.

        w ← w·(1 - lr·weight_decay), and then Adam's step

    A row decays only in the steps that give it a gradient.

    >>> layer = mh.nn.DynamicEmbedding.from_pretrained(torch.ones(1, 2))
    >>> optimizer = mh.optim.AdamW(layer.parameters(), lr=0.1, weight_decay=0.5)
    >>> layer(torch.tensor(0))[0].backward()
    >>> optimizer.step()
    >>> layer.table.get(0)
    tensor([0.8500, 0.9500])
    """

    newer_settings: ClassVar[Group] = {"decoupled_weight_decay": True}

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(
            params, lr, betas, eps, weight_decay, amsgrad, decoupled_weight_decay=True, **options
        )


class FTRL(Optimizer):
    """FTRL-proximal (McMahan and others, 2013), in a form that keeps initial weights.

        n ← n + g², and then g ← g + 2·l2_shrinkage·w
        r = lr / (n^-lr_power + beta + 2·l2·lr)
        s = g - sign(w)·l1 where w ≠ 0, else g + z
        z ← clamp(s - w/r, ±l1)
        w ← soft_threshold(w - r·s, r·l1)

    From zero weights this is the textbook rule. `l1` is on the scale of summed gradients: a weight
    stays at zero until its gradients add up to more than `l1`, so a loss averaged over the batch
    needs a smaller one than a summed loss.

    >>> layer = mh.nn.DynamicEmbedding(2, init_std=0)
    >>> optimizer = mh.optim.FTRL(layer.parameters(), lr=0.1, l1=2)
    >>> (layer(torch.tensor(7)) @ torch.tensor([-1.0, -4.0])).backward()
    >>> optimizer.step()
    >>> layer.table.get(7)
    tensor([0.0000, 0.0500])
    """

    rule = staticmethod(rules.ftrl)

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.05,
        *,
        l1: float = 0,
        l2: float = 0,
        beta: float = 0,
        lr_power: float = -0.5,
        l2_shrinkage: float = 0,
        initial_accumulator_value: float = 0,
        **options: Any,
    ) -> None:
        defaults = {
            "lr": lr,
            "lr_power": lr_power,
            "l1": l1,
            "l2": l2,
            "l2_shrinkage": l2_shrinkage,
            "beta": beta,
            "initial_accumulator_value": initial_accumulator_value,
        }
        super().__init__(params, defaults, **options)

    def check(self, group: Group) -> None:
        _check_not_negative(
            group, "lr", "l1", "l2", "l2_shrinkage", "beta", "initial_accumulator_value"
        )
        if not -math.inf < group["lr_power"] <= 0:
            raise ValueError(f"lr_power must be at most 0, not {group['lr_power']}")

    def states(self, group: Group) -> dict[str, State]:
        linear = {"linear": State()} if group["l1"] else {}
        return {"accumulator": State(group["initial_accumulator_value"]), **linear}

    def settings(self, group: Group) -> dict[str, Any]:
        power = None if group["lr_power"] == -0.5 else -group["lr_power"]
        return group | {"power": power, "shrinkage": group["l2_shrinkage"] or None}


def _check_not_negative(group: Group, *names: str) -> None:
    for name in names:
        if not 0 <= group[name] < math.inf:
            raise ValueError(f"{name} must be a finite number of at least 0, not {group[name]}")


def _without_zeros(group: Group, *names: str) -> dict[str, Any]:
    """The group with None for these settings' zeros, which leaves their terms out of the kernel."""
    return group | {name: group[name] or None for name in names}
