"""The Parameter that stands for a table among a model's parameters."""

import copy
import math
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from manyhot.kernels.devices import is_capturing
from manyhot.nn.steps import GroupRule
from manyhot.nn.supervision import note_training, note_unheld, supervise_steps
from manyhot.nn.table import EmbeddingTable
from manyhot.table.backend import RowGradient
from manyhot.torch_internals import (
    as_plain_tensors,
    graph_break_error,
    make_leaf,
    outside_graphs,
    replace_data,
    requires_grad,
    times_written,
)

# Fewer rows of gradients than this are not worth merging before they are needed.
_MIN_ROWS_MERGED = 4096
# A gradient that is not all zeros nearly always shows it in its first rows.
_ROWS_GLANCED_AT = 16
_VALUE_PROPERTIES = frozenset({"T", "mT", "H", "mH", "real", "imag"})
_HARMLESS_METHODS = frozenset(
    {"__hash__", "__len__", "__dir__", "requires_grad_", "size", "dim", "ndimension", "stride"}
    | {"numel", "nelement", "element_size", "is_floating_point", "is_complex", "is_contiguous"}
    | {"get_device", "is_inference", "is_shared", "is_pinned", "data_ptr", "untyped_storage"}
    | {"backward", "new_empty", "new_full", "new_ones", "new_tensor", "new_zeros"}
)


class TableParameter(nn.Parameter):
    """A Parameter without values, which carries a table's gradient to clipping and optimizers.

    `grad` has one row for each ID touched since it was last cleared.
    """

    table: EmbeddingTable
    optimizers: "weakref.WeakSet[torch.optim.Optimizer]"
    # The gradients of the lookups so far. While `grad` shows their sum, it is the only one.
    _parts: list[RowGradient]
    # The earliest step at which a lookup behind `_parts` marked its IDs as seen.
    _seen_at: int
    _lacks_rows: bool
    _shown: Tensor | None
    _writes_when_shown: int
    # How often the tensor that the first part has borrowed had been written by then.
    _writes_when_borrowed: int
    # Whether the parts were made in a CUDA graph, and whether a step has used them.
    _is_captured: bool
    _is_used: bool

    def __new__(cls, table: EmbeddingTable, requires_grad: bool = True) -> "TableParameter":
        self = make_leaf(cls, _stand_in(table), requires_grad)
        self.table = table
        table.parameter = weakref.ref(self)
        self.optimizers = weakref.WeakSet()
        self._clear()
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
        with self.table.store.lock:
            self._check_capture()
            if self._shown is None and self._parts:
                gradient = self._merged()
                with torch.inference_mode(False):
                    # Made in inference mode, it could not be clipped or scaled outside it.
                    if gradient.values.is_inference():
                        gradient.values = gradient.values.clone()
                    self._shown = self.table.store.shown(gradient.values)
                self._writes_when_shown = times_written(self._shown)
            return self._shown

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        if value is None:
            self._clear()
        elif value is not (present := self.grad):
            if present is None or present.shape != value.shape:
                raise ValueError("a table's grad can be set to None, or to a tensor of its shape")
            present.copy_(value.detach())

    def accumulate(self, gradient: RowGradient, seen_at: int, lacks_rows: bool) -> None:
        """Add the gradient of one lookup, which marked its IDs as seen at the step `seen_at`.

        `lacks_rows` says that the lookup could admit nothing, and met IDs without a row.
        """
        self._drop_if_zeroed()
        self._check_borrowed()
        self._is_captured = is_capturing(self.table.device)
        self._is_used = False
        self._seen_at = min(self._seen_at, seen_at) if self._parts else seen_at
        self._lacks_rows |= lacks_rows
        self._hold([*self._parts, gradient])
        if len(self._parts) > 1:
            # Merging whenever the parts have doubled bounds both the time and the memory.
            rows = sum(part.ids.numel() for part in self._parts)
            if rows > 2 * self._parts[0].ids.numel() + _MIN_ROWS_MERGED:
                self._merged()
        if not self.optimizers:
            note_unheld(self)

    def check_gradient(self) -> None:
        """Raise if a step would pass over IDs that are meant to be trained."""
        if self._lacks_rows:
            self._drop_if_zeroed()
        if self._lacks_rows:
            raise RuntimeError(
                f"the gradient of {self.table!r} comes from a lookup in eval() of IDs that have no "
                "row, and only a lookup in training mode makes rows. Call train() on the table's "
                "layer, or freeze it with requires_grad_(False)"
            )

    def take_step(self, optimizer: torch.optim.Optimizer, rule: GroupRule) -> None:
        """Apply an optimizer's rule to the rows that have a gradient, and let all IDs age."""
        store = self.table.store
        with store.lock:
            self._drop_if_zeroed()
            gradient = self._merged() if self._parts else None
            store.update(optimizer, gradient, self._seen_at, rule, self.table.lr_scales)
            self._is_used = True
            if requires_grad(self):
                store.end_step(optimizer)
                note_training(store)

    def convert(self, dtype: torch.dtype, device: torch.device) -> None:
        """Change the type and the device of the table's rows, state and gradient."""
        store = self.table.store
        with store.lock:
            self._drop_if_zeroed()
            if device != self.table.device:
                store.move(device)
            if dtype != self.table.dtype:
                store.change_type(dtype)
            if self._parts:
                self._merged()
            replace_data(self, _stand_in(self.table))

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"TableParameter({self.table!r}, requires_grad={self.requires_grad})"

    def __format__(self, spec: str) -> str:
        return format(repr(self), spec)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return TableParameter, (self.table, self.requires_grad)

    def __deepcopy__(self, memo: dict[int, Any]) -> "TableParameter":
        return TableParameter(copy.deepcopy(self.table, memo), self.requires_grad)

    def _clear(self) -> None:
        self._hold([])
        self._seen_at = 0
        self._lacks_rows = False

    def _hold(self, parts: list[RowGradient]) -> None:
        self._parts = parts
        self._shown = None
        if parts and (borrowed := parts[0].borrowed) is not None:
            self._writes_when_borrowed = _writes_to(borrowed)

    def _check_capture(self) -> None:
        """Keep a gradient from entering or leaving a CUDA graph: its rows differ at each step."""
        if not self._parts or self._is_captured == is_capturing(self.table.device):
            return
        if not self._is_captured:
            raise RuntimeError("call zero_grad(set_to_none=True) before capturing a table's step")
        if not self._is_used:
            raise RuntimeError("a table's backward was captured in a graph; capture its step too")
        self._clear()

    def _check_borrowed(self) -> None:
        borrowed = self._parts[0].borrowed if self._parts else None
        if borrowed is not None and _writes_to(borrowed) != self._writes_when_borrowed:
            raise RuntimeError(
                "the gradient of a lookup's result was changed in place after backward, but a "
                "table on a GPU reads it only at the step; give backward a copy of that tensor"
            )

    def _merged(self) -> RowGradient:
        self._check_borrowed()
        merged = self.table.store.add_up(self._parts)
        if merged is not self._parts[0]:
            self._hold([merged])
        return merged

    def _drop_if_zeroed(self) -> None:
        """Follow `zero_grad(set_to_none=False)`, which only zeroes what `grad` showed."""
        self._check_capture()
        if self._shown is None or self._is_captured:
            return
        if times_written(self._shown) != self._writes_when_shown:
            values = self._parts[0].values
            if not values[:_ROWS_GLANCED_AT].any() and not values.any():
                self._clear()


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


def _writes_to(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else times_written(tensor)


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
        "In place of DistributedDataParallel, call mh.distributed.shard(model); beside FSDP2, "
        "give it the tables as ignored_params. To trace or export a model, take mh.freeze(model)."
    )
