"""What every format's writer has."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import IO, Any, Self

import pyarrow as pa

from manyhot.errors import InputError


class Writer(ABC):
    """Writes blocks of rows. It is a context, whose end completes the file.

    Attributes:
        changed_cells: how many it has had to write other than they are.
    """

    def __init__(self, file: IO[bytes], columns: pa.Schema) -> None:
        self._file = file
        self._columns = columns
        self.changed_cells = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:  # noqa: B027
        pass

    @abstractmethod
    def encode(self, arrays: Sequence[pa.Array]) -> Any:
        """A block for `write`, from an array for each column. Any thread may call it.

        Text comes as bytes.
        """

    @abstractmethod
    def write(self, block: Any) -> None: ...


def as_text(cells: pa.Array, name: str) -> pa.Array:
    try:
        return cells.cast(pa.string())
    except pa.ArrowInvalid:
        raise InputError(f"column {name!r} holds bytes that are not text; write CSV") from None
