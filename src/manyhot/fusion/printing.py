"""What the printers of Numba's and Triton's loops share."""

from collections.abc import Iterable, Mapping

from manyhot.fusion.expression import REDUCTIONS, Node
from manyhot.fusion.plan import Loop, varying_nodes
from manyhot.fusion.trace import Program, in_order


class LoopPrinter:
    """A program's nodes, each placed as far out as it can stand: per call, per row or per vector.

    Operand i is printed as the array `x{i}` with the indices `index{i}`. Its row begins at `at{i}`.
    """

    def __init__(self, program: Program, loop: Loop) -> None:
        self.program = program
        self.loop = loop
        self.last = loop.axes - 1
        self.places = {operand.name: i for i, operand in enumerate(loop.operands)}
        nodes = in_order(program.writes.values())
        self.names = {node: f"t{i}" for i, node in enumerate(nodes)}
        singles = {operand.name for operand in loop.operands if operand.layout == "single"}
        self.varying = varying_nodes(nodes, singles | set(loop.numbers), loop.by_row)
        self.per_call: list[Node] = []
        self.per_row: list[Node] = []
        for node in nodes:
            if self._is_of_numbers(node):
                self.per_call.append(node)
            elif node not in self.varying:
                self.per_row.append(node)

    def per_vector(self, results: Iterable[Node]) -> list[Node]:
        """What a pass along the row must compute to get `results`."""
        return in_order(results, known=self.names.keys() - self.varying)

    def place_of(self, argument: Node) -> int:
        return self.places[str(argument.value)]

    def array_names(self) -> list[str]:
        operands = [f"x{i}" for i in range(len(self.loop.operands))]
        return operands + [f"indices{number}" for number in self.loop.index_numbers()]

    def index_names(self) -> list[str]:
        """Lines that give each operand that has indices its name for them."""
        operands = enumerate(self.loop.operands)
        return [
            f"index{i} = indices{x.index_number}" for i, x in operands if x.index_axis is not None
        ]

    def geometry_names(self) -> list[str]:
        """The names of the numbers in `LoopPlan.geometry`."""
        names = [f"size{axis}" for axis in range(1, self.last)]
        for i in range(len(self.loop.operands)):
            names += [f"step{i}_{axis}" for axis in range(self.loop.axes)]
            names.append(f"row_step{i}")
        return names

    def outer_indices(self) -> list[str]:
        """Lines that split `row` into `i0`, `i1` and so on, one for each axis but the last."""
        lines = ["i0 = row"]
        for axis in reversed(range(1, self.last)):
            lines += [f"i{axis} = i0 % size{axis}", f"i0 = i0 // size{axis}"]
        return lines

    def outer_steps(self, i: int) -> list[str]:
        """The terms of where operand i's row begins, apart from its indices."""
        return [f"i{axis} * step{i}_{axis}" for axis in range(self.last)]

    def adds_along_row(self, node: Node) -> bool:
        """Whether it reduces a whole row. A single number is its own sum and mean."""
        return node.operation in REDUCTIONS and node.operands[0] in self.varying

    def _is_of_numbers(self, node: Node) -> bool:
        if node.operation in ("argument", "assign") and node.value in self.places:
            return False
        return node.operation not in REDUCTIONS and all(x in self.per_call for x in node.operands)


def form_of(node: Node, forms: Mapping[str, str], powers: Mapping[float, str]) -> str:
    """The text of an operation, with fields for its operands. Some powers have a quicker form."""
    if node.operation == "power" and isinstance(exponent := node.operands[1].value, float):
        return powers.get(exponent, forms["power"])
    return forms[node.operation]


def indent(lines: Iterable[str], depth: int = 1) -> list[str]:
    return ["    " * depth + line for line in lines]
