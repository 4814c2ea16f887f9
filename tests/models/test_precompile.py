import subprocess
import sys
import textwrap

import pytest
from logs import click_rows, write
from numba.core import event

from manyhot.models import precompile


def test_precompiling_needs_no_kernel_that_training_and_scoring_do_not(tmp_path):
    program = """
        import gc, sys
        from numba.core.dispatcher import Dispatcher
        from manyhot.cli import run
        from manyhot.models.precompile import precompile_kernels

        def loaded():
            kernels = [x for x in gc.get_objects() if isinstance(x, Dispatcher)]
            return {(x.py_func, types) for x in kernels for types in x.signatures}

        log, out = sys.argv[1:]
        assert run(["train", log, "--label", "click", "--out", out]) == 0
        assert run(["eval", out, log]) == 0
        before = loaded()
        precompile_kernels()
        assert before and loaded() == before, loaded() - before
    """
    log = write(tmp_path / "log.csv", click_rows(500))
    command = [sys.executable, "-c", textwrap.dedent(program), log, tmp_path / "model"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(("threads", "compiles", "wanted"), [(2, 2, 1), (2, 0, 0), (1, 2, 0)])
def test_a_compilation_starts_one_process_that_ends_with_the_work(
    monkeypatch, threads, compiles, wanted
):
    popen, started = subprocess.Popen, []

    def noting(*arguments, **options):
        started.append(popen(*arguments, **options))
        return started[-1]

    monkeypatch.setattr(subprocess, "Popen", noting)
    with precompile.precompiling(threads):
        for _ in range(compiles):
            event.start_event("numba:compile")
            event.end_event("numba:compile")
    assert len(started) == wanted
    assert all(process.returncode is not None for process in started)
