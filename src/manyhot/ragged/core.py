"""The Ragged type."""

import math
import operator
from collections.abc import Callable, Sequence
from numbers import Number
from typing import Any, NoReturn

import torch
from torch import Tensor

from manyhot.ragged.checks import (
    INDEX_TYPES,
    check_offsets,
    check_range,
    check_tensor,
    moved_offsets,
)
from manyhot.ragged.csr import Components, check_structure, join_torch, split_scipy, split_torch
from manyhot.torch_internals import (
    MarkedTensor,
    assert_in_graph,
    assume,
    register_collation,
    register_container,
)

# The names under which torch hands over `tensor + ragged` and the like, and our methods for them.
_FROM_TENSORS = {
    **{"add": "__radd__", "sub": "__rsub__", "mul": "__rmul__", "div": "__rtruediv__"},
    **{"pow": "__rpow__", "__floordiv__": "__rfloordiv__", "remainder": "__rmod__"},
    **{"__rsub__": "__sub__", "__rdiv__": "__truediv__", "__rpow__": "__pow__"},
    **{"__rfloordiv__": "__floordiv__", "__rmod__": "__mod__"},
    **{"__and__": "__and__", "__rand__": "__and__", "__or__": "__or__", "__ror__": "__or__"},
    **{"bitwise_and": "__and__", "bitwise_or": "__or__"},
    **{"lt": "__gt__", "le": "__ge__", "gt": "__lt__", "ge": "__le__"},
    **{"eq": "__eq__", "__eq__": "__eq__", "ne": "__ne__"},
}


def _elementwise(function: Callable[..., Any], *, reflected: bool = False) -> Callable[..., Any]:
    def method(self: "Ragged", other: Any) -> Any:
        if not isinstance(other, (Ragged, Tensor, int, float, Number)):
            return NotImplemented
        ours, theirs = self._line_up(other)
        return self.with_values(function(theirs, ours) if reflected else function(ours, theirs))

    return method


class Ragged:
    """Rows of uneven length: row i is `values[offsets[i]:offsets[i + 1]]`.

    `offsets` rises from 0 to `len(values)`. `shape` arranges the rows, and defaults to one axis.
    `values` may have trailing axes. A tensor in arithmetic broadcasts against
    `(*shape, 1, *trailing)`, where the 1 stands for the uneven axis.

    >>> rows = Ragged.from_lists([[1, 2], [], [3]])
    >>> (rows * 10 + torch.tensor([[1], [2], [3]])).tolist()
    [[11, 21], [], [33]]
    """

    def __init__(self, values: Tensor, offsets: Tensor, shape: Sequence[int] | None = None) -> None:
        check_tensor("values", values)
        check_tensor("offsets", offsets, INDEX_TYPES, 1)
        if values.dim() == 0 or offsets.shape[0] == 0:
            raise ValueError("values needs an axis, and offsets one more entry than there are rows")
        if values.device != offsets.device:
            raise ValueError(f"values are on {values.device}, but offsets on {offsets.device}")
        rows = offsets.shape[0] - 1
        self.values = values
        self.offsets = offsets
        self.shape: tuple[int, ...] = (rows,) if shape is None else tuple(map(_size, shape))
        if not self.shape or any(size < 0 for size in self.shape) or math.prod(self.shape) != rows:
            raise ValueError(f"shape {self.shape} does not hold {rows} rows")
        # Operators check again, so a graph or a GPU need not stop for it here.
        if not torch.compiler.is_compiling() and type(offsets) is Tensor and offsets.is_cpu:
            check_offsets("offsets", offsets, values.shape[0])

    @property
    def dtype(self) -> torch.dtype:
        return self.values.dtype

    @property
    def device(self) -> torch.device:
        return self.values.device

    def lengths(self) -> Tensor:
        """The length of each row, arranged as `shape`."""
        return self.offsets.diff().reshape(self.shape)

    def row_numbers(self) -> Tensor:
        """For each entry, the row that holds it."""
        if not torch.compiler.is_compiling():
            check_offsets("offsets", self.offsets, self.values.shape[0])
            return torch.repeat_interleave(self.offsets.diff().long())
        # Safe without a look at the offsets, and in operations that ONNX has. An entry's row is the
        # number of rows that end at it or before.
        size = self.values.shape[0]
        ends = self.offsets[1:].long().clamp(0, size)
        return ends.new_zeros(size + 1).scatter_add(0, ends, torch.ones_like(ends)).cumsum(0)[:-1]

    def last(self, n: int) -> "Ragged":
        """The last `n` entries of each row, or all of a shorter one.

        >>> Ragged.from_lists([[1, 2, 3], [4]]).last(2).to_padded(length=2, left=True).tolist()
        [[2, 3], [0, 4]]
        """
        if _size(n) < 0:
            raise ValueError(f"n must be at least 0, not {n}")
        entries = torch.arange(self.values.shape[0], device=self.device)
        is_kept = self.offsets[1:][self.row_numbers()] - entries <= n
        offsets = _offsets_from(self.offsets.diff().clamp(max=n)).to(self.offsets.dtype)
        return _unchecked(self.values[is_kept.nonzero().flatten()], offsets, self.shape)

    def with_values(self, values: Tensor) -> "Ragged":
        """The same rows holding other values, as in `x.with_values(x.values.relu())`."""
        check_tensor("values", values)
        if values.shape[:1] != self.values.shape[:1] or values.device != self.device:
            raise ValueError(f"values must have {len(self.values)} entries, on {self.device}")
        return _unchecked(values, self.offsets, self.shape)

    def to(self, *args: Any, **kwargs: Any) -> "Ragged":
        """As `Tensor.to`. The offsets follow to the device and keep their dtype."""
        values = self.values.to(*args, **kwargs)
        offsets = moved_offsets(self.offsets, values.shape[0], values.device)
        return _unchecked(values, offsets, self.shape)

    def pin_memory(self) -> "Ragged":
        return _unchecked(self.values.pin_memory(), self.offsets.pin_memory(), self.shape)

    def reshape(self, *shape: Any) -> "Ragged":
        """Arrange the same rows anew. One size may be -1."""
        sizes = tuple(
            shape[0] if len(shape) == 1 and isinstance(shape[0], (list, tuple)) else shape
        )
        known = math.prod([size for size in sizes if size != -1])
        if known and sum([size == -1 for size in sizes]) == 1:
            rest = (self.offsets.shape[0] - 1) // known
            sizes = tuple(rest if size == -1 else size for size in sizes)
        return Ragged(self.values, self.offsets, sizes)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> Any:
        """Index the rows as a tensor of `shape`. One row comes as a tensor, several as a Ragged."""
        if not self.offsets.is_cpu and not torch.compiler.is_compiling():
            check_offsets("offsets", self.offsets, self.values.shape[0])
        if isinstance(index, slice) and index.step is None:
            start, stop, _ = index.indices(self.shape[0])
            count, each = max(stop - start, 0), math.prod(self.shape[1:])
            offsets = self.offsets[start * each : (start + count) * each + 1]
            return _unchecked(
                self._between(offsets), offsets - offsets[0], (count, *self.shape[1:])
            )
        if isinstance(index, int) and len(self.shape) == 1:
            if not -self.shape[0] <= index < self.shape[0]:
                raise IndexError(f"row {index} is out of range for {self.shape[0]} rows")
            return self._between(self.offsets[index % self.shape[0] :][:2])
        starts, stops = self._bounds(index)
        if starts.dim() == 0:
            return self._between(torch.stack([starts, stops]))
        lengths = (stops - starts).flatten().long()
        offsets = _offsets_from(lengths)
        shifts = torch.repeat_interleave(starts.flatten() - offsets[:-1], lengths)
        entries = shifts + torch.arange(shifts.shape[0], device=self.device)
        return _unchecked(self.values[entries], offsets, tuple(starts.shape))

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        """The samples that a DataLoader asks for, which its default collation stacks again."""
        chosen = self[torch.as_tensor(indices, dtype=torch.int64)]
        if len(self.shape) > 1:
            return [chosen[place] for place in range(len(chosen))]
        return [row.as_subclass(_Row) for row in chosen.values.split(chosen.lengths().tolist())]

    def _bounds(self, index: Any) -> tuple[Tensor, Tensor]:
        starts, stops = self.offsets[:-1], self.offsets[1:]
        if self.offsets.is_cpu or torch.compiler.is_compiling():
            return starts.reshape(self.shape)[index], stops.reshape(self.shape)[index]
        # On a GPU, an index out of range would end the process's use of the device.
        parts = index if isinstance(index, tuple) else (index,)
        numbers = torch.arange(len(starts), device="cpu").reshape(self.shape)
        rows = numbers[tuple(x.cpu() if isinstance(x, Tensor) else x for x in parts)]
        rows = rows.to(self.device)
        return starts[rows], stops[rows]

    def _between(self, offsets: Tensor) -> Tensor:
        first, length = offsets[0].item(), (offsets[-1] - offsets[0]).item()
        assume(first >= 0)
        return self.values.narrow(0, first, length)  # type: ignore[arg-type]

    def _line_up(self, other: Any) -> tuple[Tensor, Any]:
        """Our values and the other operand's, ready to broadcast."""
        trailing = self.values.dim() - 1
        if isinstance(other, Ragged):
            self.check_same_rows(other)
            ours, theirs = self.values, other.values
            while ours.dim() != theirs.dim():
                if ours.dim() < theirs.dim():
                    ours = ours.unsqueeze(1)
                else:
                    theirs = theirs.unsqueeze(1)
            return ours, theirs
        if not isinstance(other, Tensor) or other.dim() <= trailing:
            return self.values, other
        *leading, uneven = other.shape[: other.dim() - trailing]
        fits = all(size in (1, ours) for size, ours in zip(leading[::-1], self.shape[::-1]))  # noqa: B905
        if uneven != 1 or len(leading) > len(self.shape) or not fits:
            shape = (*self.shape, 1, *self.values.shape[1:])
            raise ValueError(
                f"a tensor of shape {tuple(other.shape)} does not broadcast to {shape}"
            )
        per_row = other.expand(*self.shape, *other.shape[len(leading) :])
        return self.values, per_row.flatten(0, len(self.shape))[self.row_numbers()]

    def check_same_rows(self, other: "Ragged") -> None:
        message = "the two Raggeds must have the same shape and row lengths"
        if self.shape != other.shape:
            raise ValueError(message)
        if self.offsets is other.offsets:
            return
        if torch.compiler.is_compiling():
            assert_in_graph((self.offsets == other.offsets).all(), message)
        elif (self.offsets != other.offsets).any():
            raise ValueError(message)

    __add__, __radd__ = _elementwise(operator.add), _elementwise(operator.add, reflected=True)
    __sub__, __rsub__ = _elementwise(operator.sub), _elementwise(operator.sub, reflected=True)
    __mul__, __rmul__ = _elementwise(operator.mul), _elementwise(operator.mul, reflected=True)
    __pow__, __rpow__ = _elementwise(operator.pow), _elementwise(operator.pow, reflected=True)
    __truediv__ = _elementwise(operator.truediv)
    __rtruediv__ = _elementwise(operator.truediv, reflected=True)
    __floordiv__, __mod__ = _elementwise(operator.floordiv), _elementwise(operator.mod)
    __rfloordiv__ = _elementwise(operator.floordiv, reflected=True)
    __rmod__ = _elementwise(operator.mod, reflected=True)
    __and__, __or__ = _elementwise(operator.and_), _elementwise(operator.or_)
    __lt__, __le__ = _elementwise(operator.lt), _elementwise(operator.le)
    __gt__, __ge__ = _elementwise(operator.gt), _elementwise(operator.ge)
    __eq__, __ne__ = _elementwise(operator.eq), _elementwise(operator.ne)
    __hash__ = object.__hash__
    # Makes NumPy's scalars leave arithmetic to us.
    __array_ufunc__ = None

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, inputs: Any, options: Any = None) -> Any:
        """`torch.compile` sends every operator with a tensor on either side this way."""
        name = _FROM_TENSORS.get(function.__name__)
        if name is None or options or len(inputs) != 2 or not isinstance(inputs[0], Tensor):
            return NotImplemented
        return getattr(inputs[1], name)(inputs[0])

    def __neg__(self) -> "Ragged":
        return self.with_values(-self.values)

    def __abs__(self) -> "Ragged":
        return self.with_values(self.values.abs())

    def __invert__(self) -> "Ragged":
        return self.with_values(~self.values)

    def __bool__(self) -> NoReturn:
        raise ValueError("a Ragged is neither true nor false; use .values.all() or .values.any()")

    def __repr__(self) -> str:
        return f"Ragged(values={self.values}, offsets={self.offsets}, shape={self.shape})"

    @classmethod
    def from_lists(
        cls, rows: Sequence[Any], dtype: torch.dtype | None = None, *, trailing_axes: int = 0
    ) -> "Ragged":
        """From nested lists. Rows are the innermost lists, apart from `trailing_axes` levels."""
        shape = [len(rows)]
        for _ in range(_depth(rows) - trailing_axes - 2):
            if len({len(row) for row in rows}) > 1:
                raise ValueError("only rows may differ in length; for vectors pass trailing_axes=1")
            shape.append(len(rows[0]))
            rows = [inner for row in rows for inner in row]
        flat = [value for row in rows for value in row]
        values = torch.tensor(flat, dtype=dtype or (None if flat else torch.int64))
        return cls(values, _offsets_from(torch.tensor([*map(len, rows)], dtype=torch.int64)), shape)

    @classmethod
    def stack(cls, samples: Sequence["Tensor | Ragged"]) -> "Ragged":
        """Put samples along a new first axis: tensors as rows, or Raggeds of one shape."""
        raggeds = [x for x in samples if isinstance(x, Ragged)]
        if not samples or len(raggeds) not in (0, len(samples)):
            raise ValueError("stack takes one or more tensors, or one or more Raggeds")
        if not raggeds:
            values = torch.cat(list(samples))  # type: ignore[arg-type]
            lengths = torch.tensor([len(row) for row in samples], device=values.device)
            return cls(values, _offsets_from(lengths))
        if len({x.shape for x in raggeds}) > 1:
            raise ValueError("the Raggeds to be stacked must have one shape")
        offsets = _offsets_from(torch.stack([x.offsets for x in raggeds]).diff().flatten())
        return cls(
            torch.cat([x.values for x in raggeds]), offsets, (len(raggeds), *raggeds[0].shape)
        )

    def tolist(self) -> list[Any]:
        check_offsets("offsets", self.offsets, len(self.values))
        values, offsets = self.values.tolist(), self.offsets.tolist()
        rows = [values[offsets[i] : offsets[i + 1]] for i in range(len(offsets) - 1)]
        for axis in range(len(self.shape) - 1, 0, -1):
            size = self.shape[axis]
            rows = [rows[i * size : (i + 1) * size] for i in range(math.prod(self.shape[:axis]))]
        return rows

    @classmethod
    def from_padded(cls, padded: Tensor, lengths: Tensor) -> "Ragged":
        """From `padded` of shape `(*lengths.shape, longest, *trailing)`."""
        check_tensor("padded", padded)
        check_tensor("lengths", lengths, INDEX_TYPES)
        axis = lengths.dim()
        if padded.dim() <= axis or padded.shape[:axis] != lengths.shape:
            raise ValueError(f"padded must have the axes {tuple(lengths.shape)} and then one more")
        longest = padded.shape[axis]
        if not torch.compiler.is_compiling() and ((lengths < 0) | (lengths > longest)).any():
            raise ValueError(f"lengths must lie between 0 and {longest}")
        kept = torch.arange(longest, device=padded.device) < lengths[..., None]
        return cls(padded[kept], _offsets_from(lengths.flatten()), lengths.shape)

    def to_padded(
        self, pad_value: float = 0, length: int | None = None, *, left: bool = False
    ) -> Tensor:
        """A tensor of shape `(*shape, length, *trailing)`; `length` defaults to the longest.

        The padding follows each row, or with `left` goes before it.
        """
        lengths, rows = self.offsets.diff(), self.row_numbers()
        if length is None or not torch.compiler.is_compiling():
            longest: Any = torch.cat([lengths, lengths.new_zeros(1)]).max().item()
            if length is not None and length < longest:
                raise ValueError(
                    f"a row of {longest} does not fit the length {length}; "
                    f"to cut the rows, first call last({length})"
                )
            length = longest if length is None else length
        else:
            assert_in_graph((lengths <= length).all(), "a row does not fit the length")
        trailing = self.values.shape[1:]
        padded = self.values.new_full((lengths.shape[0], length, *trailing), pad_value)
        origins = self.offsets[1:] - length if left else self.offsets[:-1]
        places = torch.arange(rows.shape[0], device=self.device) - origins[rows]
        _signed(padded)[rows, places] = _signed(self.values)
        return padded.reshape(*self.shape, length, *trailing)

    @classmethod
    def from_nested(cls, nested: Any) -> "Ragged":
        """From a nested tensor whose axis 1 is the uneven one."""
        if not isinstance(nested, Tensor) or not nested.is_nested:
            raise TypeError("expected a nested tensor")
        jagged: Any = nested if nested.layout == torch.jagged else None
        if jagged is not None and jagged.lengths() is None and not isinstance(nested.shape[1], int):
            offsets = jagged.offsets()
            return cls(jagged.values()[int(offsets[0]) : int(offsets[-1])], offsets - offsets[0])
        rows = nested.unbind()
        if len({row.shape[1:] for row in rows}) != 1:
            raise ValueError("the nested tensor needs rows that differ along axis 1 only")
        return cls.stack(rows)

    def to_nested(self) -> Tensor:
        """A jagged nested tensor on the same values."""
        self._check_one_axis("a nested tensor")
        check_offsets("offsets", self.offsets, len(self.values))
        return torch.nested.nested_tensor_from_jagged(self.values, self.offsets)

    @classmethod
    def from_csr(cls, matrix: Tensor, *, columns: bool = False) -> "Ragged":
        """The stored values of a torch CSR tensor, batched or not; or their `columns`."""
        parts = split_torch(matrix)
        return _unchecked(parts.columns if columns else parts.values, parts.offsets, parts.shape)

    def to_csr(self, columns: Any = None, num_columns: int | None = None) -> Tensor:
        """A torch CSR tensor, whose backward pass stays sparse.

        `columns` is a tensor or Ragged with each entry's column, by default its place in its row.
        """
        parts = self._components(columns, num_columns)
        check_structure(parts)
        return join_torch(parts)

    @classmethod
    def from_scipy(cls, matrix: Any, *, columns: bool = False) -> "Ragged":
        """As `from_csr`, for a SciPy CSR matrix or array."""
        parts = split_scipy(matrix)
        return _unchecked(parts.columns if columns else parts.values, parts.offsets, parts.shape)

    def to_scipy(self, columns: Any = None, num_columns: int | None = None) -> Any:
        """As `to_csr`, giving a `scipy.sparse.csr_array`."""
        from scipy.sparse import csr_array

        self._check_one_axis("a SciPy matrix")
        check_tensor("values", self.values, axes=1)
        parts = self._components(columns, num_columns)
        check_offsets("offsets", self.offsets, len(self.values))
        arrays = tuple(x.numpy(force=True) for x in (parts.values, parts.columns, parts.offsets))
        return csr_array(arrays, shape=(len(self), parts.num_columns), copy=True)

    @classmethod
    def from_arrow(cls, array: Any) -> "Ragged":
        """From an Arrow array or column of lists. A null row is empty."""
        from manyhot.ragged.arrow import split_arrow

        return cls(*split_arrow(array))

    def to_arrow(self) -> Any:
        from manyhot.ragged.arrow import join_arrow

        check_offsets("offsets", self.offsets, len(self.values))
        return join_arrow(self.values, self.offsets, self.shape)

    def _components(self, columns: Any, num_columns: int | None) -> Components:
        if columns is None:
            starts = self.offsets[self.row_numbers()]
            columns = torch.arange(len(starts), dtype=starts.dtype, device=self.device) - starts
        elif isinstance(columns, Ragged):
            self.check_same_rows(columns)
            columns = columns.values
        check_tensor("columns", columns, INDEX_TYPES, 1)
        if len(columns) != len(self.values):
            raise ValueError(f"there are {len(columns)} columns for {len(self.values)} entries")
        needed = check_range("columns", columns, num_columns)
        size = needed if num_columns is None else num_columns
        return Components(self.values, columns, self.offsets, self.shape, size)

    def _check_one_axis(self, target: str) -> None:
        if len(self.shape) != 1:
            raise ValueError(f"{target} has one axis of rows, not {self.shape}; use reshape(-1)")


def _unchecked(values: Tensor, offsets: Tensor, shape: tuple[int, ...]) -> Ragged:
    ragged = Ragged.__new__(Ragged)
    ragged.values, ragged.offsets, ragged.shape = values, offsets, shape
    return ragged


class _Row(MarkedTensor):
    """A row of a Ragged, on its way through a DataLoader."""


def _without_batch(ragged: Ragged) -> list[int | None]:
    """The shape as an exported graph keeps it. Its first axis is free where offsets can tell it."""
    first, *rest = ragged.shape
    return [None if all(rest) else first, *rest]


def _rebuilt(parts: list[Any], shape: list[Any]) -> Ragged:
    values, offsets = parts
    first, *rest = shape
    # Torch also fills containers with what is no tensor, such as each tensor's dynamic axes.
    if first is None and isinstance(offsets, Tensor):
        first = (offsets.shape[0] - 1) // math.prod(rest)
    return _unchecked(values, offsets, (first, *rest))


register_container(Ragged, ("values", "offsets"), _without_batch, _rebuilt)
# An exported program keeps its example inputs, and reads them with `weights_only`.
torch.serialization.add_safe_globals([Ragged])
register_collation(Ragged, Ragged.stack)
register_collation(_Row, Ragged.stack)


def _size(size: Any) -> Any:
    """A size as an integer. A graph's stays a symbol, which `operator.index` would fix."""
    return size if isinstance(size, (int, torch.SymInt)) else operator.index(size)


def _offsets_from(lengths: Tensor) -> Tensor:
    return torch.cat([lengths.new_zeros(1), lengths]).cumsum(0)


def _signed(x: Tensor) -> Tensor:
    """The same bits as int64 if they are uint64, to which torch cannot assign by index."""
    return x.view(torch.int64) if x.dtype == torch.uint64 else x


def _depth(nested: Any) -> int:
    """How deep the lists go."""
    if not isinstance(nested, list | tuple):
        return 0
    if nested and not isinstance(nested[0], list | tuple):
        return 1
    return 1 + max(map(_depth, nested), default=0)
