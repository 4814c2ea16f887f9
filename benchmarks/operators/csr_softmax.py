"""Softmax over 4 million stored entries, beside the other ways that torch users have."""

import warnings
from collections.abc import Callable
from functools import partial

import fbgemm_gpu  # noqa: F401  (registers torch.ops.fbgemm)
import torch
from torch import Tensor

import manyhot as mh
from benchmarks.common.timing import OURS, SpeedTable, measure

ENTRIES = 4_000_000


def contenders(mean_length: int) -> tuple[Tensor, dict[str, Callable[[Tensor], Tensor]]]:
    """Each peer gets its own form of the structure ready-made."""
    rows = torch.randint(ENTRIES // mean_length, (ENTRIES,)).sort().values
    lengths = rows.bincount()
    offsets = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
    columns, longest = torch.arange(ENTRIES) - offsets[rows], int(lengths.max())
    values = torch.randn(ENTRIES)

    def fbgemm(x: Tensor) -> Tensor:
        return torch.ops.fbgemm.jagged_softmax(x[:, None], offsets, longest)[0][:, 0]

    def segment_reduce(x: Tensor) -> Tensor:
        largest = torch.segment_reduce(x.detach(), "max", offsets=offsets, unsafe=True)
        terms = (x - largest.index_select(0, rows)).exp_()
        totals = torch.segment_reduce(terms, "sum", offsets=offsets, unsafe=True)
        return terms / totals.index_select(0, rows)

    def scatter(x: Tensor) -> Tensor:
        largest = x.new_full(lengths.shape, -torch.inf).scatter_reduce_(0, rows, x.detach(), "amax")
        terms = (x - largest.index_select(0, rows)).exp_()
        return terms / x.new_zeros(lengths.shape).scatter_add_(0, rows, terms).index_select(0, rows)

    places, size = torch.stack([rows, columns]), (len(lengths), longest)

    def sparse(x: Tensor) -> Tensor:
        matrix = torch.sparse_coo_tensor(places, x, size, is_coalesced=True, check_invariants=False)
        return torch.sparse.softmax(matrix, 1).coalesce().values()

    def from_csr(x: Tensor) -> Tensor:
        matrix = torch.sparse_csr_tensor(offsets, columns, x, size, check_invariants=False)
        return mh.csr_softmax(matrix).values()

    functions = {
        OURS: lambda x: mh.csr_softmax(mh.Ragged(x, offsets)).values,
        "FBGEMM jagged_softmax": fbgemm,
        "torch.segment_reduce": segment_reduce,
        "scatter operations": scatter,
        "torch.sparse.softmax": sparse,
        "(ours on a torch CSR tensor)": from_csr,
    }
    for function in functions.values():
        torch.testing.assert_close(function(values), functions[OURS](values))
    functions["(dense torch.softmax)"] = lambda x: x.view(-1, mean_length).softmax(1).view(-1)
    return values, functions


def forward_seconds(mean_length: int) -> dict[str, float]:
    values, functions = contenders(mean_length)
    return measure({name: partial(function, values) for name, function in functions.items()})


def backward_seconds(mean_length: int) -> dict[str, float]:
    values, functions = contenders(mean_length)
    # torch's own CSR constructor has a dense backward pass.
    del functions["(ours on a torch CSR tensor)"]
    grad, values = torch.randn(ENTRIES), values.requires_grad_()
    calls = {
        name: partial(torch.autograd.grad, function(values), values, grad, retain_graph=True)
        for name, function in functions.items()
    }
    return measure(calls, rounds=3)


def main() -> None:
    warnings.filterwarnings("ignore", "Sparse CSR tensor support")
    torch.manual_seed(0)
    table = SpeedTable("Pass, mean row length")
    for title, seconds_of in (("forward", forward_seconds), ("backward", backward_seconds)):
        for mean_length in (16, 256):
            table.add(f"{title}, {mean_length}", seconds_of(mean_length))


if __name__ == "__main__":
    main()
