"""Pooling, forward and backward, beside torch.segment_reduce and scatter_reduce."""

import torch
from timing import OURS, compare, describe_machine
from torch import Tensor

import manyhot as mh

ROWS, MEAN_LENGTH = 10_000, 20


def run(mode: str, width: int) -> None:
    rows = torch.randint(ROWS, (ROWS * MEAN_LENGTH,)).sort().values
    offsets = torch.searchsorted(rows, torch.arange(ROWS + 1))
    values, grad = torch.randn(len(rows), width, requires_grad=True), torch.randn(ROWS, width)

    def scatter() -> Tensor:
        index, name = rows[:, None].expand_as(values), mode.replace("max", "amax")
        return grad.new_zeros(grad.shape).scatter_reduce_(
            0, index, values, name, include_self=False
        )

    functions = {
        OURS: lambda: mh.pool(mh.Ragged(values, offsets), mode),
        "torch.segment_reduce": lambda: torch.segment_reduce(values, mode, offsets=offsets),
        "scatter_reduce": scatter,
    }
    torch.testing.assert_close(functions[OURS](), scatter())
    steps = {
        name: lambda f=f: torch.autograd.grad(f(), values, grad) for name, f in functions.items()
    }
    compare(
        f"{mode} over {ROWS:,} rows of mean length {MEAN_LENGTH}, width {width}", steps, rounds=3
    )


if __name__ == "__main__":
    torch.manual_seed(0)
    print(describe_machine())
    for mode in ("mean", "max"):
        for width in (1, 16, 64):
            run(mode, width)
