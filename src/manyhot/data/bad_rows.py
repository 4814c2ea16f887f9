"""The malformed rows that one reading of a log has skipped."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

from manyhot.data.cells import BadRow
from manyhot.errors import InputError

Piece = TypeVar("Piece")
MOST_SHOWN = 5


class BadRows:
    """Counts them, and stops the reading at one more than are `allowed`.

    Attributes:
        first: what was wrong with the first few.
    """

    def __init__(self, allowed: int = 0) -> None:
        self.allowed = allowed
        self.count = 0
        self.first: list[str] = []

    def without(self, pieces: Iterable[Piece | BadRow]) -> Iterator[Piece]:
        for piece in pieces:
            if isinstance(piece, BadRow):
                self.add(piece.rows, [str(piece)])
            else:
                yield piece

    def add(self, count: int, messages: list[str]) -> None:
        self.count += count
        self.first = [*self.first, *messages][:MOST_SHOWN]
        if self.count <= self.allowed:
            return
        if not self.allowed:
            raise InputError(messages[-1])
        raise InputError(f"more rows are bad than --max-bad-rows {self.allowed}; {messages[-1]}")
