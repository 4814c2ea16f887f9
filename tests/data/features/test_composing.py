import json
import unicodedata

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from logs import assert_same_examples, read, write

import manyhot as mh

WORDS = st.lists(st.text("aZüéñếйάがパ한글東7", min_size=1, max_size=40), min_size=1, max_size=20)


@given(WORDS)
def test_a_file_has_the_same_ids_with_its_accents_stored_apart(tmp_path, words):
    def examples(form, spell):
        rows = [{"y": 1, "x": unicodedata.normalize(form, x), "n": 5} for x in words]
        return read(write(tmp_path / "log", spell(rows)), label="y", roles={"x": "id"})[1]

    for spell in (list, lambda rows: "\n".join(map(json.dumps, rows))):
        assert_same_examples(examples("NFC", list), examples("NFD", spell))


def test_a_request_joins_loose_accents_and_reads_wide_digits():
    plain = {"city": ["Zürich", "Bern"] * 20, "price": [12.5, 400.25] * 20}
    model = mh.Classifier().fit(plain, np.arange(40) % 2)
    typed = {"city": "Zu\u0308rich", "price": "\uff11\uff12\uff0e\uff15"}
    wanted = model.decision_function(plain)[:1]
    assert model.decision_function([typed]) == pytest.approx(wanted)
    assert model.decision_function({x: [typed[x]] for x in typed}) == pytest.approx(wanted)


def test_bytes_that_are_no_text_stay_apart():
    ids = [b"\xcc\x88\xfe", b"\xcc\x88\xff"]
    model = mh.Classifier().fit({"x": ids * 50}, [0, 1] * 50)
    assert model.predict({"x": ids}).tolist() == [0, 1]


TYPESET = {
    "'": "\u2019",
    '"': "\u201d",
    "-": "\u2013",
    "--": "\u2014",
    "...": "\u2026",
    " ": "\xa0",
}
PIECES = st.lists(st.sampled_from([*TYPESET, "a", "Zü", "€", "£", "7"]), max_size=12)


@given(st.lists(PIECES, min_size=1, max_size=8))
def test_typeset_punctuation_gives_the_ids_of_what_was_typed(tmp_path, values):
    def examples(spelling, as_file):
        words = ["x" + "".join(spelling.get(x, x) for x in pieces) for pieces in values]
        rows = [{"y": 1, "id": x, "n": x, "list": json.dumps(words)} for x in words]
        options = {"roles": {"id": "id", "n": "integer"}, "multi": {"list": "|"}}
        return read(write(tmp_path / "log", as_file(rows)), label="y", **options)[1]

    for as_file in (list, lambda rows: "\n".join(map(json.dumps, rows))):
        assert_same_examples(examples({}, list), examples(TYPESET, as_file))


def test_a_request_and_a_header_may_be_typeset():
    plain = {"buyer's": ["Joe's", "A - B"] * 20, "tags": [["it's"], ["x--y"]] * 20}
    model = mh.Classifier().fit(plain, np.arange(40) % 2)
    wanted = model.decision_function(plain)[:1]
    for name in ("buyer's", "buyer\u2019s"):
        row = {name: "Joe\u2019s", "tags": ["it\u2019s"]}
        assert model.decision_function([row]) == pytest.approx(wanted)


@pytest.mark.parametrize(
    "spelling", [{"-": "\u2212"}, {str(n): chr(0xFF10 + n) for n in range(10)}]
)
def test_a_column_of_numbers_in_other_characters_is_known_for_one(tmp_path, spelling):
    def examples(table):
        rows = [{"y": n % 2, "x": str(n / 4 - 20).translate(table)} for n in range(100)]
        return read(write(tmp_path / "log", rows), label="y")[1]

    assert_same_examples(examples({}), examples(str.maketrans(spelling)))
