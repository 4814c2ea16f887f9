"""Which of manyhot's source a file can reach, which is what names its kernels in the cache."""

import functools
import hashlib
import linecache
import re
from pathlib import Path

_ROOT = Path(__file__).parents[3]
# Kernels can call only what their module imports at its top level.
_IMPORT = re.compile(rb"^from (manyhot[\w.]*) import (\([^)]*|.*)", re.MULTILINE)


@functools.cache
def reachable_source_digest(files: frozenset[Path]) -> str:
    """A hash of these files and of all of manyhot's that they import, however indirectly."""
    reached = set(files)
    waiting = list(files)
    while waiting:
        new = _imported_files(waiting.pop()) - reached
        reached |= new
        waiting += new
    sources = sorted(map(_source_of, reached))
    return hashlib.sha256(b"".join(sources)).hexdigest()[:16]


@functools.cache
def _imported_files(file: Path) -> frozenset[Path]:
    candidates = []
    for module, names in _IMPORT.findall(_source_of(file)):
        path = _ROOT / module.decode().replace(".", "/")
        if not path.is_dir():
            candidates.append(path.with_suffix(".py"))
            continue
        # What a package gives is a name of its own, or one of its modules.
        for name in ("__init__", *re.findall(r"\w+", names.decode())):
            candidates.append(path / f"{name}.py")
    return frozenset(path for path in candidates if path.is_file())


@functools.cache
def _source_of(file: Path) -> bytes:
    return "".join(linecache.getlines(str(file))).encode()
