"""Rows in a mapped file."""

import errno
import multiprocessing
import os
import signal
import subprocess
import sys

import pytest
import torch
from table.support import assert_identical, batch, loss_of, small_model

import manyhot as mh


def churn(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        loss_of(model, batch(step, size=3000, ids=20_000)).backward()
        optimizer.step()


def mapped_bytes(folder):
    with open("/proc/self/maps") as maps:  # noqa: PTH123
        spans = [line.split()[0].split("-") for line in maps if str(folder) in line]
    return sum(int(end, 16) - int(start, 16) for start, end in spans)


def test_rows_in_a_file_train_save_and_load_as_those_in_memory(tmp_path):
    states = []
    for storage in (None, tmp_path / "rows"):
        model = small_model(max_rows=6000, storage=storage)
        optimizer = mh.optim.Adam(model.parameters())
        churn(model, optimizer, range(4))
        mh.save(tmp_path / "saved", model, optimizer)
        model[0].table.evict(idle_steps=1)
        mh.load(tmp_path / "saved", model, optimizer)
        model[0].table.evict(idle_steps=1)
        churn(model, optimizer, range(4, 6))
        states.append((model.state_dict(), optimizer.state_dict()["state"]))
    assert_identical(*states)
    assert mapped_bytes(tmp_path / "rows") >= len(model[0].table) * 13 * 4


def test_a_folder_serves_one_table_at_a_time(tmp_path):
    model = small_model(storage=tmp_path)
    churn(model, mh.optim.SGD(model.parameters()), [0])
    with pytest.raises(RuntimeError, match="in use"):
        small_model(storage=tmp_path)
    del model
    assert len(small_model(storage=tmp_path)[0].table) == 0


def test_a_full_disk_raises_and_leaves_the_rows(tmp_path, monkeypatch):
    model = small_model(storage=tmp_path)
    optimizer = mh.optim.Adagrad(model.parameters())
    churn(model, optimizer, [0])
    before = model.state_dict()

    def no_room(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "posix_fallocate", no_room)
        with pytest.raises(OSError, match="storage folder has no room"):
            model(torch.arange(100_000))
    assert_identical(model.state_dict(), before)
    churn(model, optimizer, [1])


def test_a_forked_process_keeps_its_writes_to_itself(tmp_path):
    table = small_model(storage=tmp_path)[0].table
    table.set([1], torch.ones(1, 4))

    def overwrite():
        torch.set_num_threads(1)
        table.set([1], torch.zeros(1, 4))
        table.set(range(2, 2000), torch.ones(1998, 4))
        sys.exit(int(table.get([1, 1999]).sum()))

    (child := multiprocessing.get_context("fork").Process(target=overwrite)).start()
    child.join(60)
    assert child.exitcode == 4
    assert table.get(1).tolist() == [1] * 4


def test_a_killed_run_leaves_its_checkpoint_and_no_rows_behind(tmp_path):
    source = """if True:
        import os, signal, torch, manyhot as mh
        layer = mh.nn.DynamicEmbedding.from_pretrained(torch.ones(9, 4), storage="rows")
        mh.save("saved", layer)
        layer.table.set(range(5000), torch.zeros(5000, 4))
        os.kill(os.getpid(), signal.SIGKILL)
    """
    done = subprocess.run([sys.executable, "-c", source], cwd=tmp_path, timeout=300)
    assert done.returncode == -signal.SIGKILL
    assert [path.stat().st_size for path in (tmp_path / "rows").iterdir()] == [0]
    layer = mh.nn.DynamicEmbedding(4, storage=tmp_path / "rows")
    mh.load(tmp_path / "saved", layer)
    assert_identical(layer.to_embedding()[0].weight.data, torch.ones(9, 4))
