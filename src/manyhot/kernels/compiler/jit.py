"""The one home of Numba's compile options and of the cache on disk."""

import atexit
import fcntl
import functools
import hashlib
import inspect
import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar, cast

import numba
from numba.core import caching, event
from numba.core.runtime import rtsys
from numba.extending import register_jitable

from manyhot.kernels.compiler.sources import reachable_source_digest

Function = TypeVar("Function", bound=Callable[..., Any])

# Kernels never allocate, so they can do without reference counts, which are atomic operations.
_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}


def kernel(function: Function, *, nogil: bool = True) -> Function:
    """Compile on first call, cache on disk, and release the GIL while running.

    The function may be a closure over numbers, NumPy scalar types and `inline` functions,
    which specialises it. Its caller allocates every array.
    """
    if function.__closure__:
        # Cached closures that share a name would share a symbol once loaded into one process.
        captured = [_stable_name(cell.cell_contents) for cell in function.__closure__]
        function.__qualname__ = f"{function.__name__}_{_digest(repr(captured).encode())}"
    dispatcher = numba.njit(nogil=nogil, **_OPTIONS)(function)
    dispatcher._cache = _SharedCache(function)
    return cast(Function, dispatcher)


def kernel_holding_gil(function: Function) -> Function:
    """For a kernel that calls Python, or is too short to be worth waiting for the GIL again."""
    return kernel(function, nogil=False)


def inline(function: Function) -> Function:
    """Make a module-level function callable from kernels, at no cost per call."""
    return cast(Function, register_jitable(forceinline=True, **_OPTIONS)(function))


def load_source(source: str) -> ModuleType:
    """Import printed source from a file named by its hash, so that its kernels can be cached."""
    name = f"manyhot_printed_{_digest(source.encode())}"
    if name not in sys.modules:
        path = cache_directory() / f"{name}.py"
        with (cache_directory() / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not path.exists() or path.read_bytes() != source.encode():
                path.write_bytes(source.encode())
        module = ModuleType(name)
        module.__file__ = str(path)
        exec(compile(source, path, "exec"), module.__dict__)
        sys.modules.setdefault(name, module)
    return sys.modules[name]


def on_first_compile(notify: Callable[[], None]) -> AbstractContextManager[Any]:
    """Within this context, call `notify` when a kernel is first missing from the cache."""
    notify_once = functools.cache(notify)

    class Listener(event.Listener):  # type: ignore[misc]
        def on_start(self, _: Any) -> None:
            notify_once()

        def on_end(self, _: Any) -> None:
            pass

    return cast(AbstractContextManager[Any], event.install_listener("numba:compile", Listener()))


@functools.cache
def cache_directory() -> Path:
    root = os.environ.get("NUMBA_CACHE_DIR") or os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    try:
        directory = Path(root).expanduser() / "manyhot"
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        (directory / "lock").touch()
    except (OSError, RuntimeError):
        # Containers often have no writable home. They compile in every run.
        directory = Path(tempfile.mkdtemp(prefix="manyhot-"))
        atexit.register(shutil.rmtree, directory, ignore_errors=True)
    return directory


class _SharedCache(caching.FunctionCache):  # type: ignore[misc]
    """Numba's cache, kept in our directory and safe for several processes.

    Numba misses edits to a callee in another file. So each kernel's folder is named by all the
    source that the kernel can reach.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        captured = [cell.cell_contents for cell in function.__closure__ or ()]
        functions = filter(inspect.isfunction, (function, *captured))
        files = frozenset(Path(inspect.getfile(part)) for part in functions)
        folder = cache_directory() / reachable_source_digest(files)
        theirs = numba.config.CACHE_DIR
        numba.config.CACHE_DIR = str(folder)
        try:
            super().__init__(function)
        finally:
            numba.config.CACHE_DIR = theirs

    def load_overload(self, signature: Any, context: Any) -> Any:
        # Numba would first import its whole compiler, and SciPy: 0.4 s that finished code can skip.
        rtsys.initialize(context)
        return self._load_overload(signature, context)

    def save_overload(self, signature: Any, compiled: Any) -> None:
        # Unlocked, two processes can give different signatures the same file (numba#4807).
        with (cache_directory() / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            super().save_overload(signature, compiled)


def _stable_name(value: Any) -> str:
    return f"{value.__module__}.{value.__qualname__}" if callable(value) else repr(value)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
