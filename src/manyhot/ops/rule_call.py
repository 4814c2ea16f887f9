"""Run a traced rule on real tensors: find what shares memory, plan the loop and launch it."""

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from manyhot.fusion.overlap import Region, coincide, extent, overlap, overlaps_itself
from manyhot.fusion.plan import Plan, View, plan_loop
from manyhot.fusion.trace import Program, trace
from manyhot.ops.arguments import check_no_tangent
from manyhot.ops.backend import launchers_for


class Rows(NamedTuple):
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
    arrays: Mapping[str, Rows],
    numbers: Mapping[str, float],
    absent: tuple[str, ...],
) -> None:
    """Indices must be contiguous int64 and in range, and distinct where their rows are written."""
    flags = tuple(name for name, x in arrays.items() if x.tensor.dtype == torch.bool)
    signature = rule, absent, tuple(numbers), flags
    program = traced(*signature, ())
    regions = {name: _region(x.tensor) for name, x in arrays.items()}
    if aliases := _find_aliases(program, arrays, regions):
        program = traced(*signature, aliases)
    distinct = {id(x.indices): x.indices for x in arrays.values() if x.indices is not None}
    views = []
    for name, (tensor, picked) in arrays.items():
        view = View(tuple(tensor.shape), tensor.stride())
        if picked is not None:
            view = view._replace(picks=len(picked), index_number=list(distinct).index(id(picked)))
        views.append((name, view))
    plan = _plan(program, tuple(views))
    names = [operand.name for operand in plan.loop.operands]
    memory = [arrays[name].tensor.as_strided((_extent(regions[name]),), (1,)) for name in names]
    indices = [list(distinct.values())[number] for number in plan.loop.index_numbers()]
    dtype = "float64" if any(x.dtype == torch.float64 for x in memory) else "float32"
    used_numbers = [numbers[name] for name in plan.loop.numbers]
    launchers_for(memory[0]).run_loop(plan, dtype, used_numbers, *memory, *indices)


@functools.lru_cache(maxsize=1024)
def _plan(program: Program, views: tuple[tuple[str, View], ...]) -> Plan:
    for name, view in views:
        if name in program.writes and overlaps_itself(Region(0, view.shape, view.strides, 1)):
            raise ValueError(f"{name} is written, but its elements share memory; clone it")
    return plan_loop(program, dict(views))


def _region(x: Tensor) -> Region:
    return Region(x.data_ptr(), tuple(x.shape), x.stride(), x.element_size())


def _extent(region: Region) -> int:
    return extent(region.shape, region.strides)


def _share_memory(first: Region, second: Region) -> bool:
    low, high = (first, second) if first.address <= second.address else (second, first)
    reaches = low.address + _extent(low) * low.itemsize > high.address
    return reaches and _extent(high) > 0 and overlap(first, second)


def _find_aliases(
    program: Program, arrays: Mapping[str, Rows], regions: Mapping[str, Region]
) -> tuple[tuple[str, str], ...]:
    """Pair arguments with a written one that is the very same array. Other overlaps raise."""
    aliases: dict[str, str] = {}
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
