"""Sparse attention, forward and backward, beside PyTorch Geometric's gather-and-scatter form."""

import ctypes
import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import torch
from timing import OURS, compare, describe_machine
from torch import Tensor

import manyhot as mh

PEER = "gather and scatter"
# Nodes, mean degree, heads and depth.
CASES = [(50_000, 20, 8, 8), (20_000, 20, 4, 32), (50_000, 20, 1, 64)]


def gather_and_scatter(q: Tensor, k: Tensor, v: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """The steps of `TransformerConv`: a query, key and value per edge, then a scatter."""
    scores = (q.index_select(0, rows) * k.index_select(0, columns)).sum(-1) * q.shape[2] ** -0.5
    index = rows[:, None].expand_as(scores)
    largest = q.new_full(q.shape[:2], -torch.inf).scatter_reduce_(0, index, scores.detach(), "amax")
    terms = (scores - largest.index_select(0, rows)).exp()
    totals = q.new_zeros(q.shape[:2]).scatter_add_(0, index, terms)
    messages = v.index_select(0, columns) * (terms / totals.index_select(0, rows))[..., None]
    return torch.zeros_like(q).scatter_add_(0, rows[:, None, None].expand_as(messages), messages)


def steps(nodes: int, degree: int, heads: int, depth: int) -> dict[str, Callable[[], object]]:
    torch.manual_seed(0)
    rows, columns = torch.randint(nodes, (2, nodes * degree))
    rows = rows.sort().values
    pattern = mh.Ragged(columns, torch.searchsorted(rows, torch.arange(nodes + 1)))
    *inputs, grad = (torch.randn(nodes, heads, depth, requires_grad=True) for _ in range(4))
    return {
        OURS: lambda: torch.autograd.grad(mh.csr_attention(*inputs, pattern), inputs, grad),
        PEER: lambda: torch.autograd.grad(gather_and_scatter(*inputs, rows, columns), inputs, grad),
    }


def peak_megabytes(name: str, case: tuple[int, ...]) -> float:
    """How far one step raises the resident memory of a fresh process, on Linux."""
    command = [sys.executable, __file__, name, *map(str, case)]
    return float(subprocess.run(command, capture_output=True, check=True).stdout)


def print_peak(name: str, nodes: int, *rest: int) -> None:
    def status(field: str) -> float:
        return (
            int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024
        )

    # A small graph first, to load the code.
    steps(500, *rest)[name]()
    step = steps(nodes, *rest)[name]
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    step()
    print(status("VmHWM") - before)


def main() -> None:
    print(describe_machine())
    for case in CASES:
        contenders = steps(*case)
        torch.testing.assert_close(contenders[OURS](), contenders[PEER](), atol=1e-4, rtol=1e-4)
        compare("{:,} nodes, mean degree {}, {} heads of {}".format(*case), contenders, rounds=3)
        ours, theirs = (peak_megabytes(name, case) for name in (OURS, PEER))
        print(f"  peak memory {ours:.0f} MiB against {theirs:.0f} MiB: {ours / theirs:.3f} of it")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print_peak(sys.argv[1], *map(int, sys.argv[2:]))
    else:
        main()
