"""Print a traced rule as a *finish* of `kernels/gpu/sums.py`, which updates a table's rows."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from manyhot.fusion.expression import Node
from manyhot.fusion.plan import Loop, Operand
from manyhot.fusion.printing import indent
from manyhot.fusion.trace import Program
from manyhot.fusion.triton_loop import TritonPrinter
from manyhot.kernels.compiler.access import lanes_for
from manyhot.kernels.compiler.jit import load_source
from manyhot.kernels.gpu.sums import MOST_COLUMNS

_MODULE = """\
import triton.language as tl

from manyhot.kernels.gpu.elementary import divide, from_bits, number, power, read, sqrt, write
from manyhot.kernels.gpu.jit import inline
from manyhot.kernels.gpu.routing import noise_row


@inline
def finish(grad, leader, live, _, places, {arguments}):
    real: tl.constexpr = tl.{real}
    height: tl.constexpr = leader.shape[0]
    width: tl.constexpr = {width}
    columns: tl.constexpr = {columns}
    first: tl.constexpr = 0
    end: tl.constexpr = width
    vectors: tl.constexpr = True
    singles: tl.constexpr = True
    place = tl.load(places + leader, live, -1)
    live = place >= 0
    lane = tl.arange(0, columns)[None, :]
    unit = tl.full((1, 1), 1, tl.float64)
{body}
"""


class RowArray(NamedTuple):
    """An array argument of a rule: an expression for where its row starts, at `place`."""

    start: str
    per_row: bool = False


def printed_finish(
    program: Program,
    arrays: Mapping[str, RowArray],
    numbers: tuple[str, ...],
    arguments: Sequence[str],
    *,
    width: int,
    real: str,
    reads_grad: bool,
) -> Any:
    """A finish that takes leaders' `places`, the `arguments` that `arrays` name, and `numbers`.

    If it `reads_grad`, it is handed pointers to the gradient's rows, and not a tile.
    """
    arrays = {"grad": RowArray("grad"), **arrays}
    operands = [
        Operand(name, "single" if x.per_row else "dense", 0, 0) for name, x in arrays.items()
    ]
    by_row = program.reduces() or any(x.per_row for x in arrays.values())
    printer = _RowPrinter(program, Loop(tuple(operands), numbers, 2, by_row))
    printer.reads_grad = reads_grad
    starts = [f"at{i} = {array.start}" for i, array in enumerate(arrays.values())]
    source = _MODULE.format(
        arguments=", ".join([*arguments, *printer.number_names()]),
        real=real,
        width=width,
        columns=lanes_for(width, MOST_COLUMNS),
        body="\n".join(indent(starts + printer.rule())),
    )
    return load_source(source).finish


class _RowPrinter(TritonPrinter):
    reads_grad: bool

    def vector(self, node: Node) -> str:
        return "grad" if node.value == "grad" and not self.reads_grad else super().vector(node)
