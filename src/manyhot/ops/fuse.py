"""Turn a function that assigns to arrays into one kernel."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from manyhot.ops.arguments import as_int64, check_one_device, is_number, pack_numbers
from manyhot.ops.backend import launchers_for
from manyhot.ops.registry import needs_dispatcher, operator
from manyhot.ops.rule_call import IndexedTensor, call_rule, check_no_gradient, traced
from manyhot.ragged.checks import FLOAT_TYPES, INDEX_TYPES, check_range, check_tensor
from manyhot.torch_internals import base_of

_TYPES = (*FLOAT_TYPES, torch.bool)
# An operator takes no function, so it finds its rule and the rule's argument names here.
_RULES: dict[str, tuple[Callable[..., object], tuple[str, ...]]] = {}
# One letter per argument tells the operator where to find it. Capitals come with indices.
_ABSENT, _NUMBER, _READ, _WRITTEN = "-", "n", "r", "w"


def rows(tensor: Tensor, indices: Tensor) -> IndexedTensor:
    """Stands for `tensor[indices]` in a call of a fused function, which reads or writes in place.

    Rows that are written must be distinct.
    """
    check_tensor("tensor", tensor)
    check_tensor("indices", indices, INDEX_TYPES, 1)
    if tensor.dim() == 0:
        raise ValueError("a tensor without axes has no rows")
    return IndexedTensor(tensor, indices)


def fuse(rule: Callable[..., object]) -> Callable[..., None]:
    """Run `rule`, which assigns elementwise expressions to its arguments, as one kernel.

    Arguments are float or boolean tensors of any strides, `rows` of them, numbers or None.
    The rule is traced once, so whatever else it reads is fixed from then on.

    >>> @fuse
    ... def blend(out, a, b, t):
    ...     out[:] = a * t + b * (1 - t)
    >>> out = torch.zeros(3)
    >>> blend(rows(out, torch.tensor([2, 0])), torch.tensor([4.0, 8.0]), 0, 0.25)
    >>> out
    tensor([2., 0., 1.])
    """
    parameters = inspect.signature(rule).parameters
    if any(x.kind in (x.VAR_POSITIONAL, x.VAR_KEYWORD) for x in parameters.values()):
        raise TypeError("a fused rule names each of its arguments, without * or **")
    names = tuple(parameters)
    defaults = {name: x.default for name, x in parameters.items() if x.default is not x.empty}
    key = f"{getattr(rule, '__qualname__', 'rule')}#{len(_RULES)}"
    _RULES[key] = rule, names

    @functools.wraps(rule)
    def fused(*positional: Any, **named: Any) -> None:
        given = dict(zip(names, positional))  # noqa: B905
        if named or len(positional) != len(names):
            twice = any(name in given for name in named)
            given = {**defaults, **given, **named}
            if len(positional) > len(names) or twice or set(given) != set(names):
                raise TypeError(f"the fused rule takes the arguments {', '.join(names)}, once each")
            given = {name: given[name] for name in names}
        _call(key, given)

    return fused


def _call(key: str, arguments: dict[str, Any]) -> None:
    absent: tuple[str, ...] = ()
    numbers = {}
    arrays = {}
    tensors = []
    for name, x in arguments.items():
        if x is None:
            absent += (name,)
        elif not isinstance(x, Tensor) and is_number(x):
            numbers[name] = x
        else:
            tensor, picked = arrays[name] = x if isinstance(x, IndexedTensor) else IndexedTensor(x)
            check_tensor(name, tensor, _TYPES)
            check_no_gradient(name, tensor)
            tensors += [tensor] if picked is None else [tensor, picked]
    check_one_device(*tensors)
    # Packing the arguments for the operator takes longer than a small call does.
    run = _run_as_operator if needs_dispatcher(tensors) else _run
    run(key, arrays, numbers, absent)


def _run(
    key: str, arrays: dict[str, IndexedTensor], numbers: dict[str, Any], absent: tuple[str, ...]
) -> None:
    """Check the indices' values, and launch."""
    long_indices: dict[int, Tensor] = {}
    checked = dict(arrays)
    for name, (tensor, picked) in arrays.items():
        if picked is None:
            continue
        # Arguments that share their indices go on sharing them, which the kernel gains from.
        picked = long_indices.setdefault(id(picked), as_int64(picked))
        checked[name] = IndexedTensor(tensor, picked)
        check_range(f"the index of {name}", picked, len(tensor))
        is_written = name in _written_names(key, absent, tuple(numbers))
        if is_written and launchers_for(picked).has_repeats(picked, len(tensor)):
            raise ValueError(f"rows of {name} are written, so their indices must be distinct")
    call_rule(_RULES[key][0], checked, numbers, absent)


def _run_as_operator(
    key: str, arrays: dict[str, IndexedTensor], numbers: dict[str, Any], absent: tuple[str, ...]
) -> None:
    written = _written_names(key, absent, tuple(numbers))
    if torch.compiler.is_compiling():
        # A graph keeps two views of one tensor together only if it takes both for written.
        bases = [base_of(arrays[name].tensor) for name in written]
        written = tuple(n for n, x in arrays.items() if any(base_of(x.tensor) is b for b in bases))
    kinds = ""
    for name in _RULES[key][1]:
        kind = _ABSENT if name in absent else _NUMBER if name in numbers else _READ
        kind = _WRITTEN if name in written else kind
        kinds += kind.upper() if name in arrays and arrays[name].indices is not None else kind
    _fused.registered(
        key,
        kinds,
        [x.tensor for name, x in arrays.items() if name in written],
        [x.tensor for name, x in arrays.items() if name not in written],
        [x.indices for x in arrays.values() if x.indices is not None],
        pack_numbers(list(numbers.values())),
    )


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _written_names(key: str, absent: tuple[str, ...], numbers: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(traced(_RULES[key][0], absent, numbers, (), ()).writes)


@operator("fused", mutates=("written",))
def _fused(
    key: str,
    kinds: str,
    written: list[Tensor],
    read: list[Tensor],
    indices: list[Tensor],
    numbers: Tensor,
) -> None:
    _, names = _RULES[key]
    pairs = list(zip(names, kinds, strict=True))
    absent = tuple(name for name, kind in pairs if kind == _ABSENT)
    number_names = tuple(name for name, kind in pairs if kind == _NUMBER)
    tensors, picks = {_WRITTEN: iter(written), _READ: iter(read)}, iter(indices)
    arrays = {
        name: IndexedTensor(next(tensors[kind.lower()]), next(picks) if kind.isupper() else None)
        for name, kind in pairs
        if kind.lower() in tensors
    }
    _run(key, arrays, dict(zip(number_names, numbers.tolist(), strict=True)), absent)
