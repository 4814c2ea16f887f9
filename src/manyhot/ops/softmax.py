"""Softmax over the stored entries of each row."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from manyhot.ops.arguments import (
    as_int64,
    as_matrix,
    check_floats,
    check_one_device,
    restored,
    whole_number,
    widened,
)
from manyhot.ops.backend import allocate, launchers_for
from manyhot.ops.registry import operator
from manyhot.ragged import Ragged, csr
from manyhot.ragged.checks import INDEX_TYPES, check_offsets, check_range, check_tensor


def csr_softmax(x: Any) -> Any:
    """Softmax over each row's stored entries, apart for each place on the trailing axes.

    `x` is a Ragged, a torch CSR tensor or a SciPy CSR matrix, and the result is of the same kind.
    Empty rows stay empty, and a row that is all -inf gives zeros.

    >>> csr_softmax(Ragged.from_lists([[0.0, 0.0], [], [7.0]])).tolist()
    [[0.5, 0.5], [], [1.0]]
    """
    if isinstance(x, Ragged):
        return x.with_values(_softmax(x.values, x.offsets))
    if csr.is_torch_csr(x):
        parts = csr.split_torch(x)
        return csr.join_torch(parts._replace(values=_softmax(parts.values, parts.offsets)))
    if not csr.is_scipy_csr(x):
        raise TypeError(f"x must be a Ragged or in CSR form, not a {_describe(x)}")
    parts = csr.split_scipy(x)
    if not x.has_canonical_format and not x.sorted_indices().has_canonical_format:
        raise ValueError("the matrix stores some entries twice; call x.sum_duplicates() first")
    values = _softmax(parts.values, parts.offsets)
    return type(x)((values.numpy(), parts.columns.numpy(), parts.offsets.numpy()), shape=x.shape)


def sparse_matrix_softmax(
    dense_shape: Tensor | Sequence[int],
    batch_pointers: Tensor | int,
    row_pointers: Tensor,
    col_indices: Tensor,
    values: Tensor,
) -> tuple[Any, Any, Tensor, Tensor, Tensor]:
    """`csr_softmax` on the components of a batch of matrices. Only the last result is new.

    `dense_shape` is (rows, columns) or (matrices, rows, columns). `batch_pointers` has each
    matrix's start in `values`, and then the end; any scalar stands for one matrix. Each matrix
    has rows + 1 `row_pointers`, from 0.

    >>> pointers, columns = torch.tensor([0, 2, 3]), torch.tensor([0, 5, 2])
    >>> sparse_matrix_softmax((2, 6), 0, pointers, columns, torch.ones(3))[-1]
    tensor([0.5000, 0.5000, 1.0000])
    """
    check_tensor("row_pointers", row_pointers, INDEX_TYPES, 1)
    check_tensor("col_indices", col_indices, INDEX_TYPES, 1)
    check_tensor("values", values)
    if values.shape[:1] != col_indices.shape:
        raise ValueError(
            f"values {tuple(values.shape)} do not match {len(col_indices)} col_indices"
        )
    sizes: Any = dense_shape
    if isinstance(dense_shape, (list, tuple)):
        sizes = [whole_number("dense_shape", size, 0) for size in dense_shape]
        sizes = torch.tensor(sizes, dtype=torch.int64, device="cpu")
    check_tensor("dense_shape", sizes, INDEX_TYPES, 1)
    starts = None
    if isinstance(batch_pointers, Tensor):
        check_tensor("batch_pointers", batch_pointers, INDEX_TYPES, min(batch_pointers.dim(), 1))
        starts = batch_pointers if batch_pointers.dim() else None
    else:
        whole_number("batch_pointers", batch_pointers, 0)
    check_one_device(values, row_pointers, col_indices, starts)
    offsets = _batch_offsets(sizes, starts, row_pointers, col_indices)
    return dense_shape, batch_pointers, row_pointers, col_indices, _softmax(values, offsets)


def _describe(x: Any) -> str:
    return f"tensor with layout {x.layout}" if isinstance(x, Tensor) else type(x).__name__


def _softmax(values: Tensor, offsets: Tensor) -> Tensor:
    check_floats(values=values)
    result: Tensor = _forward(as_matrix(widened(values)), as_int64(offsets))
    return restored(result, values.shape, values.dtype)


@operator("batch_offsets")
def _batch_offsets(
    dense_shape: Tensor, batch_pointers: Tensor | None, row_pointers: Tensor, col_indices: Tensor
) -> Tensor:
    """Check the components, and number the rows through the whole batch."""
    sizes = dense_shape.tolist()
    if len(sizes) not in (2, 3) or min(sizes) < 0:
        raise ValueError(f"dense_shape must hold two or three sizes, not {sizes}")
    matrices, rows = math.prod(sizes[:-2]), sizes[-2]
    if batch_pointers is None:
        batch_pointers = torch.tensor([0, len(col_indices)], device=row_pointers.device)
    if len(batch_pointers) != matrices + 1 or len(row_pointers) != matrices * (rows + 1):
        raise ValueError(
            f"dense_shape {sizes} needs {matrices + 1} batch_pointers and {matrices * (rows + 1)} "
            f"row_pointers, not {len(batch_pointers)} and {len(row_pointers)}"
        )
    check_offsets("batch_pointers", batch_pointers, len(col_indices))
    check_range("col_indices", col_indices, sizes[-1])
    return csr.join_batch(row_pointers.reshape(matrices, rows + 1), batch_pointers)


@_batch_offsets.register_fake
def _(_: Tensor, batch_pointers: Tensor | None, row_pointers: Tensor, __: Tensor) -> Tensor:
    matrices = 1 if batch_pointers is None else batch_pointers.shape[0] - 1
    return row_pointers.new_empty(row_pointers.shape[0] - matrices + 1, dtype=torch.int64)


@operator("csr_softmax")
def _forward(values: Tensor, offsets: Tensor) -> Tensor:
    check_offsets("the row pointers", offsets, len(values))
    out = allocate(values, values.shape)
    launchers_for(values).csr_softmax(values, offsets, out)
    return out


@operator("csr_softmax_backward")
def _backward(grad: Tensor, result: Tensor, offsets: Tensor) -> Tensor:
    check_offsets("the row pointers", offsets, len(grad))
    out = allocate(grad, grad.shape)
    launchers_for(grad).csr_softmax_backward(grad.contiguous(), result, offsets, out)
    return out


def _save(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    ctx.save_for_backward(output, inputs[1])


_forward.register_fake(lambda values, _: values.new_empty(values.shape))
_backward.register_fake(lambda grad, *_: grad.new_empty(grad.shape))
_forward.register_autograd(lambda ctx, grad: (_backward(grad, *ctx.saved_tensors), None), _save)
