"""Numba's compiler, less the work that kernels have no use for.

Numba optimises every function three times and makes machine code of it, even of one that only
kernels call. Two of those rounds serve reference counts, which kernels do without.
"""

import gc
from collections.abc import Callable
from typing import Any

from llvmlite.binding import Linkage
from numba.core import codegen, compiler, targetconfig, typed_passes, untyped_passes

# These serve comprehensions and expressions of whole arrays, which would allocate.
_NEEDLESS_PASSES = untyped_passes.InlineClosureLikes, typed_passes.NopythonRewrites


class _KernelLibrary(codegen.JITCodeLibrary):  # type: ignore[misc]
    """A kernel's code, optimised once, together with all that it calls."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        passes, builder = self._codegen._module_pass_manager()
        passes.run(self._final_module, builder)


class _HelperLibrary(_KernelLibrary):
    """The code of a function that only kernels call. They take it as it stands."""

    def _optimize_final_module(self) -> None:
        self._shared_module = self._final_module.clone()
        _set_linkage(self._shared_module, Linkage.linkonce_odr)
        # LLVM makes no machine code of such functions.
        _set_linkage(self._final_module, Linkage.available_externally)


def _set_linkage(module: Any, linkage: Linkage) -> None:
    for function in module.functions:
        if not function.is_declaration:
            function.linkage = linkage


class KernelCompiler(compiler.Compiler):  # type: ignore[misc]
    library_class = _KernelLibrary

    def define_pipelines(self) -> list[Any]:
        # Numba compiles a helper anew for each caller whose options, as shown here, differ.
        shown = targetconfig.ConfigStack().top()
        shown.forceinline = True
        shown.no_cpython_wrapper = True
        shown.release_gil = False
        (pipeline,) = super().define_pipelines()
        pipeline.passes = [step for step in pipeline.passes if step[0] not in _NEEDLESS_PASSES]
        pipeline.finalize()
        return [pipeline]

    def compile_extra(self, function: Callable[..., Any]) -> Any:
        library = self.library_class(self.state.targetctx.codegen(), function.__qualname__)
        library.enable_object_caching()
        self.state.library = library
        # Python's garbage collector would take a tenth of the time.
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            return super().compile_extra(function)
        finally:
            if was_collecting:
                gc.enable()


class HelperCompiler(KernelCompiler):
    library_class = _HelperLibrary
