"""Write a result file whole, or not at all."""

import contextlib
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from manyhot.checkpoint.manifest import MANIFEST, OUR_FILE
from manyhot.data.log import Log
from manyhot.errors import InputError


@contextlib.contextmanager
def replacing(path: Path, log: Log, model: Path) -> Iterator[IO[bytes]]:
    """Refuses to replace the log or the model that the result comes from."""
    if path.exists() and not path.is_file():
        with path.open("wb") as file:  # A device or a pipe cannot be replaced.
            yield file
        return
    target = path.resolve()
    if target.exists() and any(source.is_file(target) for source in log.sources):
        raise InputError(f"{path} is also an input; name another file")
    if target.parent == model.resolve() and (
        target.name == MANIFEST or OUR_FILE.fullmatch(target.name)
    ):
        raise InputError(f"{path} is part of the model; name another file")
    draft = target.with_name(f".manyhot-{secrets.token_hex(8)}")
    try:
        draft.touch(exist_ok=False)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
    try:
        if target.exists():
            shutil.copymode(target, draft)
        with draft.open("wb") as file:
            yield file
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
