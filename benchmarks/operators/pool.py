"""Pooling, forward and backward, beside torch.segment_reduce and scatter_reduce."""

import torch
from torch import Tensor

import manyhot as mh
from benchmarks.common.timing import OURS, SpeedTable, measure

ROWS, MEAN_LENGTH = 10_000, 20


def seconds_of(mode: str, width: int) -> dict[str, float]:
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
    return measure(steps, rounds=3)


def main() -> None:
    torch.manual_seed(0)
    table = SpeedTable("Mode, width")
    for mode in ("mean", "max"):
        for width in (1, 16, 64):
            table.add(f"{mode}, {width}", seconds_of(mode, width))


if __name__ == "__main__":
    main()
