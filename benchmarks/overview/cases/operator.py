"""The operators, with their backward passes, beside the quickest way in plain torch."""

from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import Tensor

import manyhot as mh
from benchmarks.operators.csr_attention import gather_and_scatter
from benchmarks.operators.fuse import five_operations
from benchmarks.overview.cases import Call, Case

MEAN_LENGTH, WIDTH, HEADS = 11, 24, 3


def _with_backward(forward: Callable[[], Tensor], *inputs: Tensor) -> Call:
    grad = torch.randn_like(forward())
    return lambda: torch.autograd.grad(forward(), inputs, grad)


def cases(large: bool, _: Path) -> Iterator[Case]:
    torch.manual_seed(0)
    count = 30_000 if large else 12
    rows, columns = torch.randint(count, (2, count * MEAN_LENGTH))
    rows = rows.sort().values
    offsets = torch.searchsorted(rows, torch.arange(count + 1))
    yield from _on_ragged_rows(rows, columns, offsets)
    yield from _in_place(count)


def _on_ragged_rows(rows: Tensor, columns: Tensor, offsets: Tensor) -> Iterator[Case]:
    count = len(offsets) - 1
    scores = torch.randn(len(rows), requires_grad=True)

    def scattered() -> Tensor:
        largest = torch.full((count,), -torch.inf).scatter_reduce_(0, rows, scores.detach(), "amax")
        terms = (scores - largest.index_select(0, rows)).exp()
        return terms / torch.zeros(count).scatter_add_(0, rows, terms).index_select(0, rows)

    softmax = _with_backward(scattered, scores)
    ours = _with_backward(lambda: mh.csr_softmax(mh.Ragged(scores, offsets)).values, scores)
    yield Case("`csr_softmax`", "scatter operations", ours, softmax)
    parts = (count, count), 0, offsets, columns, scores
    ours = _with_backward(lambda: mh.sparse_matrix_softmax(*parts)[-1], scores)
    yield Case("`sparse_matrix_softmax`", "the same", ours, softmax)

    qkv = [torch.randn(count, HEADS, WIDTH // HEADS, requires_grad=True) for _ in range(3)]
    yield Case(
        "`csr_attention`",
        "gather and scatter",
        _with_backward(lambda: mh.csr_attention(*qkv, mh.Ragged(columns, offsets)), *qkv),
        _with_backward(lambda: gather_and_scatter(*qkv, rows, columns), *qkv),
    )

    def pooling(mode: str, width: int) -> Case:
        values = torch.randn(len(rows), width, requires_grad=True)
        return Case(
            f"`pool` by `{mode}`, width {width}",
            "`segment_reduce`",
            _with_backward(lambda: mh.pool(mh.Ragged(values, offsets), mode), values),
            _with_backward(lambda: torch.segment_reduce(values, mode, offsets=offsets), values),
        )

    yield pooling("mean", WIDTH)
    yield pooling("max", WIDTH)
    yield pooling("max", 1)

    weight = torch.randn(count * MEAN_LENGTH, requires_grad=True)
    factors = torch.rand(len(rows))

    def hashed_in_torch() -> Tensor:
        """A cheaper hash than ours: one product, and no signs."""
        slots = (columns[:, None] * 2654435761 + torch.arange(WIDTH)) % len(weight)
        terms = weight.index_select(0, slots.flatten()).view(-1, WIDTH) * factors[:, None]
        return torch.zeros(count, WIDTH).index_add_(0, rows, terms)

    sizes = {"num_outputs": WIDTH, "num_segments": count, "block": WIDTH}
    ours = _with_backward(lambda: mh.fun_hash(factors, columns, rows, weight, **sizes), weight)
    yield Case("`fun_hash`", "gather and scatter", ours, _with_backward(hashed_in_torch, weight))


def _in_place(count: int) -> Iterator[Case]:
    var, accum, linear = torch.rand(3, count * MEAN_LENGTH, WIDTH)
    chosen = torch.randperm(len(var))[:count]
    grad = torch.randn(count, WIDTH)
    rate, l1 = 0.1, 0.01

    def ftrl_in_torch() -> None:
        before = accum[chosen]
        after = before.addcmul(grad, grad)
        root = after.sqrt()
        moved = linear[chosen] + grad - (root - before.sqrt_()) * var[chosen] / rate
        accum[chosen] = after
        linear[chosen] = moved
        var[chosen] = (moved.clamp(-l1, l1) - moved) * rate / root

    def ftrl() -> None:
        mh.sparse_apply_ftrl(var, accum, linear, grad, chosen, lr=rate, l1=l1)

    yield Case("`sparse_apply_ftrl`", "eager torch", ftrl, ftrl_in_torch)

    fused = mh.fuse(five_operations)

    def fusing(title: str, dtype: torch.dtype) -> Case:
        arguments = *torch.randn(3, *var.shape, dtype=dtype), 0.25
        eager = lambda: five_operations(*arguments)  # noqa: E731
        return Case(title, "eager torch", lambda: fused(*arguments), eager)

    yield fusing("`fuse`", torch.float32)
    yield fusing("in float16", torch.float16)

    def picked_in_torch() -> None:
        var[chosen] = (grad * 0.25 + accum[chosen]) / (grad.abs() + 1)

    def picked() -> None:
        fused(mh.rows(var, chosen), grad, mh.rows(accum, chosen), 0.25)

    yield Case("on `rows`", "eager torch", picked, picked_in_torch)
