"""Run a traced rule on real tensors: find what shares memory, plan the loop and launch it."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from manyhot.fusion.overlap import Region, coincide, overlap, overlaps_itself
from manyhot.fusion.plan import LoopPlan, View, plan_loop
from manyhot.fusion.trace import Program, trace
from manyhot.kernels.tensors import extent
from manyhot.ops.arguments import check_no_tangent
from manyhot.ops.backend import launchers_for


class IndexedTensor(NamedTuple):
    """`tensor[indices]`, to be read or written in place; or all of `tensor`, without indices."""

    tensor: Tensor
    indices: Tensor | None = None


def check_no_gradient(name: str, x: Tensor) -> None:
    check_no_tangent(name, x)
    if x.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            f"{name} requires a gradient, which an update in place would lose; "
            "call under torch.no_grad(), or detach it"
        )


@functools.lru_cache(maxsize=1024)
def traced(
    rule: Callable[..., object],
    absent: tuple[str, ...],
    numbers: tuple[str, ...],
    flags: tuple[str, ...] = (),
    aliases: tuple[tuple[str, str], ...] = (),
) -> Program:
    program = trace(
        rule, absent=absent, numbers=numbers, flags=flags, aliases=aliases, mark_assignments=True
    )
    if not program.writes:
        raise TypeError("the fused rule writes nothing; assign to an argument: out[:] = ...")
    return program


def call_rule(
    rule: Callable[..., object],
    arrays: Mapping[str, IndexedTensor],
    numbers: Mapping[str, float],
    absent: tuple[str, ...],
) -> None:
    """Run the rule on these arguments, as one kernel.

    Indices must be contiguous int64 and in range, and distinct where their rows are written.
    """
    indices: list[Tensor] = []
    forms = tuple([_form_of(name, x, indices) for name, x in arrays.items()])
    signature = rule, absent, tuple(numbers), forms
    call = _prepare(*signature, ())
    if _spans_meet(call, arrays, indices):
        call = _prepare(*signature, _find_aliases(call.plan.program, arrays))

    loop = call.plan.loop
    memory = [arrays[operand.name].tensor for operand in loop.operands]
    if indices:
        memory += [indices[number] for number in loop.index_numbers()]
    used_numbers = [numbers[name] for name in loop.numbers]
    launchers_for(memory[0]).run_loop(call.plan, call.dtype, used_numbers, *memory)
    increment_version([arrays[name].tensor for name in call.plan.program.writes])


# An argument's name, its type, and the fields of its `View`. A plain tuple is the quickest to make.
_Form = tuple[Any, ...]


class _Call(NamedTuple):
    """All that follows from the arguments' forms, whatever their addresses and values."""

    plan: LoopPlan
    dtype: str
    spanned_bytes: dict[str, int]


def _form_of(name: str, rows: IndexedTensor, indices: list[Tensor]) -> _Form:
    """An argument's form. Its indices are added to `indices`, unless they are there."""
    tensor, picked = rows
    form = name, tensor.dtype, tensor.shape, tensor.stride()
    if picked is None:
        return form
    for number, known in enumerate(indices):
        if known is picked:
            return *form, picked.shape[0], number
    indices.append(picked)
    return *form, picked.shape[0], len(indices) - 1


@functools.lru_cache(maxsize=1024)
def _prepare(
    rule: Callable[..., object],
    absent: tuple[str, ...],
    numbers: tuple[str, ...],
    forms: tuple[_Form, ...],
    aliases: tuple[tuple[str, str], ...],
) -> _Call:
    dtypes = {name: dtype for name, dtype, *_ in forms}
    views = {name: View(tuple(shape), *rest) for name, _, shape, *rest in forms}
    flags = tuple(name for name, dtype in dtypes.items() if dtype == torch.bool)
    program = traced(rule, absent, numbers, flags, aliases)
    for name in program.writes:
        if overlaps_itself(Region(0, views[name].shape, views[name].strides, 1)):
            raise ValueError(f"{name} is written, but its elements share memory; clone it")
    plan = plan_loop(program, views)
    is_double = any(dtypes[operand.name] == torch.float64 for operand in plan.loop.operands)
    spans = {name: extent(x.shape, x.strides) * dtypes[name].itemsize for name, x in views.items()}
    return _Call(plan, "float64" if is_double else "float32", spans)


def _spans_meet(call: _Call, arrays: Mapping[str, IndexedTensor], indices: list[Tensor]) -> bool:
    """A quick test: whether any argument reaches in between the ends of a written one."""
    for written in call.plan.program.writes:
        start = arrays[written].tensor.data_ptr()
        end = start + call.spanned_bytes[written]
        for name, size in call.spanned_bytes.items():
            if name != written and start - size < arrays[name].tensor.data_ptr() < end:
                return True
        for picked in indices:
            if start - picked.nbytes < picked.data_ptr() < end:
                return True
    return False


def _region(x: Tensor) -> Region:
    return Region(x.data_ptr(), tuple(x.shape), x.stride(), x.element_size())


def _extent(region: Region) -> int:
    return extent(region.shape, region.strides)


def _share_memory(first: Region, second: Region) -> bool:
    low, high = (first, second) if first.address <= second.address else (second, first)
    reaches = low.address + _extent(low) * low.itemsize > high.address
    return reaches and _extent(high) > 0 and overlap(first, second)


def _find_aliases(
    program: Program, arrays: Mapping[str, IndexedTensor]
) -> tuple[tuple[str, str], ...]:
    """Pair arguments with a written one that is the very same array. Other overlaps raise."""
    aliases: dict[str, str] = {}
    regions = {name: _region(x.tensor) for name, x in arrays.items()}
    indices = {_region(x.indices) for x in arrays.values() if x.indices is not None}
    for written in program.writes:
        if written in aliases:
            continue
        region, (target, target_rows) = regions[written], arrays[written]
        if any(_share_memory(region, other) for other in indices):
            raise ValueError(f"{written} is written, and shares memory with indices")
        for name, (tensor, rows) in arrays.items():
            if name == written or not _share_memory(region, regions[name]):
                continue
            if coincide(region, regions[name]) and tensor.dtype == target.dtype:
                both_pick = rows is not None and target_rows is not None
                if rows is target_rows or (both_pick and torch.equal(rows, target_rows)):  # type: ignore[arg-type]
                    aliases[name] = written
                    continue
                if both_pick and not torch.isin(rows, target_rows).any():  # type: ignore[arg-type]
                    continue
            raise ValueError(f"{written} is written and partly overlaps {name}; clone one of them")
    return tuple(aliases.items())
