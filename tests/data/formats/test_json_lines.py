import gzip
import json
import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from logs import (
    as_json,
    assert_same_examples,
    click_rows,
    predictions,
    printed,
    read,
    refusal,
    write,
)

import manyhot as mh
from manyhot.data.formats import json_lines, text
from manyhot.data.log import Log
from manyhot.data.selection import Selection
from manyhot.data.spelling.python import cell_text
from manyhot.errors import InputError

ROWS = click_rows(300)
reusing_folder = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


def lines(rows, **style):
    return "".join(json.dumps(row, **style) + "\n" for row in rows)


SAME_AS_CSV = {
    "python": lines(ROWS),
    "compact": lines(ROWS, separators=",:", ensure_ascii=False),
    "pandas": pd.DataFrame(ROWS).to_json(orient="records", lines=True),
    "windows": "\ufeff" + lines(ROWS).replace("\n", "\r\n\r\n").strip(),
    "no nulls": lines(ROWS[:1] + [{k: v for k, v in x.items() if v != ""} for x in ROWS[1:]]),
    "other order": lines(ROWS[:1] + [dict(reversed(row.items())) for row in ROWS[1:]]),
    "strings": lines([{key: str(value) for key, value in row.items()} for row in ROWS]),
    "booleans": lines([row | {"click": bool(row["click"])} for row in ROWS]),
    "gzip": gzip.compress(lines(ROWS).encode()),
}


@pytest.mark.parametrize("form", SAME_AS_CSV)
def test_lines_give_the_examples_of_a_csv(tmp_path, monkeypatch, form):
    monkeypatch.setattr(text, "BLOCK_BYTES", 4096)
    logs = write(tmp_path / "csv", ROWS), write(tmp_path / "log", SAME_AS_CSV[form])
    assert_same_examples(*(read(log, label="click")[1] for log in logs))


TEXTS = st.text('a é"\\/:|,{]\n\t\b\f😀', max_size=40)
SINGLES = (
    st.none() | st.booleans() | st.integers() | TEXTS | st.sampled_from([0.5, np.nan, -np.inf])
)
VALUES = SINGLES | st.lists(SINGLES, max_size=4) | st.dictionaries(TEXTS, SINGLES, max_size=4)
ANY = st.recursive(SINGLES, lambda x: st.lists(x) | st.dictionaries(TEXTS, x), max_leaves=5)


@reusing_folder
@given(st.lists(st.tuples(VALUES, ANY, VALUES), min_size=1, max_size=5), st.booleans())
def test_a_cell_is_that_of_its_value_in_python(tmp_path, rows, is_ascii):
    objects = [{"é": first, "other": other, "in": {"z": last}} for first, other, last in rows]
    path = write(tmp_path / "log", lines(objects, ensure_ascii=is_ascii))
    selection = Selection("y", None, ["é", "in.z"], labelled=False, ignored=["other"])
    blocks = Log([path], threads=1).blocks(selection)
    found = [(x.cell(row, "é"), x.cell(row, "in.z")) for x in blocks for row in range(len(x))]
    assert found == [(cell_text(first), cell_text(last)) for first, _, last in rows]


def test_records_are_columns_and_maps_are_weighted_names(tmp_path):
    rows = [
        {
            "click": row["click"],
            "user": {"id": row["user"], "on": {"site": row["site"]}} if number % 7 else None,
            "seen": [f"i{n}" for n in range(row["visits"] % 4)],
            "tags": {f"t {n}": n / 4 for n in range(row["visits"] % 3, row["visits"] % 5)},
        }
        for number, row in enumerate(ROWS)
    ]
    log, model = write(tmp_path / "log", lines(rows)), tmp_path / "m"
    roles = {x.name: x.role for x in read(log, label="click")[0].columns}
    assert roles == {
        "user.id": "integer",
        "user.on.site": "id",
        "seen": "multi",
        "tags": "weighted",
    }
    printed("train", log, "--label", "click", "--out", model)
    scores = predictions(model, log)
    np.testing.assert_allclose(
        mh.Classifier.load(model).predict_proba(rows)[:, 1], scores, atol=1e-5
    )
    assert predictions(model, write(tmp_path / "one", lines(rows[:1]))) == scores[0]


def test_a_key_may_show_late_and_may_then_be_left_out(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "BLOCK_BYTES", 1024)
    monkeypatch.setattr(json_lines, "SURVEYED_BYTES", 8192)
    rows = [{"y": n % 2, "a": "k"} | ({"b": f"v{n % 2}"} if n > 100 else {}) for n in range(900)]
    log, model = write(tmp_path / "log", lines([*rows, rows[0] | {"c": 1}])), tmp_path / "m"
    assert as_json("train", log, "--label", "y", "--out", model)["unused_columns"] == ["c"]
    scores = predictions(model, log)
    assert scores[-2] > 0.9
    assert predictions(model, write(tmp_path / "one", '{"a": "k"}')) == scores[0]
    assert mh.Classifier.load(model).predict_proba([{"a": "k"}])[:, 1] == pytest.approx(
        scores[0], abs=1e-5
    )
    assert "no column 'a'" in refusal("predict", model, write(tmp_path / "one", '{"b": "v1"}'))


def test_a_model_reads_json_and_csv_whichever_it_was_trained_on(tmp_path):
    logs = write(tmp_path / "csv", ROWS), write(tmp_path / "json", lines(ROWS))
    for log in logs:
        printed("train", log, "--label", "click", "--out", model := log.with_suffix(".model"))
        assert printed("predict", model, logs[0]) == printed("predict", model, logs[1])


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        ('{"y": 1, "x": "a', "not a whole JSON object"),
        ('{"y": 1, "x": a}', "not a whole JSON object"),
        ('{"y": 1 "x": 2}', "not a whole JSON object"),
        ('{"y": 1, "x": 2}{"y": 0, "x": 3}', "not a whole JSON object"),
        ("[1, 2]", "not a whole JSON object"),
        ('{"y": 1, "x": [{"a": 1}]}', "'x' holds records within a list"),
        ('{"y": 1, "x": 2, "r": 5}', "other lines have an object"),
        ('{"y": 7, "x": 2}', "not a label"),
    ],
)
def test_a_bad_line_is_named_or_skipped(tmp_path, bad, words):
    good = '{"y": 0, "x": 1, "r": {"a": "b"}}'
    path = write(tmp_path / "log", f"{good}\n\n{bad}\n{good}\n")
    with pytest.raises(InputError, match=f"record 3: .*{words}"):
        read(path, label="y")
    assert len(read(path, text={"max_bad_rows": 1}, label="y")[1]) == 2


@pytest.mark.parametrize("content", [json.dumps(ROWS), json.dumps(ROWS[0], indent=2)])
def test_one_document_is_refused_by_name(tmp_path, content):
    with pytest.raises(InputError, match="one JSON document"):
        read(write(tmp_path / "log", content), label="click")


def test_ever_new_keys_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(json_lines, "_MOST_EFFORT", 10_000)
    with pytest.raises(InputError, match="ever new keys"):
        read(write(tmp_path / "log", lines({"y": 1, f"k{n}": 1} for n in range(99))), label="y")


@settings(reusing_folder, max_examples=300)
@given(st.lists(st.sampled_from([*'{{}}[]"":,,\\\n u1-', '"x":', '"r":', '\n{"y":1,', "\\ud800"])))
def test_fuzz_reads_or_refuses(tmp_path, noise):
    path = write(tmp_path / "log", '{"y":0,"x":[1],"r":{"x":"a"}}\n{"y":1,' + "".join(noise))
    try:
        batch = read(path, text={"max_bad_rows": 2}, label="y")[1]
    except InputError as error:
        assert str(path) in str(error)
    else:
        assert batch.offsets[-1] == len(batch.ids)


@given(
    st.lists(st.lists(st.sampled_from([*'a\\u"é😀', "\ud83d", "\ude00"]), min_size=1), min_size=1)
)
def test_half_a_character_is_replaced_and_takes_nothing_with_it(tmp_path, texts):
    lines = [json.dumps({"y": 1, "x": "".join(text)}) + "\n" for text in texts]
    wanted = [re.sub("[\ud800-\udfff]", "\ufffd", json.loads(line)["x"]) for line in lines]
    (cells,) = Log([write(tmp_path / "log", "".join(lines))]).blocks(Selection("y", None))
    assert cells.texts(slice(None), "x") == wanted
