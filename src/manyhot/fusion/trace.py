"""Run a rule once on stand-ins, to learn what it writes."""

import inspect
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

from manyhot.fusion.expression import REDUCTIONS, Node, Traced


@dataclass(frozen=True, eq=False)
class Program:
    """The final value of each argument that is written, in terms of the initial values."""

    arguments: tuple[str, ...]
    writes: dict[str, Node]

    def reduces(self) -> bool:
        return any(node.operation in REDUCTIONS for node in in_order(self.writes.values()))


def trace(
    rule: Callable[..., object],
    *,
    absent: Collection[str] = (),
    numbers: Collection[str] = (),
    flags: Collection[str] = (),
    aliases: Iterable[tuple[str, str]] = (),
    mark_assignments: bool = False,
) -> Program:
    """What the rule writes.

    Arguments named in `absent` are passed as None, so that a rule can leave out their terms.
    `numbers` are plain numbers, which `+=` does not change in place, and `flags` boolean arrays.
    In each pair of `aliases` the first is the very same array as the second, and drops out.
    `mark_assignments` adds the `assign` nodes that broadcasting between any shapes needs.
    """
    parameters, same = inspect.signature(rule).parameters, dict(aliases)
    names = [name for name in parameters if name not in absent and name not in same]
    initial = {name: Node("argument", value=name) for name in names}
    arguments = {
        name: Traced(
            node,
            is_number=name in numbers,
            is_flag=name in flags,
            name=name if mark_assignments else None,
        )
        for name, node in initial.items()
    }
    given = {name: arguments.get(same.get(name, name)) for name in parameters}
    positional = [given.pop(name) for name, x in parameters.items() if x.kind == x.POSITIONAL_ONLY]
    result = rule(*positional, **given)
    if isinstance(result, Traced | tuple):
        raise TypeError("a fused rule returns nothing; assign to an argument, as in out[:] = ...")
    writes = {name: x.node for name, x in arguments.items() if x.node is not initial[name]}
    return Program(tuple(names), writes)


def in_order(results: Iterable[Node], *, known: Collection[Node] = ()) -> list[Node]:
    """The nodes that `results` need, apart from those `known`, each after its operands."""
    ordered: dict[Node, None] = {}
    pending = [(node, False) for node in results][::-1]
    while pending:
        node, is_ready = pending.pop()
        if is_ready:
            ordered[node] = None
        elif node not in ordered and node not in known:
            pending += [(node, True), *((operand, False) for operand in node.operands[::-1])]
    return list(ordered)
