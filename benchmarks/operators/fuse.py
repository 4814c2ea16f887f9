"""Fused expressions beside the same functions run by eager torch."""

from collections.abc import Callable

import torch
from torch import Tensor

import manyhot as mh
from benchmarks.common.timing import OURS, SpeedTable, measure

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


def seconds_of(rule: Callable[..., None], *arguments: object) -> dict[str, float]:
    fused, out = mh.fuse(rule), arguments[0]
    fused(*arguments)
    ours = out.clone()
    rule(*arguments)
    torch.testing.assert_close(ours, out, atol=1e-2 if out.itemsize == 2 else 1e-5, rtol=1e-2)
    contenders = {OURS: lambda: fused(*arguments), "eager torch": lambda: rule(*arguments)}
    if rule is five_operations:
        spare = torch.empty_like(arguments[1])
        contenders["eager torch, in place"] = lambda: five_in_place(*arguments, spare)
    return measure(contenders, rounds=3)


def main() -> None:
    torch.manual_seed(0)
    out, a, b = (torch.randn(SIDE, SIDE) for _ in range(3))
    cases = {
        "Five operations": (five_operations, out, a, b, 0.25),
        "in float16": (five_operations, out.half(), a.half(), b.half(), 0.25),
        "with one argument transposed": (five_operations, out, a, b.T, 0.25),
        "on 1,000 numbers": (five_operations, out[0, :1000], a[0, :1000], b[0, :1000], 0.25),
        "exp and log": (softplus, out, a),
        "A mean over rows of 64": (root_mean_square_norm, out.view(-1, 64), a.view(-1, 64)),
    }
    table = SpeedTable(f"{SIDE**2:,} numbers")
    for title, case in cases.items():
        table.add(title, seconds_of(*case))


if __name__ == "__main__":
    main()
