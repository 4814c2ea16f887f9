import itertools
import threading
import time

import pytest

from manyhot.data.background import in_parallel, wait_for_earlier


def slowly(item):
    time.sleep(0.002 * (item % 3 == 0))
    return [item] * (item % 6)


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_results_come_in_order(threads):
    expected = [item for item in range(40) for _ in range(item % 6)]
    assert list(in_parallel(range(40), slowly, threads)) == expected


def test_the_earliest_error_is_raised_after_the_results_before_it():
    def expand(item):
        yield from slowly(item)
        if item >= 3:
            raise ValueError(item)

    results = in_parallel(range(9), expand, 4)
    assert list(itertools.islice(results, 6)) == [1, 2, 2, 3, 3, 3]
    with pytest.raises(ValueError, match="3"):
        next(results)


def test_an_item_can_wait_for_those_before_it():
    turns = []

    def expand(item):
        slowly(item)
        wait_for_earlier()
        turns.append(item)
        return []

    assert not list(in_parallel(range(20), expand, 4))
    assert turns == list(range(20))


def test_little_is_taken_ahead_and_the_threads_end_with_the_reader():
    before, items = set(threading.enumerate()), itertools.count()
    results = in_parallel(items, itertools.repeat, 3)
    next(results)
    workers = set(threading.enumerate()) - before
    results.close()
    for worker in workers:
        worker.join(10)
    assert len(workers) == 3 and not any(worker.is_alive() for worker in workers)
    assert next(items) <= 5
