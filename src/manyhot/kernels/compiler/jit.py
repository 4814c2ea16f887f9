"""The one home of Numba's compile options."""

import functools
import hashlib
import linecache
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any, TypeVar, cast

import numba
from numba.core import event
from numba.extending import register_jitable

from manyhot.kernels.compiler.cache import KernelCache
from manyhot.kernels.compiler.pipeline import HelperCompiler, KernelCompiler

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
        variant = repr((function.__qualname__, captured))
        function.__qualname__ = f"{function.__name__}_{_digest(variant.encode())}"
    dispatcher = numba.njit(nogil=nogil, pipeline_class=KernelCompiler, **_OPTIONS)(function)
    dispatcher._cache = KernelCache(function)
    return cast(Function, dispatcher)


def kernel_holding_gil(function: Function) -> Function:
    """For a kernel that calls Python, or is too short to be worth waiting for the GIL again."""
    return kernel(function, nogil=False)


def inline(function: Function) -> Function:
    """Make a module-level function callable from kernels, at no cost per call."""
    return _for_kernels(function, forceinline=True)


def subroutine(function: Function) -> Function:
    """As `inline`, for a long function, which a kernel then compiles once for all its calls."""
    return _for_kernels(function, forceinline=False)


def load_source(source: str) -> ModuleType:
    """Import printed source, as a module that is named by its hash."""
    name = f"manyhot_printed_{_digest(source.encode())}"
    if name not in sys.modules:
        # Triton, the cache and tracebacks all read source through `linecache`.
        path = f"{name}.py"
        linecache.cache[path] = len(source), None, source.splitlines(keepends=True), path
        module = ModuleType(name)
        module.__file__ = path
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


def _for_kernels(function: Function, *, forceinline: bool) -> Function:
    register = register_jitable(forceinline=forceinline, pipeline_class=HelperCompiler, **_OPTIONS)
    return cast(Function, register(function))


def _stable_name(value: Any) -> str:
    return f"{value.__module__}.{value.__qualname__}" if callable(value) else repr(value)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
