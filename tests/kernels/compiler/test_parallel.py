import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from manyhot.kernels.compiler import parallel
from manyhot.kernels.compiler.jit import kernel
from manyhot.kernels.devices import cpu_threads


@kernel
def add(start, stop, counts, enabled, amounts, unused):
    for i in range(start, stop):
        if enabled:
            counts[i] += amounts[0] + amounts[1][0]


def visit(count, threads):
    counts = np.zeros(count + 1)
    parallel.run(add, count, threads, counts, True, (0.5, np.ones(1, np.float32)), None)
    return counts.tolist() == [1.5] * count + [0]


@pytest.mark.parametrize("has_openmp", [True, False])
@pytest.mark.parametrize("threads", [1, 2, 5])
def test_pieces_cover_the_range_once(threads, has_openmp, monkeypatch):
    if not has_openmp:
        monkeypatch.setattr(parallel, "_team_starter", lambda _: 0)
    before = torch.get_num_threads()
    assert all(visit(count, threads) for count in (0, 1, 2, 17, 1000))
    assert torch.get_num_threads() == before


def test_callers_on_several_threads():
    with ThreadPoolExecutor(3) as callers:
        assert all(callers.map(visit, range(100, 130), [2] * 30))


def in_worker(_):
    return os.getpid(), visit(1000, 2)


def test_a_forked_worker_runs_after_its_parent_did():
    assert visit(1000, 2)
    options = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": 60}
    ((process, is_right),) = torch.utils.data.DataLoader([0], collate_fn=in_worker, **options)
    assert is_right
    assert process != os.getpid()


def test_own_threads_do_without_openmp_and_end_with_their_context(monkeypatch):
    monkeypatch.delattr(parallel, "_launch")
    with parallel.on_own_threads(3):
        assert cpu_threads() == 3
        assert visit(1000, cpu_threads())
    assert cpu_threads() == torch.get_num_threads()
