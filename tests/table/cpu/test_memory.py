"""What a table costs in memory, as it reports it and as the system sees it."""

import json
import mmap
import sys

import numpy as np
import pytest
import torch
from table.support import run_python

import manyhot as mh
from manyhot.kernels.cpu import index
from manyhot.table.cpu import storage
from manyhot.table.cpu.table import Table

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def keys(start, stop, step=1):
    ids = np.arange(start, stop) * step
    return np.zeros(len(ids), np.int32), ids


@pytest.mark.parametrize("width", [1, 9, 17, 32, 49, 1000])
def test_overhead_per_id_is_bounded_through_growth_and_removal(width):
    table = Table({"weight": width})
    for start in range(0, 20_000, 200):
        table.insert(*keys(start, start + 200))
        assert table.nbytes <= len(table) * (4 * width + 64)
    for start in range(0, 19_800, 200):
        table.remove(*keys(start, start + 200))
        assert table.nbytes <= len(table) * (4 * width + 64)


def test_a_waiting_id_costs_a_counter_at_any_width():
    table = Table({"weight": 1000}, entry=mh.CountFilterEntry(2), max_rows=15_000)
    for start in range(0, 40_000, 200):
        table.admit(*keys(start, start + 200))
        table.end_step()
        assert len(table) == 0 and table.waiting <= 15_000
        assert table.nbytes <= 48 * table.waiting


def test_rows_of_whole_cache_lines_start_on_them():
    table = Table({"weight": 14, "sum": 14})
    table.insert(*keys(0, 100))
    assert table.rows.ctypes.data % 64 == table.rows.strides[0] % 64 == 0


@pytest.mark.parametrize("step", [1, 8, 2**32, 2**47])
def test_patterned_ids_spread_over_the_slots(step):
    table = Table({"weight": 1})
    table.reserve(60_000)
    table.insert(*keys(0, 60_000, step))
    used = table._slots["tag"] != 0
    assert np.diff(np.flatnonzero(~used)).max() < 150
    assert all(abs(piece.mean() - used.mean()) < 0.03 for piece in np.array_split(used, 8))


def test_counts_saturate():
    table = Table({"weight": 1})
    table.admit(*keys(0, 1))
    for _ in range(3):
        table.look_up(*keys(0, 1), np.array([2**31 - 1], np.int32), action=index.COUNT)
    assert next(table.parts())["count"].tolist() == [index.MAX_SEEN]


@pytest.mark.parametrize("error", [SystemError, AttributeError])
def test_growth_works_where_memory_cannot_be_remapped(error, monkeypatch):
    class Fixed(mmap.mmap):
        def resize(self, size):
            raise error("mmap: resizing not available")

    monkeypatch.setattr(storage.mmap, "mmap", Fixed)
    layer = mh.nn.DynamicEmbedding(4)
    first = layer(torch.arange(200_000))
    layer(torch.arange(200_000, 400_000))
    assert torch.equal(layer.table.get(torch.arange(200_000)), first)


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    """Megabytes in a fresh process, where nothing else comes and goes."""
    source = """
        import json, re, resource, torch, manyhot as mh
        from pathlib import Path

        def megabytes(name="VmRSS"):
            status = Path("/proc/self/status").read_text()
            return int(re.search(name + r":\\s*(\\d+)", status)[1]) / 1024

        def feed(start, stop):
            for first in range(start, stop, 2000):
                layer(torch.arange(first, first + 2000)).sum().backward()
                optimizer.step()
                optimizer.zero_grad()

        def build(**settings):
            layer = mh.nn.DynamicEmbedding(131, seed=0, **settings)
            return layer, mh.optim.Adagrad(layer.parameters())

        layer, optimizer = build(max_rows=3000)
        feed(0, 10_000)
        mh.save(sys.argv[1], layer, optimizer)
        mh.load(sys.argv[1], layer, optimizer)
        layer, optimizer = build()
        Path("/proc/self/clear_refs").write_text("5")
        base, seen = megabytes(), {}
        feed(0, 300_000)
        seen.update(grown=megabytes() - base, peak=megabytes("VmHWM") - base)
        seen.update(reported=layer.table.nbytes / 2**20)
        layer.table.evict(idle_steps=10)
        seen.update(evicted=megabytes() - base, reloads=[], churn=[])
        mh.save(sys.argv[1], layer, optimizer)
        for _ in range(12):
            mh.load(sys.argv[1], layer, optimizer)
            seen["reloads"].append(megabytes())
        layer, optimizer = build(max_rows=20_000)
        for start in range(0, 400_000, 100_000):
            feed(start, start + 100_000)
            seen["churn"].append(megabytes())

        layer, optimizer = build()
        feed(0, 2000)
        soft, hard = resource.getrlimit(resource.RLIMIT_AS)
        resource.setrlimit(resource.RLIMIT_AS, (int(megabytes("VmSize") + 60) << 20, hard))
        try:
            layer(torch.arange(100_000))
        except MemoryError as error:
            seen["error"] = str(error)
        resource.setrlimit(resource.RLIMIT_AS, (soft, hard))
        partly = len(layer.table)
        feed(0, 2000)
        later = torch.arange(2000, 100_000)
        seen["whole"] = 2000 <= partly < 100_000 and torch.equal(layer(later), build()[0](later))
        print(json.dumps(seen))
        """
    return json.loads(run_python(source, tmp_path_factory.mktemp("memory")))


@on_linux
def test_growth_never_holds_the_rows_twice(measured):
    assert measured["reported"] > 300
    assert measured["grown"] <= measured["peak"] < measured["reported"] * 1.15


@on_linux
def test_memory_returns_after_a_large_eviction(measured):
    assert measured["evicted"] < measured["grown"] / 4


@on_linux
def test_memory_is_flat_under_reloads_and_churn(measured):
    # A leak would take 180 MB over these reloads, and 300 over this churn.
    assert measured["reloads"][-1] - measured["reloads"][2] < 60
    assert measured["churn"][-1] - measured["churn"][0] < 60


@on_linux
def test_running_out_of_memory_raises_and_leaves_the_table_usable(measured):
    assert "no memory for a table" in measured["error"] and measured["whole"]
