"""Run a rule once on stand-ins, to learn what it writes."""

import inspect
from collections.abc import Callable, Collection
from dataclasses import dataclass

from manyhot.fusion.expression import Node, Traced


@dataclass(frozen=True)
class Program:
    """The final value of each argument that is written, in terms of the initial values."""

    arguments: tuple[str, ...]
    writes: dict[str, Node]


def trace(rule: Callable[..., object], *, absent: Collection[str] = ()) -> Program:
    """Arguments named in `absent` are passed as None, so that a rule can leave out their terms."""
    names = [name for name in inspect.signature(rule).parameters if name not in absent]
    initial = {name: Node("argument", value=name) for name in names}
    arguments = {name: Traced(node) for name, node in initial.items()}
    rule(**arguments, **dict.fromkeys(absent))
    writes = {name: x.node for name, x in arguments.items() if x.node is not initial[name]}
    return Program(tuple(names), writes)
