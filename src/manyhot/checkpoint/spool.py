"""Objects set aside on disk for a while."""

import os
import pickle
import tempfile
import weakref
from typing import Any, TypeAlias

from manyhot.errors import InputError

Ticket: TypeAlias = tuple[int, int]


class Spool:
    """A temporary file of pickles. It has no name, so nothing alters it and no kill leaves it."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def put(self, value: Any) -> Ticket:
        start, rest = self._file.tell(), memoryview(pickle.dumps(value, 5))
        try:
            while rest:
                rest = rest[self._file.write(rest) :]
        except OSError as error:
            raise InputError(
                f"cannot write a temporary file in {tempfile.gettempdir()}: {error.strerror}; "
                "set TMPDIR to a folder with more room"
            ) from None
        return start, self._file.tell() - start

    def get(self, ticket: Ticket) -> Any:
        """Threads may call this at once."""
        return pickle.loads(os.pread(self._file.fileno(), ticket[1], ticket[0]))
