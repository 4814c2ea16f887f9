"""Compiled kernels on disk, one file for each kernel and signature.

Numba's own cache misses edits to a callee in another file, and its index of signatures is safe
neither for several processes (numba#4807) nor against damage. Here a file's name is a hash of all
that its machine code depends on. A file that cannot be read or written only costs a compilation.
"""

import contextlib
import hashlib
import inspect
import os
import pickle
import sys
import tempfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.core import caching, serialize, sigutils
from numba.core.compiler import CompileResult
from numba.core.runtime import rtsys

from manyhot.kernels.compiler.sources import reachable_source_digest

# The files are compressed for the sake of zlib's checksum, so the quickest level will do.
_COMPRESSION_LEVEL = 1


class KernelCache(caching.NullCache):  # type: ignore[misc]
    """One kernel's machine code, under the two methods that Numba's dispatcher calls."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._captured = [cell.cell_contents for cell in function.__closure__ or ()]
        functions = filter(inspect.isfunction, (function, *self._captured))
        files = frozenset(Path(inspect.getfile(part)) for part in functions)
        # Read now, since the files may be edited between this import and the first call.
        self._source_digest = reachable_source_digest(files)

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            content = self._path(signature, context.codegen()).read_bytes()
            arguments, parts = pickle.loads(zlib.decompress(content))
        except (OSError, zlib.error, ImportError, AttributeError):
            # The last two mean that the class of an argument has moved.
            return None
        # Two classes of one name give their tuples the same spelling in a file's name.
        if arguments != _argument_types(signature):
            return None
        # Numba would first import its whole compiler, and SciPy: 0.4 s that finished code can skip.
        rtsys.initialize(context)
        return CompileResult._rebuild(context, *parts)

    def save_overload(self, signature: Any, compiled: Any) -> None:
        if compiled.library.has_dynamic_globals:
            raise TypeError(f"{self._function.__name__} holds an address of this process")
        *parts, environments = compiled._reduce()
        # Loading a callee's environment imports its module, and one of Numba's brings SciPy.
        parts.append(tuple(environment for environment in environments if environment.consts))
        content = serialize.dumps((_argument_types(signature), parts))
        with contextlib.suppress(OSError):
            path = self._path(signature, compiled.codegen)
            _write_at_once(path, zlib.compress(content, _COMPRESSION_LEVEL))

    def _path(self, signature: Any, codegen: Any) -> Path:
        function = self._function
        identity = function.__module__, function.__qualname__, function.__code__.co_firstlineno
        toolchain = sys.implementation.cache_tag, numba.__version__, codegen.magic_tuple()
        described = identity, self._source_digest, _argument_types(signature), toolchain
        digest = hashlib.sha256(repr(described).encode() + serialize.dumps(self._captured))
        return _cache_directory() / f"{function.__name__}-{digest.hexdigest()[:32]}"


def _argument_types(signature: Any) -> tuple[Any, ...]:
    arguments, _ = sigutils.normalize_signature(signature)
    return tuple(arguments)


def _cache_directory() -> Path:
    root = os.environ.get("NUMBA_CACHE_DIR") or os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    try:
        return Path(root).expanduser() / "manyhot"
    except RuntimeError as error:
        raise FileNotFoundError("this user has no home") from error


def _write_at_once(path: Path, content: bytes) -> None:
    """Other processes see the whole file or none."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder) / path.name
        draft.write_bytes(content)
        draft.replace(path)
