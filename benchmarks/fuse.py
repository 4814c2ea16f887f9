"""Fused expressions beside the same functions run by eager torch."""

from collections.abc import Callable

import torch
from timing import OURS, compare, describe_machine
from torch import Tensor

import manyhot as mh

SIDE = 4000


def five_operations(out: Tensor, a: Tensor, b: Tensor, t: float) -> None:
    out[:] = (a * t + b) / (a.abs() + 1)


def five_in_place(out: Tensor, a: Tensor, b: Tensor, t: float, spare: Tensor) -> None:
    """The best that eager torch can do: four passes, and no allocation."""
    torch.add(b, a, alpha=t, out=out).div_(torch.abs(a, out=spare).add_(1))


def softplus(out: Tensor, a: Tensor) -> None:
    out[:] = torch.log(torch.exp(a) + 1)


def root_mean_square_norm(out: Tensor, a: Tensor) -> None:
    out[:] = a / torch.sqrt((a * a).mean(dim=-1, keepdim=True) + 1e-6)


def run(title: str, rule: Callable[..., None], *arguments: object) -> None:
    fused, out = mh.fuse(rule), arguments[0]
    fused(*arguments)
    ours = out.clone()
    rule(*arguments)
    torch.testing.assert_close(ours, out, atol=1e-2 if out.itemsize == 2 else 1e-5, rtol=1e-2)
    contenders = {OURS: lambda: fused(*arguments), "eager torch": lambda: rule(*arguments)}
    if rule is five_operations:
        spare = torch.empty_like(arguments[1])
        contenders["eager torch, in place"] = lambda: five_in_place(*arguments, spare)
    compare(title, contenders, rounds=3)


if __name__ == "__main__":
    torch.manual_seed(0)
    print(describe_machine())
    out, a, b = (torch.randn(SIDE, SIDE) for _ in range(3))
    run("Five operations, 16 million numbers", five_operations, out, a, b, 0.25)
    run("The same in float16", five_operations, out.half(), a.half(), b.half(), 0.25)
    run("The same with one argument transposed", five_operations, out, a, b.T, 0.25)
    run("The same on 1,000 numbers", five_operations, out[0, :1000], a[0, :1000], b[0, :1000], 0.25)
    run("exp and log, 16 million numbers", softplus, out, a)
    run("A mean over rows of 64", root_mean_square_norm, out.view(-1, 64), a.view(-1, 64))
