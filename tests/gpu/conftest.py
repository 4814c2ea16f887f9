import pytest
import torch
from torch.testing import assert_close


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

    def check(run, *, exactly=False):
        def seeded(where):
            torch.manual_seed(0)
            return run(where)

        tolerances = {"rtol": 0, "atol": 0} if exactly else {"rtol": 1e-4, "atol": 1e-5}
        actual, expected = seeded(device), on_cpu(seeded, torch.device("cpu"))
        assert_close(actual, expected, check_device=False, equal_nan=True, **tolerances)

    return check
