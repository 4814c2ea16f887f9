"""Write a result file whole, or not at all."""

import contextlib
import secrets
import signal
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from manyhot.checkpoint.access import Access
from manyhot.checkpoint.manifest import is_part_of_model
from manyhot.data.log import Log
from manyhot.errors import InputError

_ENDING_SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


@contextlib.contextmanager
def replacing(path: Path, model: Path, *logs: Log) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` at the end, unless that is the model's or a log's."""
    if path.exists() and not path.is_file():
        with path.open("wb") as device:  # A device or a pipe cannot be replaced.
            yield device
        return
    target = path.resolve()
    inputs = (source for log in logs for source in log.sources)
    if target.exists() and any(source.is_file(target) for source in inputs):
        raise InputError(f"{path} is also an input; name another file")
    if target.parent == model.resolve() and is_part_of_model(target.name):
        raise InputError(f"{path} is part of the model; name another file")
    draft = target.with_name(f".manyhot-{secrets.token_hex(8)}")
    with _deleted_at_the_end(draft):
        access = Access.replacing([target]) if target.exists() else Access()
        try:
            file = access.create(draft)
        except OSError as error:
            raise InputError(f"cannot write {path}: {error.strerror}") from None
        with file:
            yield file
        draft.replace(target)


@contextlib.contextmanager
def _deleted_at_the_end(draft: Path) -> Iterator[None]:
    """Delete the draft afterwards, even if a signal ends the process and so runs no `finally`."""

    def delete_and_die(number: int, _: object) -> None:
        draft.unlink(missing_ok=True)
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    fatal = []
    if threading.current_thread() is threading.main_thread():
        fatal = [x for x in _ENDING_SIGNALS if signal.getsignal(x) == signal.SIG_DFL]
    try:
        for number in fatal:
            signal.signal(number, delete_and_die)
        yield
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)
