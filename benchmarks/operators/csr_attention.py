"""Sparse attention, forward and backward, beside PyTorch Geometric's gather-and-scatter form."""

from collections.abc import Callable

import torch
from torch import Tensor

import manyhot as mh
from benchmarks.common.memory import extra_bytes
from benchmarks.common.processes import in_other_process
from benchmarks.common.table import bytes_text
from benchmarks.common.timing import OURS, SpeedTable, measure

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


def peak_bytes(name: str, nodes: int, *rest: int) -> int:
    """How far one step raises the resident memory. A small graph first loads the code."""
    steps(500, *rest)[name]()
    return extra_bytes(steps(nodes, *rest)[name])


def main() -> None:
    table = SpeedTable("Nodes, degree, heads, depth")
    for case in CASES:
        contenders = steps(*case)
        torch.testing.assert_close(contenders[OURS](), contenders[PEER](), atol=1e-4, rtol=1e-4)
        seconds = measure(contenders, rounds=3)
        ours, theirs = (bytes_text(in_other_process(peak_bytes, x, *case)) for x in (OURS, PEER))
        table.add(", ".join(map(str, case)), seconds, {"Our peak memory": ours, "Theirs": theirs})


if __name__ == "__main__":
    main()
