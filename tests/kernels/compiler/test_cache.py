"""No machine code outlives an edit to the source that it came from, and no cache stops a run."""

import errno
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import manyhot
from manyhot.kernels.compiler.jit import kernel, load_source

_FILES = {
    "factor": "FACTOR = 2\n",
    "callee": "from manyhot.trial.factor import FACTOR\n"
    "from manyhot.kernels.compiler.jit import inline\n"
    "scale = inline(lambda x: x * FACTOR)\n",
    "caller": "from manyhot.trial import callee\n"
    "from manyhot.kernels.compiler.jit import kernel\n"
    "@kernel\ndef run(x):\n    return callee.scale(x)\n",
    "unrelated": "",
}
_PROGRAM = "from manyhot.trial.caller import run; print(run(5), len(run.stats.cache_hits))"


def test_a_kernel_compiles_again_just_when_something_that_it_imports_changes(tmp_path):
    package = shutil.copytree(Path(manyhot.__file__).parent, tmp_path / "manyhot")
    (package / "trial").mkdir()
    for name, source in _FILES.items():
        (package / "trial" / f"{name}.py").write_text(source)

    def result_and_hits():
        places = {"PYTHONPATH": str(tmp_path), "NUMBA_CACHE_DIR": str(tmp_path / "cache")}
        command = [sys.executable, "-B", "-c", _PROGRAM]
        return subprocess.check_output(command, env=os.environ | places).split()

    assert result_and_hits() == [b"10", b"0"]
    (package / "trial" / "unrelated.py").write_text("FACTOR = 7\n")
    assert result_and_hits() == [b"10", b"1"]
    (package / "trial" / "factor.py").write_text("FACTOR = 3\n")
    assert result_and_hits() == [b"15", b"0"]


def triple(x):
    return 3 * x


def result_and_hits_of_a_new_kernel():
    compiled = kernel(triple)
    return compiled(5), len(compiled.stats.cache_hits)


@pytest.mark.parametrize(
    "damage",
    [lambda _: b"", lambda x: x[: len(x) // 2], lambda x: x[:-200] + bytes(100) + x[-100:]],
    ids=["empty", "cut", "holed"],
)
def test_a_damaged_file_is_compiled_and_written_again(damage, tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    assert result_and_hits_of_a_new_kernel() == (15, 0)
    (file,) = (tmp_path / "manyhot").iterdir()
    file.write_bytes(damage(file.read_bytes()))
    assert result_and_hits_of_a_new_kernel() == (15, 0)
    assert result_and_hits_of_a_new_kernel() == (15, 1)


def test_kernels_run_where_no_cache_can_be_made(tmp_path, monkeypatch):
    (tmp_path / "a file").touch()
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "a file"))
    assert result_and_hits_of_a_new_kernel() == (15, 0)
    assert load_source("def one():\n    return 1\n").one() == 1


def test_a_full_disk_leaves_no_draft(tmp_path, monkeypatch):
    def fill_up(path, content):
        path.touch()
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(Path, "write_bytes", fill_up)
    assert result_and_hits_of_a_new_kernel() == (15, 0)
    assert list((tmp_path / "manyhot").iterdir()) == []


def test_a_cached_kernel_loads_without_the_modules_of_what_it_calls(tmp_path):
    (tmp_path / "program.py").write_text(
        "import sys, numpy\n"
        "from manyhot.kernels.compiler.jit import kernel\n"
        "print(kernel(lambda: numpy.iinfo(numpy.int8).max)(), 'scipy.linalg' in sys.modules)\n"
    )
    command = [sys.executable, tmp_path / "program.py"]
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    outputs = [subprocess.check_output(command, env=environment) for _ in range(2)]
    assert outputs[1] == b"127 False\n"
