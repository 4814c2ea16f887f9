from dataclasses import replace

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from logs import assert_same_examples, features, printed, read, refusal, write

from manyhot.data.cells import cells_of
from manyhot.data.formats import text
from manyhot.errors import InputError

reusing_folder = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
WORDS = st.text("abcxyzé_-7", min_size=1, max_size=80)
VALUES = st.sampled_from([1, 0.5, -2, 0.25, 1e-3])


def id_of(word):
    return int(cells_of([word], ["x"], "").ids("x")[0])


def expected(pairs, scale=1):
    return [(id_of(str(name)), pytest.approx(value * scale)) for name, value in pairs]


@reusing_folder
@given(
    st.lists(
        st.dictionaries(
            st.sampled_from(["user", "ad", "A", "a"]),
            st.tuples(st.sampled_from([1, 2]), st.lists(st.tuples(WORDS, VALUES), max_size=5)),
            min_size=1,
        ),
        min_size=1,
        max_size=6,
    ),
    st.sampled_from(["\n", "\r\n"]),
)
def test_vowpal_wabbit_lines_give_their_features(tmp_path, rows, ending):
    def namespace(name, scale, pairs):
        tokens = (word if value == 1 else f"{word}:{value}" for word, value in pairs)
        return f"|{name}{':2' * (scale == 2)} {' '.join(tokens)}"

    lines = ["1 " + " ".join(namespace(name, *rest) for name, rest in row.items()) for row in rows]
    schema, batch = read(write(tmp_path / "log", ending.join(lines)))
    assert len(batch) == len(rows)
    for number, row in enumerate(rows):
        for field, name in enumerate(schema.names):
            scale, pairs = row.get(name, (1, []))
            assert features(batch, number, field) == expected(pairs, scale)


@reusing_folder
@given(
    st.lists(
        st.lists(st.tuples(st.integers(0, 3), st.integers(0, 10**12), VALUES), min_size=1),
        min_size=1,
        max_size=6,
    )
)
def test_libsvm_libffm_and_slot_lines_give_their_features(tmp_path, rows):
    def read_as(form, first, token):
        lines = (" ".join([first, *(token.format(*entry) for entry in row)]) for row in rows)
        schema, batch = read(write(tmp_path / "log", "\n".join(lines)))
        assert (schema.layout.format, len(batch)) == (form, len(rows))
        return schema, batch

    _, svm = read_as("libsvm", "+1", "{1}:{2}")
    ffm_schema, ffm = read_as("libffm", "1", "{0}:{1}:{2}")
    slot_schema, slot = read_as("slot", "label:1", "{0}:{1}")
    for number, row in enumerate(rows):
        assert features(svm, number) == expected(entry[1:] for entry in row)
        for name in {entry[0] for entry in row}:
            own = [entry[1:] for entry in row if entry[0] == name]
            assert features(ffm, number, ffm_schema.names.index(str(name))) == expected(own)
            shared = expected((index, 1 / len(own)) for index, _ in own)
            assert features(slot, number, slot_schema.names.index(str(name))) == shared


def test_weights_tags_and_missing_labels(tmp_path):
    lines = "1 2.5 'one |a x\n-1 two|a y\nthree|a z\n1 |a x\n"
    batch = read(write(tmp_path / "log", lines))[1]
    assert batch.labels.tolist() == [1, 0, 0, 1]
    assert batch.weights.tolist() == [2.5, 1, 0, 1]


@pytest.mark.parametrize(
    ("line", "plain"),
    [
        ("id-7\t1 |a x", "1 |a x"),
        ("-1\t1 2 |a x", "1 2 |a x"),
        ("1\t|a x", "|a x"),
        ("1 |a x: 3 y:  -2", "1 |a x:3 y:-2"),
        ("1 |a x: red y", "1 |a x:red y"),
        ("1 |a y x:", "1 |a y x"),
        ("1 |a x:nan y z:-NaN", "1 |a y"),
        ("1 |a: 2 x", "1 |a x:2"),
        ("1 |a:nan x", "1 |a x"),
        ("1 |a:2 x:red y", "1 |a x:red y:2"),
        ("1 |a:0 x:red y", "1 |a x:red"),
        ("1 |a :red :3", "1 |a :red |a :3"),
        ("1e0 2e0 |a x", "1 2 |a x"),
    ],
)
def test_lines_that_vowpal_wabbit_reads_alike(tmp_path, line, plain):
    logs = (write(tmp_path / f"log{n}", f"{x}\n-1 |a z\n") for n, x in enumerate((plain, line)))
    assert_same_examples(*(read(log)[1] for log in logs))


def test_libsvm_takes_a_weight_after_the_label(tmp_path):
    schema, batch = read(write(tmp_path / "log", "0:2 9:1 38:1\n1 3:1\n1:0.5 qid:3 1:1\n"))
    plain = read(write(tmp_path / "plain", "0 9:1 38:1\n1 3:1\n1 1:1\n"))[1]
    assert (schema.layout.format, batch.weights.tolist()) == ("libsvm", [2, 1, 0.5])
    assert_same_examples(plain, replace(batch, weights=plain.weights))
    slots = write(tmp_path / "slots", "0:1 9:1\n0:0 9:2\n")
    assert read(slots, label="0")[0].layout.format == "slot"


def test_a_first_feature_is_never_taken_for_a_label_and_its_weight(tmp_path):
    log = write(tmp_path / "log", "0:2 9:1 38:1\n1:0.5 3:1\n" * 20)
    printed("train", log, "--out", tmp_path / "m")
    plain = write(tmp_path / "plain", "0 9:1 38:1\n0 3:1\n" * 20)
    assert printed("predict", tmp_path / "m", log) == printed("predict", tmp_path / "m", plain)
    bare = write(tmp_path / "bare", "9:1 38:1\n3:1\n")
    assert "no labels" in refusal("predict", tmp_path / "m", bare)


@pytest.mark.parametrize("rest", ["3:1", "0:3:1", "|a x"])
@pytest.mark.parametrize("before", [0, 2])
def test_several_labels_are_no_decimal(tmp_path, rest, before):
    path = write(tmp_path / "log", f"1 {rest}\n" * before + f"1,2 {rest}\n")
    with pytest.raises(InputError, match=f"record {before + 1}: .*several labels"):
        read(path, loss="squared")


def test_a_repeated_namespace_is_one_column_with_each_part_scaled(tmp_path):
    batch = read(write(tmp_path / "log", "1 |a:2 x |b y |a z:0.5\n"))[1]
    assert features(batch, 0, 0) == expected([("x", 2), ("z", 0.5)])


@pytest.mark.parametrize(
    ("usual", "late"),
    [
        ("1 |a x", "1 |b x |c x"),
        ("1 0:5:1", "1 1:5:1 2:5:1"),
        ("label:1 a:5", "label:1 b:5 c:5"),
    ],
)
def test_columns_that_first_show_late_are_kept_and_kept_apart(tmp_path, usual, late):
    schema, batch = read(write(tmp_path / "log", f"{usual}\n" * 1500 + late))
    others = features(batch, 1500, schema.names.index("all others"))
    assert len({id_ for id_, _ in others}) == 2


def test_large_and_non_finite_values_stay_tame(tmp_path):
    lines = "1 1:nan 2:inf 3:-1e300 4:77516 5:0 6:1e999\n0 1:1\n"
    batch = read(write(tmp_path / "log", lines), text={"format": "libsvm"})[1]
    assert np.abs(batch.values).max() == 4
    assert id_of("5") not in batch.ids


def test_comments_queries_and_blocks_change_nothing(tmp_path, monkeypatch):
    plain = read(write(tmp_path / "plain", "1 3:1 7:.5\n0 2:1e0\n" * 50))[1]
    monkeypatch.setattr(text, "BLOCK_BYTES", 61)
    dressed = "# by sklearn\r\n" + "1 qid:4 3:1\t7:0.5 # note\r\n\r\n0 qid:5 2:1 \r\n" * 50
    assert_same_examples(plain, read(write(tmp_path / "log", dressed))[1])


@pytest.mark.parametrize(
    ("first", "bad"),
    [
        ("1 3:1", "0 3:x"),
        ("1 3:1", "0 3"),
        ("1 3:1", "0 3:"),
        ("1 0:3:1", "0 3:1"),
        ("1 |a x", "0 x y"),
        ("1 |a x", "0 |a:big x"),
        ("label:1 a:2", "label:0 a"),
    ],
)
def test_a_malformed_line_is_quoted_with_its_number(tmp_path, first, bad):
    with pytest.raises(InputError, match=r"record 3: not \w+ text") as caught:
        read(write(tmp_path / "log", f"{first}\r\n\r\n{bad}\r\n{first}"))
    assert bad in str(caught.value)


@pytest.mark.parametrize("form", ["vw", "libsvm", "libffm", "slot"])
@settings(reusing_folder, max_examples=200)
@given(
    noise=st.lists(
        st.sampled_from(
            [*"011:::||   \n\n\r#'.e-aé\0\t", "label:1", "\n1 ", "qid", " 2:3", "|" * 70]
        )
    )
)
def test_fuzz_reads_or_refuses(tmp_path, form, noise):
    first = {"vw": "1 |a x", "libsvm": "1 1:1", "libffm": "1 1:1:1", "slot": "label:1 1:1"}[form]
    path = write(tmp_path / "log", first + "".join(noise))
    try:
        batch = read(path, text={"format": form})[1]
    except InputError as error:
        assert str(path) in str(error)
    else:
        assert np.isfinite(batch.values).all()
        assert batch.offsets[-1] == len(batch.ids)


@pytest.mark.parametrize(
    "lines",
    [
        "1:2:0.4 | a c\n3:0.5:0.2 | b d\n",
        "1:-1:1 'tag|user a\n",
        "shared |user a\n|action x\n0:1.0:0.5 |action y\n\n",
    ],
)
def test_bandit_lines_are_named_as_what_they_are(tmp_path, lines):
    error = refusal("train", write(tmp_path / "log", lines), "--out", tmp_path / "m")
    assert "contextual bandits" in error
