"""Compile for an H100, which needs no GPU, every launch that the interpreter has run.

The interpreter accepts code that does not compile, and one process cannot do both. So a test run
lists its launches, and this script compiles them:

    pytest --backend triton --launches launches.pickle
    python tests/kernels/gpu/sm90.py launches.pickle
"""

import linecache
import pickle
import sys
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import torch


def record(launches):
    """Add a description of each launch to this set, as fine as the compiler tells them apart."""
    from triton.runtime.interpreter import InterpretedFunction

    def describe(x, is_constant=False, is_varying=False):
        if isinstance(x, InterpretedFunction):
            printed = "printed" in x.fn.__module__
            source = "".join(linecache.getlines(x.fn.__code__.co_filename)) if printed else None
            return "function", x.fn.__module__, x.fn.__name__, source
        if isinstance(x, torch.Tensor):
            return "tensor", x.dtype, x.data_ptr() % 16 == 0
        if isinstance(x, tuple):
            return "tuple", *map(describe, x)
        if isinstance(x, int) and not is_constant:
            small = 2 if is_varying else 1 if x == 1 else 2 if x % 16 else 16
            return "value", small if -(2**31) <= x < 2**31 else 2**40 + small
        return "value", x

    def run(kernel, *arguments, grid, warmup, **options):
        types, varying = kernel.fn.__annotations__, kernel.kwargs["do_not_specialize"] or ()
        described = (
            describe(x, "constexpr" in str(types.get(name)), name in varying)
            for name, x in zip(kernel.arg_names, arguments, strict=True)
        )
        launches.add((describe(kernel), ("tuple", *described), tuple(options.items())))
        return interpret(kernel, *arguments, grid=grid, warmup=warmup, **options)

    interpret, InterpretedFunction.run = InterpretedFunction.run, run


def rebuild(kind, *content):
    from manyhot.kernels.compiler.jit import load_source

    if kind == "function":
        module, name, source = content
        return getattr(load_source(source) if source else import_module(module), name)
    if kind == "tensor":
        return torch.empty(2, dtype=content[0])[0 if content[1] else 1 :]
    return tuple(rebuild(*x) for x in content) if kind == "tuple" else content[0]


def compile_all(launches):
    from triton.backends.compiler import GPUTarget
    from triton.runtime import driver

    h100 = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )
    driver.set_active(h100)
    for kernel, arguments, options in launches:
        yield rebuild(*kernel).warmup(*rebuild(*arguments), grid=(1,), **dict(options))


if __name__ == "__main__":
    listed = sorted(pickle.loads(Path(sys.argv[1]).read_bytes()), key=repr)
    print(sum(bool(x.asm["cubin"]) for x in compile_all(listed)), "kernels compiled for sm_90")
