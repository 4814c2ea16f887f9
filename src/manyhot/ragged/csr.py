"""torch's and SciPy's CSR matrices, to and from their components."""

import math
import sys
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from manyhot.ragged.checks import INDEX_TYPES, check_offsets, check_range, check_tensor


class Components(NamedTuple):
    """The rows of all matrices in a batch, one after another. `shape` arranges those rows."""

    values: Tensor
    columns: Tensor
    offsets: Tensor
    shape: tuple[int, ...]
    num_columns: int


def is_torch_csr(x: object) -> bool:
    return isinstance(x, Tensor) and x.layout == torch.sparse_csr


def is_scipy_csr(x: Any) -> bool:
    sparse = sys.modules.get("scipy.sparse")
    return sparse is not None and sparse.issparse(x) and x.format == "csr"


def join_batch(row_pointers: Tensor, batch_pointers: Tensor) -> Tensor:
    """Offsets from `row_pointers` of shape (matrices, rows + 1), which restart at each matrix."""
    if row_pointers[:, 0].any() or (row_pointers[:, -1] != batch_pointers.diff()).any():
        raise ValueError("each matrix's row pointers must run from 0 to its number of entries")
    starts = row_pointers[:, :-1] + batch_pointers[:-1, None].long()
    return torch.cat([starts.flatten(), batch_pointers[-1:]])


def split_torch(matrix: Tensor) -> Components:
    if not is_torch_csr(matrix):
        raise TypeError("expected a torch tensor in the sparse_csr layout")
    offsets, columns, values = matrix.crow_indices(), matrix.col_indices(), matrix.values()
    batch = offsets.dim() - 1
    shape = tuple(matrix.shape[: batch + 1])
    # torch checks none of this unless asked.
    check_tensor("the row pointers", offsets, INDEX_TYPES)
    check_tensor("the column indices", columns, INDEX_TYPES, batch + 1)
    pointers_fit = (
        offsets.shape == (*shape[:-1], shape[-1] + 1) and columns.shape[:-1] == shape[:-1]
    )
    if not pointers_fit or values.shape != (*columns.shape, *matrix.shape[batch + 2 :]):
        raise ValueError(f"the CSR tensor's components do not fit its shape {tuple(matrix.shape)}")
    if batch:
        counts = torch.arange(math.prod(shape[:-1]) + 1, device=matrix.device) * columns.shape[-1]
        offsets = join_batch(offsets.flatten(0, -2), counts)
    parts = Components(
        values.flatten(0, batch), columns.flatten(), offsets, shape, matrix.shape[batch + 1]
    )
    check_structure(parts)
    return parts


def join_torch(parts: Components) -> Tensor:
    """A torch CSR tensor of these components, whose structure must have been checked."""
    values, columns, offsets, (*batch, rows), num_columns = parts
    matrices = math.prod(batch)
    each = len(columns) // max(matrices, 1)
    if batch:
        places = torch.arange(matrices, device=offsets.device)[:, None]
        offsets = offsets[places * rows + torch.arange(rows + 1, device=offsets.device)]
        offsets = offsets - offsets[:, :1]
        if (offsets[:, -1] != each).any():
            raise ValueError("torch's batched CSR needs as many entries in every matrix")
    index_type = torch.promote_types(offsets.dtype, columns.dtype)
    matrix: Tensor = _Assemble.apply(  # type: ignore[no-untyped-call]
        values.reshape(*batch, each, *values.shape[1:]),
        offsets.to(index_type).reshape(*batch, rows + 1).contiguous(),
        columns.to(index_type).reshape(*batch, each).contiguous(),
        (*batch, rows, num_columns, *values.shape[1:]),
    )
    return matrix


def check_structure(parts: Components) -> None:
    """Raise unless the columns of each row rise. Torch would silently give wrong gradients."""
    columns, offsets = parts.columns, parts.offsets
    check_offsets("the row pointers", offsets, len(columns))
    check_range("the column indices", columns, parts.num_columns)
    falls = columns.new_zeros(len(columns) + 1, dtype=torch.bool)
    torch.le(columns[1:], columns[:-1], out=falls[1:-1])
    falls.index_fill_(0, offsets.long(), False)
    # Many times faster than `any` on the CPU.
    if falls.view(torch.uint8).max():
        raise ValueError(
            "the columns in each row of a torch CSR tensor must be sorted and distinct"
        )


def split_scipy(matrix: Any) -> Components:
    if not is_scipy_csr(matrix) or matrix.ndim != 2:
        raise TypeError("expected a SciPy matrix in CSR format; convert it with .tocsr()")
    values, columns, offsets = (
        torch.from_numpy(np.array(part)) for part in (matrix.data, matrix.indices, matrix.indptr)
    )
    if len(offsets) != matrix.shape[0] + 1 or values.shape != columns.shape:
        raise ValueError(f"the CSR matrix's components do not fit its shape {matrix.shape}")
    check_offsets("the row pointers", offsets, len(columns))
    check_range("the column indices", columns, matrix.shape[1])
    return Components(values, columns, offsets, matrix.shape[:1], matrix.shape[1])


class _Assemble(torch.autograd.Function):
    """`torch.sparse_csr_tensor`, whose own backward pass makes the matrix dense."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, offsets: Tensor, columns: Tensor, size: Any) -> Tensor:
        ctx.save_for_backward(offsets, columns)
        return torch.sparse_csr_tensor(offsets, columns, values, size, check_invariants=False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        offsets, columns = ctx.saved_tensors
        if is_torch_csr(grad) and grad.crow_indices().equal(offsets):  # noqa: SIM102
            if grad.col_indices().equal(columns):
                return grad.values(), None, None, None
        sparse_axes = offsets.dim() + 1
        rows = torch.repeat_interleave(offsets.diff().flatten().long())
        places = (*torch.unravel_index(rows, grad.shape[: sparse_axes - 1]), columns.flatten())
        trailing = grad.shape[sparse_axes:]
        if grad.layout == torch.strided:
            picked = grad[places]
        else:
            blank = torch.zeros(len(rows), *trailing, dtype=grad.dtype, device=grad.device)
            pattern = torch.sparse_coo_tensor(
                torch.stack(places), blank, grad.shape, is_coalesced=True, check_invariants=False
            )
            entries = grad.to_sparse(layout=torch.sparse_coo).coalesce()
            picked = entries.sparse_mask(pattern).values()
        return picked.reshape(*columns.shape, *trailing), None, None, None
