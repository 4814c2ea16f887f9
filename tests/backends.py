"""Every test that takes `device` runs once for each back end.

By default those are Numba, and Triton's interpreter on CPU tensors. `--backend cuda` runs these
tests, and no others, on a GPU, and `--backend mock` on the stand-in of
`kernels/gpu/mock_device.py`. The interpreter is slow, so it gets fewer of Hypothesis's examples
and the fast `gradcheck`.
"""

import functools
import os
import pickle
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings

COMPILED, INTERPRETED = ("numba", "cuda"), ("triton", "mock")


def pytest_addoption(parser):
    parser.addoption("--backend", choices=COMPILED + INTERPRETED, help="test this back end alone")
    parser.addoption("--launches", type=Path, help="list the interpreter's launches in this file")


def pytest_configure(config):
    config.addinivalue_line("markers", "backends(*names): run on no other back ends")
    if config.getoption("backend") == "cuda":
        import torch

        if not torch.cuda.is_available():
            raise pytest.UsageError("torch finds no CUDA device")
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    else:
        # Triton reads this as it is imported.
        os.environ["TRITON_INTERPRET"] = "1"
    if path := config.getoption("launches"):
        from kernels.gpu import sm90

        sm90.record(launches := set())
        config.add_cleanup(lambda: path.write_bytes(pickle.dumps(launches)))


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        chosen = metafunc.config.getoption("backend")
        backends = [chosen] if chosen else ["numba", "triton"]
        if marker := metafunc.definition.get_closest_marker("backends"):
            backends = [x for x in backends if x in marker.args] or [None]
        metafunc.parametrize("backend", backends)


def pytest_collection_modifyitems(config, items):
    def is_wanted(item):
        given = item.callspec.params if hasattr(item, "callspec") else {}
        return given.get("backend", not config.getoption("backend"))

    items[:] = filter(is_wanted, items)


@pytest.fixture
def device(backend, monkeypatch, request):
    import torch
    from torch.autograd import gradcheck

    if backend in COMPILED:
        yield torch.device("cpu" if backend == "numba" else "cuda:0")
        return
    if not find_spec("triton"):
        pytest.skip("Triton is not installed")
    _hasten_interpreter()
    monkeypatch.setattr("torch.autograd.gradcheck", functools.partial(gradcheck, fast_mode=True))
    if usual := getattr(request.function, "_hypothesis_internal_use_settings", None):
        fewer = settings(usual, max_examples=max(usual.max_examples // 10, 4))
        monkeypatch.setattr(request.function, "_hypothesis_internal_use_settings", fewer)
    # The interpreter computes in NumPy, which warns of what masked lanes hold.
    with np.errstate(all="ignore"):
        if backend == "triton":
            monkeypatch.setenv("MANYHOT_BACKEND", "triton")
            yield torch.device("cpu")
        else:
            from kernels.gpu import mock_device

            yield mock_device.make()


@pytest.fixture
def default_device(device):
    """For tests that name no device."""
    with device:
        yield


@functools.cache
def _hasten_interpreter():
    """At each call within a kernel it patches the language anew, which takes most of its time."""
    from triton.runtime import interpreter

    patched = set()

    def call(function, *arguments, **options):
        if function.fn.__module__.startswith("triton.") and not patched:
            patched.add(interpreter._patch_lang(function.fn))
        return function.rewrite()(*arguments, **options)

    def run(*arguments, **options):
        patched.clear()
        return launch(*arguments, **options)

    launch = interpreter.InterpretedFunction.run
    interpreter.InterpretedFunction.__call__, interpreter.InterpretedFunction.run = call, run


@pytest.fixture
def on_cpu(monkeypatch):
    """Call a function with the Numba kernels, even where the test's own are Triton's."""

    def call(function, *arguments):
        with monkeypatch.context() as patch:
            patch.setenv("MANYHOT_BACKEND", "numba")
            return function(*arguments)

    return call


@pytest.fixture
def agree(device, on_cpu):
    """Hold what `run(device)` returns to what it returns on the CPU."""
    import torch

    def check(run, *, exactly=False):
        def seeded(where):
            torch.manual_seed(0)
            return run(where)

        tolerances = {"rtol": 0, "atol": 0} if exactly else {"rtol": 1e-4, "atol": 1e-5}
        actual, expected = seeded(device), on_cpu(seeded, torch.device("cpu"))
        torch.testing.assert_close(
            actual, expected, check_device=False, equal_nan=True, **tolerances
        )

    return check
