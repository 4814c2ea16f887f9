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


def test_so_has_a_request_and_wide_digits_are_a_number():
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
