"""The Parameter that stands for a table among a model's parameters."""

import copy
import math
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias

import torch
from torch import Tensor, nn

from manyhot.nn.supervision import note_unheld, supervise_steps
from manyhot.nn.table import NUMPY_TYPES, EmbeddingTable
from manyhot.table.cpu.gradient import RowGradient, add_up
from manyhot.table.cpu.table import Table
from manyhot.torch_internals import (
    as_plain_tensors,
    graph_break_error,
    make_leaf,
    outside_graphs,
    replace_data,
    times_written,
)

if TYPE_CHECKING:
    from manyhot.table.gpu.gradient import DeviceGradient

Gradient: TypeAlias = "RowGradient | DeviceGradient"

_VALUE_PROPERTIES = frozenset({"T", "mT", "H", "mH", "real", "imag"})
_HARMLESS_METHODS = frozenset(
    {"__hash__", "__len__", "__dir__", "requires_grad_", "size", "dim", "ndimension", "stride"}
    | {"numel", "nelement", "element_size", "is_floating_point", "is_complex", "is_contiguous"}
    | {"get_device", "is_inference", "is_shared", "is_pinned", "data_ptr", "untyped_storage"}
    | {"backward", "new_empty", "new_full", "new_ones", "new_tensor", "new_zeros"}
)


class TableParameter(nn.Parameter):
    """Carries a table's gradient to clipping, scaling and the optimizer, and has no values.

    `grad` has one row for each ID touched since it was last cleared.
    """

    table: EmbeddingTable
    optimizers: "weakref.WeakSet[torch.optim.Optimizer]"
    # All of the one kind that the table's device has.
    _parts: list[Any]
    _shown: Tensor | None

    def __new__(cls, table: EmbeddingTable, requires_grad: bool = True) -> "TableParameter":
        self = make_leaf(cls, _stand_in(table), requires_grad)
        self.table, self.optimizers = table, weakref.WeakSet()
        self._parts, self._shown = [], None
        return self

    def __init__(self, table: EmbeddingTable, requires_grad: bool = True) -> None:
        supervise_steps(TableParameter)

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = func.__name__
        if name in ("__get__", "__set__"):
            name = func.__self__.__name__  # type: ignore[attr-defined]
            allowed = name not in _VALUE_PROPERTIES
        else:
            only_a_model = name in ("to", "type_as") and not isinstance(args[0], cls)
            allowed = name in _HARMLESS_METHODS or only_a_model
        if not allowed:
            _refuse(name)
        with as_plain_tensors():
            return func(*args, **(kwargs or {}))

    @property
    def data(self) -> Tensor:
        return self

    @data.setter
    def data(self, _: Tensor) -> None:
        _refuse("assignment to data")

    @property
    @outside_graphs
    def grad(self) -> Tensor | None:
        with self.table.lock:
            if self._shown is None and self._parts:
                # Made in inference mode, it could not be clipped or scaled outside it.
                with torch.inference_mode(False):
                    values = torch.as_tensor(self._merged().values, device=self.table.device)
                    self._shown = self.table.placement.show(values)
            return self._shown

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        if value is None:
            self._parts, self._shown = [], None
        elif value is not (present := self.grad):
            if present is None or present.shape != value.shape:
                raise ValueError("a table's grad can be set to None, or to a tensor of its shape")
            present.copy_(value.detach())

    def pending(self) -> Any:
        """The gradient to apply, in the table's present row numbers, or None."""
        self._drop_if_zeroed()
        return self._merged() if self._parts else None

    def accumulate(self, gradient: Gradient) -> None:
        self._drop_if_zeroed()
        self._parts.append(gradient)
        self._shown = None
        # Merging whenever the parts have doubled bounds both the time and the memory.
        if sum(len(part.ids) for part in self._parts) > 2 * len(self._parts[0].ids) + 4096:
            self._merged()
        if not self.optimizers:
            note_unheld(self)

    def convert(self, dtype: torch.dtype, device: torch.device) -> None:
        """Change the type and the device of the table's rows, state and gradient."""
        with self.table.lock:
            pending = self.pending()
            if device != self.table.device:
                self.table.move(device)
            if dtype != self.table.dtype:
                self.table.core.change_columns(self.table.core.widths, {}, NUMPY_TYPES[dtype])
                self.table.core.removals += 1
            self._parts, self._shown = [self._moved(pending)] if pending else [], None
            replace_data(self, _stand_in(self.table))

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"TableParameter({self.table!r}, requires_grad={self.requires_grad})"

    def __format__(self, spec: str) -> str:
        return format(repr(self), spec)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return TableParameter, (self.table, self.requires_grad)

    def __deepcopy__(self, memo: dict[int, Any]) -> "TableParameter":
        return TableParameter(copy.deepcopy(self.table, memo), self.requires_grad)

    def _moved(self, gradient: Gradient) -> Gradient:
        """On the table's device. Its stale `removals` has its rows looked up anew."""
        arrays = gradient.fields, gradient.ids, gradient.rows, gradient.values
        tensors: list[Any] = [torch.as_tensor(x, device=self.table.device) for x in arrays]
        if isinstance(self.table.core, Table):
            fields, ids, rows, values = (x.numpy() for x in tensors)
            return RowGradient(fields, ids, rows, values, gradient.removals)
        from manyhot.table.gpu.gradient import DeviceGradient

        fields, ids, rows, values = tensors
        return DeviceGradient(fields, ids, rows, values, gradient.removals)

    def _merged(self) -> Gradient:
        core = self.table.core
        merged: Gradient
        if isinstance(core, Table):
            merged = add_up(self._parts, core, torch.get_num_threads())
        else:
            from manyhot.table.gpu import gradient

            merged = gradient.add_up(self._parts, core, self.table.fields or 1)
        if merged is not self._parts[0]:
            self._parts, self._shown = [merged], None
        return merged

    def _drop_if_zeroed(self) -> None:
        """`zero_grad(set_to_none=False)` does no more than zero the tensor that `grad` showed."""
        if self._shown is not None and times_written(self._shown):
            values = self._parts[0].values
            if not values[:16].any() and not values.any():
                self.grad = None


def split_parameters(model: nn.Module) -> tuple[list[nn.Parameter], list[nn.Parameter]]:
    """A model's tables, for an optimizer of `mh.optim`, and its other parameters, for any.

    >>> model = torch.nn.Sequential(mh.nn.DynamicEmbedding(8), torch.nn.Linear(8, 1))
    >>> tables, dense = mh.split_parameters(model)
    >>> optimizers = mh.optim.Adagrad(tables, lr=0.1), torch.optim.AdamW(dense)
    """
    tables: list[nn.Parameter] = [p for p in model.parameters() if type(p) is TableParameter]
    return tables, [p for p in model.parameters() if type(p) is not TableParameter]


def named_tables(model: nn.Module) -> dict[str, EmbeddingTable]:
    """Each table once, under a name such as `users.table`."""
    return {
        name.removesuffix("weight") + "table": parameter.table
        for name, parameter in model.named_parameters()
        if isinstance(parameter, TableParameter)
    }


def _stand_in(table: EmbeddingTable) -> Tensor:
    # Not empty, because some of `nn.init` would silently pass over that.
    with torch.inference_mode(False):
        return torch.full((), math.nan, dtype=table.dtype, device=table.device).expand(1, table.dim)


def _refuse(operation: str) -> NoReturn:
    # The compiler probes whatever code names, as in `layer.table`. On this error it breaks the
    # graph and runs that code as it stands.
    error = graph_break_error if torch.compiler.is_compiling() else RuntimeError
    raise error(
        f"{operation} cannot be used on a growing table's parameter, which holds no values. "
        "To initialise rows, pass init_std or call layer.table.set. To train or decay them, use an "
        "optimizer of mh.optim. To average weights or add a penalty, take only the dense "
        "parameters from mh.split_parameters(model), and read rows with layer.table.get. "
        "In place of DistributedDataParallel, call mh.distributed.shard(model)."
    )
