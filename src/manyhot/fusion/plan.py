"""Arrange the arguments of a rule into one loop, for any device."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from manyhot.fusion.expression import REDUCTIONS, Node
from manyhot.fusion.trace import Program, in_order

Layout = Literal["single", "dense", "strided", "indexed"]


class View(NamedTuple):
    """An array argument, with strides in elements.

    With `picks`, indices choose that many rows. Views with one `index_number` share their indices.
    """

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    picks: int | None = None
    index_number: int = 0


class Operand(NamedTuple):
    """How an array lies along the loop's last axis. A `single` one has one number per row.

    `index_axis` is the loop's axis that runs along its indices: -1 where the one index is
    broadcast, and None without indices.
    """

    name: str
    layout: Layout
    index_axis: int | None
    index_number: int


class Loop(NamedTuple):
    """What a kernel is specialised on. With `by_row`, the last axis is the caller's own."""

    operands: tuple[Operand, ...]
    numbers: tuple[str, ...]
    axes: int
    by_row: bool

    def index_numbers(self) -> list[int]:
        """The arrays of indices that the kernel takes, in order."""
        return sorted({x.index_number for x in self.operands if x.index_axis is not None})


@dataclass(frozen=True, eq=False)
class LoopPlan:
    """A loop with the `sizes` of its axes and its operands' `strides`.

    An operand has one stride for each axis, and then that of the rows which its indices pick.
    """

    program: Program
    loop: Loop
    sizes: tuple[int, ...]
    strides: tuple[tuple[int, ...], ...]

    def geometry(self) -> list[int]:
        """What a kernel needs besides its rows and width. The first axis's length is not in it."""
        return [*self.sizes[1:-1], *(step for steps in self.strides for step in steps)]

    def rows_and_width(self, length: int | None = None) -> tuple[int, int]:
        """The last axis is the width. With `length`, the first axis is that long instead."""
        sizes = self.sizes if length is None else (length, *self.sizes[1:])
        return math.prod(sizes[:-1]), sizes[-1]


class _Axis(NamedTuple):
    """An axis of a loop. `steps` has each array's stride, then for each whether indices run."""

    size: int
    steps: tuple[int, ...]


def plan_loop(program: Program, arrays: Mapping[str, View]) -> LoopPlan:
    """Plan the loop over `arrays`. Other arguments are numbers, and unused ones drop out."""
    nodes = in_order(program.writes.values())
    used = {node.value for node in nodes if node.operation in ("argument", "assign")}
    numbers = tuple(name for name in program.arguments if name in used and name not in arrays)
    views = {name: arrays[name] for name in program.arguments if name in used and name in arrays}
    shapes = {
        name: view.shape if view.picks is None else (view.picks, *view.shape[1:])
        for name, view in views.items()
    }
    full = _common_shape(program, shapes)
    singles = {name for name, shape in shapes.items() if (1, *shape)[-1] != full[-1]}
    _check_assignments(nodes, singles | set(numbers), full)
    writes_single = not singles.isdisjoint(program.writes)
    by_row = full[-1] != 1 and (program.reduces() or writes_single)

    axes = [_axis(views, shapes, full[back], back) for back in range(-len(full), 0)]
    leader = list(views).index(next(iter(program.writes)))
    axes = [*_simplify(axes[:-1], leader), axes[-1]] if by_row else _simplify(axes, leader)
    axes = axes or [_Axis(1, (0,) * 2 * len(views))]

    operands, strides = [], []
    for i, (name, view) in enumerate(views.items()):
        index_axis = None
        if view.picks is not None:
            along = (at for at, axis in enumerate(axes) if axis.steps[len(views) + i])
            index_axis = next(along, -1)
        step = axes[-1].steps[i]
        is_single = name in singles if by_row else step == 0
        layout: Layout = "dense" if step == 1 else "strided"
        if index_axis == len(axes) - 1:
            layout = "indexed"
        elif is_single:
            layout = "single"
        operands.append(Operand(name, layout, index_axis, view.index_number))
        row_stride = 0 if view.picks is None else view.strides[0]
        strides.append((*(axis.steps[i] for axis in axes), row_stride))
    loop = Loop(tuple(operands), numbers, len(axes), by_row)
    return LoopPlan(program, loop, tuple(axis.size for axis in axes), tuple(strides))


def varying_nodes(nodes: list[Node], constant: set[str], by_row: bool) -> set[Node]:
    """Those of `nodes` that vary along the last axis, given the arguments that do not."""
    varying: set[Node] = set()
    for node in nodes:
        if node.operation in ("argument", "assign"):
            if node.value not in constant:
                varying.add(node)
        elif by_row and node.operation in REDUCTIONS:
            continue
        elif not varying.isdisjoint(node.operands):
            varying.add(node)
    return varying


def _common_shape(program: Program, shapes: Mapping[str, tuple[int, ...]]) -> tuple[int, ...]:
    try:
        full = np.broadcast_shapes((1,), *shapes.values())
    except ValueError:
        listed = ", ".join(f"{name} {shape}" for name, shape in shapes.items())
        raise ValueError(f"these shapes do not broadcast together: {listed}") from None
    for name in program.writes:
        if math.prod(shapes[name][:-1]) != math.prod(full[:-1]):
            raise ValueError(
                f"{name} is written, so its shape {shapes[name]} cannot be broadcast to {full}"
            )
    return full


def _check_assignments(nodes: list[Node], singles: set[str], full: tuple[int, ...]) -> None:
    varying = varying_nodes(nodes, singles, by_row=True)
    for node in nodes:
        if node.operation == "assign" and node not in varying and node.operands[0] in varying:
            raise ValueError(f"{node.value} has one number per row, but is assigned {full[-1]}")


def _axis(
    views: Mapping[str, View], shapes: Mapping[str, tuple[int, ...]], size: int, back: int
) -> _Axis:
    """The axis `back`, counted from the end as broadcasting does."""
    strides, indexed = [], []
    for name, view in views.items():
        moves = len(view.shape) >= -back and shapes[name][back] != 1
        indexed.append(int(moves and view.picks is not None and len(view.shape) == -back))
        strides.append(view.strides[back] if moves and not indexed[-1] else 0)
    return _Axis(size, (*strides, *indexed))


def _simplify(axes: list[_Axis], leader: int) -> list[_Axis]:
    """Follow the leading array through memory, and join axes that every array runs through."""
    joined: list[_Axis] = []
    for axis in sorted(axes, key=lambda axis: -(axis.steps[leader] or math.inf)):
        if axis.size == 1:
            continue
        if joined and joined[-1].steps == tuple(step * axis.size for step in axis.steps):
            axis = _Axis(joined.pop().size * axis.size, axis.steps)
        joined.append(axis)
    return joined
