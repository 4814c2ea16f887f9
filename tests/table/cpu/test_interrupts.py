"""Ctrl-C may come at any line, and a notebook or a last save then goes on with the table."""

import itertools
import signal
import sys

import numpy as np
import pytest

from manyhot.table.cpu.table import Table

KNOWN, EVERY = np.arange(100), np.arange(300)


def keys(ids):
    return np.zeros(len(ids), np.int32), ids


def new_table(ids):
    table = Table({"weight": 3}, init_std=1.0)
    table.insert(*keys(ids))
    return table


def weights(table, ids):
    rows = table.insert(*keys(ids))
    return table.rows[rows, table.columns["weight"]]


def is_interrupted(change, table, line):
    """Run the change, with Ctrl-C at this line of those that it runs in the table's code."""
    lines = itertools.count()

    def trace(frame, event, _):
        if event == "line" and next(lines) == line:
            signal.raise_signal(signal.SIGINT)
        return trace if frame.f_globals["__name__"].startswith("manyhot.table") else None

    sys.settrace(trace)
    try:
        change(table)
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    return False


@pytest.fixture(autouse=True)
def usual_handler():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


CHANGES = {
    "new state": lambda table: table.change_columns({"weight": 3, "sum": 3}, {"sum": 0.1}),
    "new IDs": lambda table: table.insert(*keys(EVERY)),
    "more room": lambda table: table.reserve(5000),
    "removal": lambda table: table.remove(*keys(KNOWN[:60])),
}


@pytest.mark.parametrize("name", CHANGES)
def test_an_interrupted_change_leaves_every_row_as_it_should_be(name):
    expected = weights(new_table(EVERY), EVERY)
    for line in itertools.count():
        table = new_table(KNOWN)
        was_interrupted = is_interrupted(CHANGES[name], table, line)
        np.testing.assert_array_equal(weights(table, EVERY), expected)
        assert len(table) == len(EVERY)
        if not was_interrupted:
            break
    assert line > 10
