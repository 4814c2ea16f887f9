import os
from concurrent.futures import ThreadPoolExecutor

import pytest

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
