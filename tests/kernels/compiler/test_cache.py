"""No machine code outlives an edit to the source that it came from."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import manyhot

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
