"""What the compiler spares itself."""

import numpy as np
from numba.core import event

from manyhot.kernels.compiler.jit import inline, kernel, subroutine


@inline
def _double(x):
    return 2 * x


@subroutine
def _sum_of_doubles(values):
    total = 0
    for x in values:
        total += _double(x)
    return total


def _twice_and_first(values):
    return _sum_of_doubles(values) + _sum_of_doubles(values[1:]) + _double(values[0])


def test_a_helper_is_compiled_once_and_gets_no_machine_code(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    with event.install_recorder("numba:compile") as recorder:
        assert kernel(_twice_and_first)(np.arange(1, 4)) == 12 + 10 + 2
    outer, *helpers = (x.data["dispatcher"] for _, x in recorder.buffer if x.is_start)
    assert [x.__name__ for x in helpers] == ["_sum_of_doubles", "_double"]
    for dispatcher in (outer, *helpers):
        (result,) = dispatcher.overloads.values()
        symbols = result.library._get_compiled_object()
        has_code = result.fndesc.mangled_name.encode() in symbols
        assert has_code == (dispatcher is outer)
