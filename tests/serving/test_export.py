from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from logs import as_json, click_rows, predictions, printed, read, refusal, write

import manyhot as mh
from manyhot.table.serving import ServingTable, as_floats

KEYS = st.tuples(st.integers(0, 3), st.integers(-(2**63), 2**63 - 1) | st.integers(0, 3))


@given(st.sets(KEYS), st.lists(KEYS))
def test_a_serving_table_is_a_dict(held, asked):
    def arrays(keys):
        return np.array([k[0] for k in keys], np.int32), np.array([k[1] for k in keys], np.int64)

    weights = {key: number for number, key in enumerate(held)}
    fields, ids = arrays(weights)
    part = {"field": fields, "id": ids, "weight": np.arange(len(held))[:, None]}
    table, asked = ServingTable.build([part], 1), [*asked, *held]
    found = [None if row < 0 else table.rows[row, 0] for row in table.find(*arrays(asked))]
    assert found == [*map(weights.get, asked)]


@pytest.mark.parametrize("kind", ["linear", "deepfm"])
def test_an_export_predicts_as_its_model(tmp_path, log, next_log, kind):
    model = tmp_path / "model"
    as_json("train", log, "--label", "click", "--model", kind, "--epochs", 1, "--out", model)
    wanted = predictions(model, next_log)
    types = ("full", (), 1e-6), ("half", ("--float16",), 2e-3), ("bytes", ("--int8",), 5e-3)
    for name, options, tolerance in types:
        printed("export", model, "--out", tmp_path / name, *options)
        assert predictions(tmp_path / name, next_log) == pytest.approx(wanted, abs=tolerance)
        served = mh.Classifier.load(tmp_path / name).predict_proba(click_rows(20, seed=1))[:, 1]
        assert served == pytest.approx(wanted[:20], abs=tolerance)
        assert "exported in " in printed("inspect", tmp_path / name)


def test_int8_rounds_each_row_by_its_own_size():
    rows = np.random.default_rng(0).normal(size=(5, 8)) * [[0], [1e-9], [1e-2], [1], [1e4]]
    table = ServingTable.build(
        [{"field": np.zeros(5, "i4"), "id": np.arange(5), "weight": rows}], 8
    )
    small = table.in_int8()
    assert small.rows.nbytes == 5 * 10
    half_step = np.abs(table.rows).max(1, keepdims=True) / 250 + 1e-7
    assert (np.abs(as_floats(small.rows) - table.rows) <= half_step).all()


def test_an_export_is_small_and_mapped(tmp_path):
    rows = [row | {"request": f"r{n % 15_000}"} for n, row in enumerate(click_rows(20_000))]
    options = "--label", "click", "--l1", 0.3, "--out", tmp_path / "model"
    trained = as_json("train", write(tmp_path / "log", rows), *options)
    exported = as_json("export", tmp_path / "model", "--out", tmp_path / "out")
    # A column with few zeros keeps them, to tell them from values never seen.
    assert trained["nonzero_weights"] <= exported["ids"] < trained["nonzero_weights"] + 100
    assert exported["ids"] < trained["ids"]
    assert sum(path.stat().st_size for path in (tmp_path / "out").iterdir()) < 24 * exported["ids"]
    served = mh.Classifier.load(tmp_path / "out")
    assert str(tmp_path / "out") in Path("/proc/self/maps").read_text()
    before = served.predict_proba(rows[:5])
    printed("export", tmp_path / "model", "--out", tmp_path / "out", "--float16", "--overwrite")
    assert (served.predict_proba(rows[:5]) == before).all()


def test_an_export_neither_trains_nor_replaces_its_model(tmp_path, model, log):
    printed("export", model, "--out", tmp_path / "out")
    message = refusal("train", log, "--from", tmp_path / "out", "--out", tmp_path / "next")
    assert "is an export" in message
    assert "optimizer state" in message
    assert "--overwrite" in refusal("export", model, "--out", tmp_path / "out")
    assert "the model itself" in refusal("export", model, "--out", model, "--overwrite")


def test_the_documented_hashes_give_the_features_of_every_documented_role(tmp_path):
    page = Path(__file__).parents[2] / "docs" / "exports.md"
    documented = {}
    exec(page.read_text().split("```python\n")[1].partition("```")[0], documented)
    text_id, range_id, combine = map(documented.get, ("text_id", "range_id", "combine"))
    row = {"y": 1, "a": "café", "b": -3, "c": 19.99, "d": "a-rather-long-name|7"}
    rows = [row | {"at": "1971-03-02 05:00"}, row | {"y": 0, "at": "1975-01-01 00:00"}]
    roles = {"a": "id", "b": "integer", "c": "amount", "at": "time"}
    log = write(tmp_path / "log.csv", rows)
    schema, batch = read(log, label="y", roles=roles, multi={"d": "|"}, cross=["a:d"])
    assert [(x.bits, x.has_months) for x in schema.columns] == [(0, False)] * 4 + [(0, True)]
    days = 365 + 31 + 28 + 1
    clock = (days * 24 + 5) % 168, 5, days % 7, 2, 1
    listed = text_id("a-rather-long-name"), text_id("7")
    wanted = [text_id("café"), text_id("-3"), range_id(-3, 0)]
    wanted += [range_id(19.99, bits) for bits in (1, 4, 0)]
    wanted += [*listed, *(combine(part << 32, value) for part, value in enumerate(clock, 1))]
    wanted += [combine(combine(0, text_id("café")), id_) for id_ in listed]
    assert batch.slice(0, 1).ids.view(np.uint64).tolist() == wanted
