"""What a machine without a GPU can check. Each part needs a process of its own."""

import os
import pickle
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from table.support import run_python

import manyhot as mh

HERE = Path(__file__).parent
TESTS = HERE.parents[1]
DEVICE_TESTS = [HERE, TESTS / "table/gpu", TESTS / "models/deep/test_on_gpu.py"]
KERNELS = Path(mh.__file__).parent / "kernels" / "gpu"
needs_triton = pytest.mark.skipif(not find_spec("triton"), reason="Triton is not installed")


def python(*arguments, **environment):
    command, environment = [sys.executable, *map(str, arguments)], os.environ | environment
    return subprocess.run(command, capture_output=True, text=True, env=environment, timeout=900)


@pytest.fixture(scope="module")
def mock_run(tmp_path_factory):
    path = tmp_path_factory.mktemp("gpu") / "launches"
    options = "--backend", "mock", f"--launches={path}", f"--basetemp={path}-files", "--tb=short"
    return python("-m", "pytest", *DEVICE_TESTS, *options), path


@needs_triton
def test_the_device_tests_pass_on_the_mock_device(mock_run):
    done, _ = mock_run
    assert done.returncode == 0, done.stdout + done.stderr


@needs_triton
def test_every_kernel_compiles_for_sm_90(mock_run, tmp_path):
    """Each kernel and printed rule, once for each of its terms and switches."""
    chosen = {}
    for launch in sorted(pickle.loads(mock_run[1].read_bytes()), key=repr):
        kernel, (_, *arguments), _ = launch
        choices = [x for kind, *x in arguments if kind == "function" or isinstance(x[0], bool)]
        chosen[repr((kernel, choices))] = launch
    (path := tmp_path / "launches").write_bytes(pickle.dumps(list(chosen.values())))
    done = python(HERE / "sm90.py", path, TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path))
    assert done.stdout == f"{len(chosen)} kernels compiled for sm_90\n", done.stderr

    compiled = "".join(x.read_text() for x in tmp_path.glob("*/*.source"))
    for module in KERNELS.glob("*.py"):
        for name in re.findall(r"^@(?:kernel|inline).*\ndef (\w+)", module.read_text(), re.M):
            assert re.search(rf"@{name}\(|gpu\.{module.stem}\.{name}_", compiled), name


@needs_triton
def test_rows_whose_stride_is_no_multiple_of_16_are_loaded_as_vectors(tmp_path):
    script = HERE / "record_steps.py"
    done = python(script, tmp_path / "launches", MANYHOT_BACKEND="triton")
    assert done.returncode == 0, done.stderr
    settings = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    python(HERE / "sm90.py", tmp_path / "launches", **settings)
    programs = [path.read_text() for path in tmp_path.glob("*/*.ptx")]
    assert len(programs) == 4
    for program in programs:
        assert "ld.global.v4.b32" in program and re.search(r"st\.global\S*\.v4\.b32", program)
        # Only a row's one accumulator is stored alone.
        assert program.count("st.global.b32") <= 1


def test_the_cpu_trains_without_triton():
    source = """
        sys.modules["triton"] = None
        import torch
        import manyhot as mh
        layer = mh.nn.DynamicEmbedding(4, init_std=0).to("cpu")
        mh.pool(layer(mh.Ragged.from_lists([[7, 7]])), "sum").sum().backward()
        mh.optim.SGD(layer.parameters(), lr=1).step()
        print(layer.table.get(7).tolist())
        """
    assert run_python(source) == "[-2.0, -2.0, -2.0, -2.0]\n"


@pytest.mark.parametrize(
    ("name", "message"), [("cuda", "numba or triton"), ("triton", "INTERPRET")]
)
def test_a_back_end_that_cannot_run_says_so(name, message, monkeypatch):
    monkeypatch.setenv("MANYHOT_BACKEND", name)
    monkeypatch.delenv("TRITON_INTERPRET")
    with pytest.raises(ValueError, match=message):
        mh.pool(mh.Ragged(torch.ones(1), torch.arange(2)), "sum")
