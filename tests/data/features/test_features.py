import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from logs import assert_same_examples, features, read, write

from manyhot.data.cells import cells_of
from manyhot.errors import InputError

MASK = 2**64 - 1


def mix(x):
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & MASK
    x = (x ^ x >> 27) * 0x94D049BB133111EB & MASK
    return x ^ x >> 31


def text_id(text):
    """The hash as the format defines it."""
    content = text.encode()
    state = (len(content) + 1) * 0x9E3779B97F4A7C15 & MASK
    for start in range(0, max(len(content), 1), 8):
        state = mix(state ^ int.from_bytes(content[start : start + 8], "little"))
    return state - (state >> 63 << 64)


def column(path, cells, **declared):
    return read(write(path, [{"y": 1, "x": cell} for cell in cells]), label="y", **declared)


@given(st.text("abc019é-_", max_size=40))
def test_an_id_is_the_hash_of_the_text(text):
    assert cells_of([text], ["x"], "").ids("x").tolist() == [text_id(text)]


def test_respellings_share_an_id_and_codes_do_not(tmp_path):
    cells = ["7", "7.0", " 7 ", "007", "7.5", "TRUE", "true", "", "9007199254740993"]
    batch = column(tmp_path / "log", cells, roles={"x": "id"})[1]
    spelled = ["7", "7", "7", "007", "7.5", "true", "true", "", "9007199254740993"]
    assert batch.ids.tolist() == [*map(text_id, spelled)]


@pytest.mark.parametrize(
    ("cells", "role"),
    [
        (["a", "b", "3"], "id"),
        (["1", "20", "", "NA", "300"], "integer"),
        (["1.5", "2.25", "", "7"], "amount"),
        (["68fd1e64", "12345e67", "05db9164", "80e26c9b", "fb936136"], "id"),
    ],
)
def test_roles_need_no_declaring(tmp_path, cells, role):
    assert column(tmp_path / "log", cells)[0].columns[0].role == role


def test_an_integer_is_an_id_and_a_range(tmp_path):
    batch = column(tmp_path / "log", [40, 41, 100, 2**64 + 40, 2**64 + 41])[1]
    exact, ranges = batch.ids.reshape(-1, 2).T
    assert len({*exact}) == 5
    assert ranges[0] == ranges[1] != ranges[2]


def test_amounts_that_are_not_finite_are_values_of_their_own(tmp_path):
    batch = column(tmp_path / "log", ["nan", "inf", "-inf", "1e999", 2.5], roles={"x": "amount"})[1]
    assert (batch.values == 1).all()
    assert len({features(batch, row)[0] for row in range(5)}) == 5


def test_many_values_share_a_weight_of_one(tmp_path):
    batch = column(tmp_path / "log", ["a| b||c|d", ""], multi={"x": "|"})[1]
    assert features(batch, 0) == [(text_id(word), 0.25) for word in "abcd"]
    assert features(batch, 1) == [(text_id(""), 1)]


@pytest.mark.parametrize("kind", [pa.list_, pa.large_list])
def test_a_parquet_list_equals_its_text(tmp_path, kind):
    lists = pa.array([[5, 2**62], [], None, [7]], kind(pa.int64()))
    pq.write_table(pa.table({"y": [1] * 4, "x": lists}), tmp_path / "lists")
    text = column(tmp_path / "log", [f"5|{2**62}", "", "", "7"], multi={"x": "|"})[1]
    assert_same_examples(text, read(tmp_path / "lists", label="y")[1])


@pytest.mark.parametrize("kind", ["int8", "uint32", "int64", "uint64"])
def test_parquet_integers_equal_their_text(tmp_path, kind):
    values = [np.iinfo(kind).min, np.iinfo(kind).max, 0, None, 9, 10, 100]
    pq.write_table(pa.table({"y": [1] * 7, "x": pa.array(values, kind)}), tmp_path / "typed")
    assert_same_examples(
        column(tmp_path / "log", values)[1], read(tmp_path / "typed", label="y")[1]
    )


def test_lists_of_decimals_of_any_length_are_read_by_place(tmp_path):
    table = pa.table({"y": [1, 0, 1], "x": [[0.5, 8.5], [8.5, 0.5, 2.5], [0.5]]})
    pq.write_table(table, tmp_path / "lists")
    schema, batch = read(tmp_path / "lists", label="y")
    assert schema.columns[0].role == "sizes"
    assert [len({*features(batch, 0)} & {*features(batch, row)}) for row in (1, 2)] == [0, 2]


def test_a_cross_has_each_combination(tmp_path):
    path = write(tmp_path / "log", "y,a,b\n1,p,q|r\n0,q,p\n1,p,r\n")
    batch = read(path, label="y", multi={"b": "|"}, cross=[["b", "a"]])[1]
    first, swapped, last = (features(batch, row, 2) for row in range(3))
    assert [value for _, value in first] == [0.5, 0.5]
    assert last == [(first[1][0], 1)]
    assert swapped[0][0] != first[0][0]


@pytest.mark.parametrize(
    ("content", "declared", "limit"),
    [
        (lambda: "y,x\n1," + "a" * (40 << 20), {}, "16 MiB"),
        (lambda: "1 |a " + "a" * (40 << 20), {"label": None}, "16 MiB"),
        (lambda: "y," + ",".join(map(str, range(100_001))) + "\n1\n", {}, "100,000"),
        (lambda: "y,x\n1," + "a|" * (2 << 20), {"multi": {"x": "|"}}, "1,048,576"),
        (lambda: "1 |a " + "a " * (2 << 20), {"label": None}, "1,048,576"),
    ],
)
def test_limits_are_stated(tmp_path, content, declared, limit):
    with pytest.raises(InputError, match=limit):
        read(write(tmp_path / "log", content()), **{"label": "y", **declared})


def test_a_row_below_the_limits_is_read_whole(tmp_path):
    batch = column(tmp_path / "log", ["|".join(map(str, range(500_000)))] * 3, multi={"x": "|"})[1]
    assert np.diff(batch.offsets).tolist() == [500_000] * 3
