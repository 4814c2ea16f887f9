"""Lists of dicts that exceed the workspace."""

import numpy as np
import pytest

import manyhot as mh
from manyhot.serving.requests import RequestReader


def test_a_long_list_is_read_quickly_but_for_its_odd_blocks(monkeypatch):
    rows = [{"user": f"u{i % 50}", "size": i % 7} for i in range(40_000)]
    model = mh.Classifier().fit(rows[:700], [i % 50 < 20 for i in range(700)])
    slow_starts = []
    read_slowly = RequestReader._read_slowly
    monkeypatch.setattr(
        RequestReader, "_read_slowly", lambda *x: slow_starts.append(x[2]) or read_slowly(*x)
    )
    rows[5000] = {"USER": rows[5000]["user"], "size": rows[5000]["size"]}
    expected = np.resize(model.decision_function(rows[:350]), len(rows))
    assert np.array_equal(model.decision_function(rows), expected)
    assert slow_starts == [4096]

    rows[33_000] = {"size": 1}
    with pytest.raises(ValueError, match=r"row 33,?001 "):
        model.decision_function(rows)
