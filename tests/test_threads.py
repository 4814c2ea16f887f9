import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from manyhot import threads
from manyhot.threads import starting_patient_threads


@pytest.mark.skipif(not hasattr(os, "SCHED_BATCH"), reason="only Linux has this policy")
def test_only_the_threads_started_inside_are_patient():
    before = os.sched_getscheduler(0)
    with ThreadPoolExecutor(1) as pool:
        with starting_patient_threads():
            pool.submit(int).result()
        inside = pool.submit(os.sched_getscheduler, 0).result()
    assert inside == (os.SCHED_BATCH if before == os.SCHED_OTHER else before)
    assert os.sched_getscheduler(0) == before


@pytest.mark.parametrize(
    ("listed", "files", "quota"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000"}, 64),
        ("0::/a/b", {"a/b/cpu.max": "250000 100000"}, 3),
        ("0::/a/b", {"a/b/cpu.max": "800000 100000", "a/cpu.max": "50000 100000"}, 1),
        ("0::/seen/from/outside", {"cpu.max": "400000 100000"}, 4),
        ("3:cpu:/a", {"cpu/a/cpu.cfs_quota_us": "-1", "cpu/a/cpu.cfs_period_us": "100"}, 64),
        ("3:cpu:/a", {"cpu/a/cpu.cfs_quota_us": "200", "cpu/a/cpu.cfs_period_us": "100"}, 2),
    ],
)
@pytest.mark.parametrize("affinity", [1, 5, 64])
def test_usable_cores_respect_affinity_and_quotas(
    tmp_path, monkeypatch, listed, files, quota, affinity
):
    for name, text in {"own": f"2:memory:/m\n{listed}\n", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(threads, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(threads, "_CGROUPS", tmp_path)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(affinity))
    monkeypatch.setattr(threads, "_cores_by_quota", threads._cores_by_quota.__wrapped__)
    assert threads.usable_cores() == min(affinity, quota)
