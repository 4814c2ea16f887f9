"""A column's role follows from its real values, however and wherever they are written."""

import json
import os
import threading
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from logs import assert_same_examples, features, printed, read, refusal, write
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

import manyhot as mh
from manyhot.data.formats.source import LocalFile
from manyhot.data.inference import columns, look_ahead
from manyhot.data.log import Log
from manyhot.data.options import ColumnOptions

RANDOM = np.random.default_rng(0)
TIMES = [f"2024-01-{n % 28 + 1:02} {n % 24:02}:30:00" for n in range(200)]
PRICES = RANDOM.lognormal(3, 1, 200).round(4).tolist()
WORDS = [
    "red",
    "green",
    "blue",
    "large",
    "small",
    "shoe",
    "hat",
    "coat",
    "cheap",
    "new",
    "for",
    "with",
    "men",
    "kids",
]
QUERIES = [" ".join(RANDOM.choice(WORDS, RANDOM.integers(1, 6))) for _ in range(200)]
HISTORIES = [RANDOM.integers(100, 5000, RANDOM.integers(1, 9)).tolist() for _ in range(200)]
TAGS = [["café", "it's", "New York", "🙂", 'a"b', "x"][n % 5 :][: n % 3 + 1] for n in range(200)]


def read_column(path, cells, name="x", **options):
    schema, batch = read(write(path, [{"y": 1, name: x} for x in cells]), label="y", **options)
    return schema.columns[0], batch


def role_of(table):
    labels = np.arange(len(table)) % 2
    return mh.Classifier().fit(table, labels).summary_["columns"][0]["role"]


@pytest.mark.parametrize("filler", ["", "NA", "?", "n.a.", 0])
@pytest.mark.parametrize(
    ("cells", "role"),
    [
        (TIMES, "time"),
        (PRICES, "amount"),
        (QUERIES, "text"),
        ([*map(str, HISTORIES)], "multi"),
        ([str([x, x / 3, -x]) for x in PRICES], "vector"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_role_comes_from_the_first_real_values(tmp_path, filler, cells, role):
    if role == "vector" and filler in ("?", "n.a.", 0):
        filler = "None"
    assert read_column(tmp_path / "log", [filler] * 3000 + cells)[0].role == role


def test_a_pipe_is_searched_as_a_file_is_and_loses_no_row(tmp_path):
    rows = [{"y": 1, "pad": "p" * 100, "x": cell} for cell in [""] * 60_000 + TIMES]
    schema, batch = read(write(tmp_path / "log", rows), label="y")
    os.mkfifo(pipe := tmp_path / "pipe")
    writer = threading.Thread(target=write, args=(pipe, rows))
    writer.start()
    piped_schema, piped = read(pipe, label="y")
    writer.join()
    assert piped_schema == schema
    assert schema.columns[1].role == "time"
    assert_same_examples(batch, piped)


@pytest.mark.parametrize(
    "cells", [TIMES, [1.25, 1.5, 40.125], ["a|b", "[c, d]"], ["word", "13:45"], ["NA"]]
)
def test_past_the_search_each_cell_is_read_by_its_looks(tmp_path, monkeypatch, cells):
    monkeypatch.setattr(look_ahead, "_FAR", replace(look_ahead._FAR, rows=2000))
    # As in a long log, the times have their month and year.
    monkeypatch.setattr(columns, "spans_a_year", lambda *_: True)
    column, late = read_column(tmp_path / "late", [""] * 2000 + cells)
    assert column.role == "open"
    options = {"multi": {"x": "|"}} if cells[0] == "a|b" else {}
    early = read_column(tmp_path / "early", cells, **options)[1]
    assert_same_examples(replace(early, times=None), late.slice(2000, len(late)))


def test_the_features_do_not_depend_on_the_order(tmp_path):
    days = pd.date_range("2020-01-01", periods=20_000, freq="2h").astype(str)
    prices = np.sort(RANDOM.lognormal(3, 1, len(days))).round(5)
    rows = [{"y": 1, "at": at, "price": x} for at, x in zip(days, prices, strict=True)]
    in_order = read(write(tmp_path / "sorted", rows), label="y")[0]
    shuffled = read(write(tmp_path / "mixed", list(RANDOM.permutation(rows))), label="y")[0]
    assert in_order == shuffled


@pytest.mark.parametrize("suffix", ["csv", "csv.gz", "parquet"])
@pytest.mark.parametrize("order", ["rising", "falling", "mixed"])
@pytest.mark.parametrize(("days", "has_months"), [(200, False), (700, True)])
def test_a_long_log_has_months_only_if_it_spans_a_year(
    tmp_path, monkeypatch, suffix, order, days, has_months
):
    monkeypatch.setattr(look_ahead, "_FAR", replace(look_ahead._FAR, rows=50_000))
    seconds = np.linspace(0, days * 86_400, 300_000).astype("m8[s]")
    orders = {"rising": seconds, "falling": seconds[::-1], "mixed": RANDOM.permutation(seconds)}
    table = pd.DataFrame({"y": 1, "at": np.datetime64("2021-01-01") + orders[order]})
    path = tmp_path / f"log.{suffix}"
    if suffix == "parquet":
        table.to_parquet(path)
    else:
        table.to_csv(path, index=False)
    assert read(path, label="y")[0].columns[0].has_months == has_months


@pytest.mark.parametrize(("suffix", "openings"), [("csv", 1), ("parquet", 2)])
def test_one_look_serves_all_columns(tmp_path, monkeypatch, suffix, openings):
    rows = 200_000
    times = np.datetime64("2021-01-01") + np.arange(rows).astype("m8[m]")
    table = pd.DataFrame({"y": 1, "signup": times - np.timedelta64(9, "D"), "at": times})
    table["rising"] = np.arange(rows) + 0.5
    table["late"] = table["at"].where(table.index > rows - 500)
    table["user"] = RANDOM.integers(100, size=rows)
    path = tmp_path / f"log.{suffix}"
    table.to_parquet(path) if suffix == "parquet" else table.to_csv(path, index=False)
    opened, open_bytes = [], LocalFile.open_bytes
    monkeypatch.setattr(LocalFile, "open_bytes", lambda x: opened.append(x) or open_bytes(x))
    schema = columns.infer_schema(Log([path]), ColumnOptions(label="y"), "", with_clock=True)
    assert [x.role for x in schema.columns] == ["time", "time", "amount", "time", "integer"]
    assert (schema.clock.name, len(opened)) == ("at", openings)


@pytest.mark.parametrize("count", [2, 6, 300])
@pytest.mark.parametrize("order", [np.sort, np.asarray])
def test_decimals_that_repeat_are_ids_too(count, order):
    random = np.random.default_rng(count)
    picks = order(random.integers(count, size=12_000))
    codes, labels = 250 + (picks + 0.5) / 100, picks % 2
    model = mh.Classifier().fit({"x": codes}, labels)
    assert model.summary_["columns"][0]["with_ids"]
    # A file may spell them with more zeros.
    spelled = [f"{code:.4f}" for code in codes]
    assert roc_auc_score(labels, model.decision_function({"x": spelled})) > 0.99


@pytest.mark.parametrize(
    "amounts",
    [
        np.where(RANDOM.random(12_000) < 0.95, 0, RANDOM.lognormal(size=12_000).round(4)),
        RANDOM.lognormal(size=4000).round(4).repeat(3),
        RANDOM.integers(20, size=12_000) / 7,
    ],
    ids=["mostly 0", "in short runs", "computed"],
)
def test_other_decimals_are_not(tmp_path, amounts):
    assert not read_column(tmp_path / "log", amounts)[0].with_ids


@pytest.mark.parametrize("run", [1, 10, 100])
@pytest.mark.parametrize(("different", "role"), [(40, "id"), (3000, "text")])
def test_texts_are_judged_alike_in_runs_of_any_length(tmp_path, run, different, role):
    texts = np.array([" ".join(RANDOM.choice(WORDS, 4)) for _ in range(different)])
    assert (
        read_column(tmp_path / "log", RANDOM.choice(texts, 30_000 // run).repeat(run))[0].role
        == role
    )


def test_a_column_that_only_labelled_rows_fill_is_left_out(tmp_path):
    rows = [{"y": n % 2, "item": n % 7, "chance": 0.5} for n in range(300)]
    rows = [row if n % 3 == 0 else row | {"y": "", "chance": ""} for n, row in enumerate(rows)]
    schema = read(log := write(tmp_path / "log", rows), label="y")[0]
    assert (schema.names, schema.dropped) == (["item"], ("chance",))
    assert read(log, label="y", roles={"chance": "amount"})[0].names == ["item", "chance"]


def test_a_stray_time_gives_a_short_log_no_months(tmp_path):
    assert not read_column(tmp_path / "log", ["1970-01-01 00:00:00", *TIMES])[0].has_months


def test_the_words_for_a_missing_number_are_an_empty_cell(tmp_path):
    for real in (1.5, 7, TIMES[0]):
        batch = read_column(tmp_path / "log", ["", "NA", "NaN", "null", "\\N", real])[1]
        assert len({tuple(features(batch, row)) for row in range(5)}) == 1
    countries = read_column(tmp_path / "log", ["", "NA", "DE", "FR"])[1]
    assert features(countries, 0) != features(countries, 1)


@pytest.mark.parametrize(
    "spell",
    [
        str,
        json.dumps,
        lambda values: str(tuple(values)),
        lambda values: str(np.array(values)),
        lambda values: str(list(np.array(values))),
        lambda values: f"[{', '.join(map(str, values))}]",
        lambda values: "{" + ",".join(json.dumps(x, ensure_ascii=False) for x in values) + "}",
    ],
)
@pytest.mark.parametrize("lists", [HISTORIES, TAGS], ids=["numbers", "words"])
def test_lists_in_brackets_are_found_unasked(tmp_path, spell, lists):
    bars = ["|".join(map(str, values)) for values in lists]
    wanted = read_column(tmp_path / "bars", bars, multi={"x": "|"})[1]
    assert_same_examples(wanted, read_column(tmp_path / "log", [*map(spell, lists)])[1])


@pytest.mark.parametrize("separator", ["|", ";", ",", ", ", " ", "^", "\x02"])
@pytest.mark.parametrize("prefix", ["", "i"])
def test_lists_with_a_separator_are_found_unasked(tmp_path, separator, prefix):
    lists = [[f"{prefix}{x}" for x in values] for values in HISTORIES]
    wanted = read_column(tmp_path / "bars", [*map("|".join, lists)], multi={"x": "|"})[1]
    assert_same_examples(wanted, read_column(tmp_path / "log", [*map(separator.join, lists)])[1])


@pytest.mark.parametrize("separator", "|,; ")
@pytest.mark.parametrize("prefix", ["", "i"])
@pytest.mark.parametrize("start", [[], [""] * 2000], ids=["single", "empty"])
def test_lists_that_start_with_one_value_each_are_found(tmp_path, separator, prefix, start):
    singles = [f"{prefix}{items[0]}" for items in HISTORIES] * 10
    lists = [separator.join(f"{prefix}{item}" for item in items) for items in HISTORIES] * 10
    column = read_column(tmp_path / "log", start + singles + lists)[0]
    assert (column.role, column.separator) == ("multi", separator)


@pytest.mark.parametrize("later", ["{},000,000", "{},5", "US|{}", "New York {}"])
def test_later_marks_alone_make_no_list(tmp_path, later):
    cells = [*range(2000), *map(later.format, range(1, 900))]
    assert read_column(tmp_path / "log", cells)[0].role == "integer"


def test_the_summary_shows_a_list(tmp_path):
    rows = [{"y": n % 2, "x": "|".join(map(str, own))} for n, own in enumerate(HISTORIES)]
    shown = printed("train", write(tmp_path / "log", rows), "--label", "y", "--out", tmp_path / "m")
    assert "many IDs, split at '|'" in shown


@pytest.mark.parametrize(
    "spell",
    [
        lambda n: f"auth0|{n}",
        lambda n: f"{n % 7}|{n % 11}",
        lambda n: f"US|state{n % 9}|city{n % 31}",
        lambda n: f"({n}, {n + 1}]",
        lambda n: f"{{{n:08X}-AAAA}}",
        lambda n: f"SW{n} {n % 9}AA",
        lambda n: ["Not in universe", "Married, spouse present", "Never married"][n % 3],
    ],
)
def test_keys_and_categories_stay_ids(tmp_path, spell):
    assert read_column(tmp_path / "log", [*map(spell, range(300))])[0].role == "id"


def test_a_duration_is_its_seconds_and_a_code_is_none(tmp_path):
    cells = [90, "PT1M30S", "P0DT0H1M30S", "0:01:30", "0 days 00:01:30", "P1M", "PT", "P1DX", "P90"]
    batch = read_column(tmp_path / "log", cells, roles={"x": "integer"})[1]
    found = [features(batch, row) for row in range(len(cells))]
    assert found[:5] == [found[0]] * 5
    assert [*map(len, found[5:])] == [1] * 4


def test_named_values_are_found_unasked(tmp_path):
    assert read_column(tmp_path / "log", ["a:0.5 b:2", "c:1"])[0].role == "weighted"


@pytest.mark.parametrize("separator", ["|", ",", "; "])
def test_named_values_may_have_another_separator(tmp_path, separator):
    def cells(separator, amount):
        return [separator.join(f"i{x}:{amount}" for x in values) for values in HISTORIES]

    for amount, options in ((0.5, {}), (2, {"roles": {"x": "weighted"}})):
        wanted = read_column(tmp_path / "spaces", cells(" ", amount), **options)[1]
        found = read_column(tmp_path / "log", cells(separator, amount), **options)[1]
        assert_same_examples(wanted, found)
    assert read_column(tmp_path / "log", cells(separator, 2))[0].role == "multi"


def test_a_percentage_is_its_share(tmp_path):
    column, found = read_column(tmp_path / "log", ["12.5%", "100%", "-3 %", "0%", "40%", "x%"])
    assert column.role == "amount"
    assert_same_examples(found, read_column(tmp_path / "log", [0.125, 1, -0.03, 0, 0.4, "x%"])[1])


@pytest.mark.parametrize("trained_on", [[True, False], [1, 0]])
def test_a_flag_is_the_same_as_a_word_and_as_a_number(trained_on):
    model = mh.Classifier().fit({"x": trained_on * 20}, [1, 0] * 20)
    wanted = model.decision_function({"x": trained_on})
    for flags in ([True, False], [1, 0], [1.0, 0.0], ["TRUE", "False"]):
        assert model.decision_function({"x": flags}) == pytest.approx(wanted)
        assert model.decision_function([{"x": x} for x in flags]) == pytest.approx(wanted)


def padded(values):
    return values + [0] * (8 - len(values))


@pytest.mark.parametrize(
    ("lists", "role"),
    [
        (np.eye(6, dtype=np.float32)[RANDOM.integers(6, size=300)], "vector"),
        (np.eye(40, dtype=np.int8)[RANDOM.integers(40, size=300)], "vector"),
        (RANDOM.poisson(4, (300, 3)), "vector"),
        (RANDOM.geometric(0.02, (300, 13)) - 1, "vector"),
        (RANDOM.poisson([50, 5, 500], (300, 3)), "vector"),
        (RANDOM.integers(-128, 128, (300, 16)), "vector"),
        (RANDOM.integers(30, size=(300, 5)), "multi"),
        (np.arange(60).reshape(20, 3) % 20 + [0, 100, 200], "multi"),
        (np.sort(RANDOM.integers(1000, size=(300, 5))), "multi"),
        (RANDOM.integers(-(2**62), 2**62, (300, 5)), "multi"),
        (np.array([*map(padded, HISTORIES)]), "multi"),
    ],
)
def test_lists_of_one_length_are_vectors_unless_they_hold_ids(tmp_path, lists, role):
    kind = pa.list_(pa.from_numpy_dtype(lists.dtype), lists.shape[1])
    assert role_of(pa.table({"x": pa.array(lists.tolist(), kind)})) == role
    lines = [f"label:1 {' '.join(f'x:{value}' for value in row)}\n" for row in lists.tolist()]
    assert read(write(tmp_path / "slots", "".join(lines)))[0].columns[0].role == role


def test_a_vectors_numbers_are_used_as_numbers(tmp_path):
    vectors = RANDOM.normal(5, [*range(1, 21)], (500, 20)).round(7)
    column, batch = read_column(tmp_path / "log", [" ".join(map(str, row)) for row in vectors])
    values = batch.values.reshape(vectors.shape)
    assert values == pytest.approx((vectors - column.centres) / column.scales, abs=1e-4)
    assert np.square(values).sum(1).mean() == pytest.approx(1, abs=0.05)


def test_a_single_number_can_be_a_vector(tmp_path):
    batch = read_column(tmp_path / "log", [1, 2, 3, 6], roles={"x": "vector"})[1]
    assert batch.values / batch.values[2] == pytest.approx([-3, -1, 1, 7])


@pytest.mark.parametrize(
    ("cell", "words"),
    [("0.5|1.5", "same length, 3"), ("1|2|3|4", "same length, 3"), ("1|x|3", "finite numbers")],
)
def test_a_faulty_vector_is_named(tmp_path, cell, words):
    cells = [f"{x}|{-x}|0.5" for x in PRICES]
    rows = [{"y": n % 2, "v": x} for n, x in enumerate([*cells[:50], cell, *cells[50:]])]
    error = refusal("train", write(tmp_path / "log", rows), "--label", "y", "--out", tmp_path / "m")
    assert f"record 52: column 'v' holds '{cell}'" in error
    assert words in error


@pytest.mark.parametrize(
    ("cells", "options", "cure"),
    [
        (PRICES, {"roles": {"x": "weighted"}}, "amount"),
        ([f"{x} {-x}" for x in PRICES], {"roles": {"x": "weighted"}}, "vector"),
        ([f"{x};{-x}" for x in PRICES], {"multi": {"x": ";"}}, "vector"),
    ],
)
def test_decimals_are_never_taken_for_names(tmp_path, cells, options, cure):
    with pytest.raises(ValueError, match=f"role {cure}"):
        read_column(tmp_path / "log", cells, **options)


def test_text_is_its_words_and_their_pairs(tmp_path):
    cells = ["Don't buy CAFÉ-crème!", "dont  buy, cafe creme", "buy dont", "東京タワー", "京タ", ""]
    batch = read_column(tmp_path / "log", cells, roles={"x": "text"})[1]
    ids = [{id_ for id_, _ in features(batch, row)} for row in range(len(cells))]
    assert features(batch, 0) == features(batch, 1)
    assert [*map(len, ids)] == [1 + 4 + 3, 8, 1 + 2 + 1, 1 + 5 + 4, 4, 1]
    assert len(ids[0] & ids[2]) == 2
    assert len(ids[3] & ids[4]) == 3


@pytest.mark.parametrize("kind", ["linear", "deepfm"])
def test_free_text_is_learned_unasked(kind):
    texts = [" ".join(RANDOM.choice(WORDS, 5)) for _ in range(3000)]
    labels = np.array(["red shoe" in text or "hat" in text for text in texts])
    model = mh.Classifier(kind, epochs=1).fit({"query": texts[:2500]}, labels[:2500])
    shouted = [{"query": text.upper().replace(" ", ", ")} for text in texts[2500:]]
    assert roc_auc_score(labels[2500:], model.decision_function(shouted)) > 0.97


@pytest.mark.parametrize("kind", ["linear", "deepfm"])
def test_a_vector_is_learned_as_well_as_by_logistic_regression(kind):
    random = np.random.default_rng(0)
    vectors = random.normal(size=(6000, 64))
    labels = random.logistic(size=6000) < vectors @ random.normal(0, 0.25, 64)
    peer = LogisticRegression().fit(vectors[:4000], labels[:4000])
    model = mh.Classifier(kind, epochs=1).fit({"x": list(vectors[:4000])}, labels[:4000])
    wanted = roc_auc_score(labels[4000:], peer.decision_function(vectors[4000:]))
    found = roc_auc_score(labels[4000:], model.decision_function({"x": list(vectors[4000:])}))
    assert found > wanted - 0.005


IDS = RANDOM.integers(2**60, 2**62, 50)[RANDOM.integers(50, size=400)]
LABELS = np.arange(400) % 2


@pytest.mark.parametrize(
    ("exact", "rounded"),
    [
        (IDS, IDS.astype(float)),
        (IDS >> 34, (IDS >> 34).astype(np.float32)),
        (IDS, [f"{x:.5E}" for x in IDS]),
        ([[x, 7] for x in IDS], [[float(x), 7] for x in IDS]),
    ],
    ids=["float64", "float32", "spreadsheet", "lists"],
)
def test_ids_that_floats_have_rounded_are_refused(exact, rounded):
    with pytest.raises(ValueError, match=r"'x' holds .* exact ID.*Int64"):
        mh.Classifier().fit({"x": rounded}, LABELS)
    model = mh.Classifier().fit({"x": exact}, LABELS)
    for table in ({"x": rounded}, [{"x": rounded[0]}]):
        with pytest.raises(ValueError, match=r"'x' holds .* exact ID"):
            model.predict(table)


def test_large_amounts_are_not_taken_for_rounded_ids():
    assert role_of(pd.DataFrame({"x": RANDOM.lognormal(40, 10, 400)})) == "amount"
    assert role_of(pd.DataFrame({"x": RANDOM.uniform(2e7, 1e9, 400).astype("f4")})) == "amount"
    model = mh.Classifier(roles={"x": "amount"}).fit({"x": IDS.astype(float)}, LABELS)
    assert model.decision_function({"x": IDS}) == pytest.approx(
        model.decision_function({"x": IDS.astype(float)})
    )
