"""What the summary points out about columns, and what it leaves unsaid."""

import numpy as np
import pandas as pd
import pytest
from logs import click_rows, printed, write
from sklearn.datasets import load_breast_cancer, load_iris, load_wine
from training.support import train

import manyhot as mh

RANDOM = np.random.default_rng(0)
LEAKS = {
    "copy": lambda labels: labels,
    "time": lambda labels: [
        f"2024-01-{n % 28 + 1:02} {n % 24:02}:00" * x for n, x in enumerate(labels)
    ],
    "order": lambda labels: [f"order{n}" * x for n, x in enumerate(labels)],
    "revenue": lambda labels: labels * RANDOM.lognormal(3, 1, len(labels)),
    "events": lambda labels: [["view", f"e{n % 9}", *["buy"] * x] for n, x in enumerate(labels)],
}


def table_of(rows):
    return pd.DataFrame({"ad": RANDOM.integers(20, size=rows), "id": RANDOM.permutation(rows)})


@pytest.mark.parametrize("leak", LEAKS)
@pytest.mark.parametrize(("rows", "rate"), [(300, 0.5), (20_000, 0.003)])
def test_a_leak_is_named(leak, rows, rate):
    labels = (RANDOM.random(rows) < rate).astype(int)
    table = table_of(rows).assign(after=LEAKS[leak](labels))
    assert mh.Classifier().fit(table, labels).summary_["leaking_columns"] == ["after"]


def test_a_leak_is_named_in_a_sorted_log_and_for_a_deep_model():
    labels = np.arange(3000) > 2000
    model = mh.Classifier("fm", epochs=1).fit(table_of(3000).assign(after=labels), labels)
    assert model.summary_["leaking_columns"] == ["after"]


def test_a_number_that_leaks_is_named_and_a_strong_column_is_not():
    prices = RANDOM.lognormal(3, 0.5, 2000)
    table = table_of(2000).assign(size=prices + RANDOM.normal(0, 4, 2000), taxed=prices * 1.2)
    assert mh.Regressor().fit(table, prices).summary_["leaking_columns"] == ["taxed"]
    labels = (table.ad < 10) ^ (RANDOM.random(2000) < 0.07)
    assert mh.Classifier().fit(table, labels).summary_["leaking_columns"] == []


@pytest.mark.parametrize("spread", [0.5, 1, 2])
def test_a_leak_of_a_number_is_named_however_long_its_tail(spread):
    prices = np.random.default_rng(1).lognormal(3, spread, 2000)
    model = mh.Regressor().fit(table_of(2000).assign(copy=prices, taxed=prices * 1.2), prices)
    assert model.summary_["leaking_columns"] == ["copy", "taxed"]


@pytest.mark.parametrize("load", [load_iris, load_wine, load_breast_cancer])
def test_the_strong_columns_of_easy_tables_are_not_named(load):
    table, labels = load(return_X_y=True, as_frame=True)
    model = mh.Classifier().fit(table.assign(copy=labels), labels.to_numpy())
    assert model.summary_["leaking_columns"] == ["copy"]


def day(number, user="u{}", **more):
    """Each row has a request of its own."""
    return [
        row | {"user": user.format(row["user"]), "request": f"r{number}-{n}", **more}
        for n, row in enumerate(click_rows(300, number))
    ]


def go_on(folder, rows, *options):
    return train(folder, rows, "--from", folder / "model", *options)


@pytest.mark.parametrize("kind", ["linear", "fm"])
@pytest.mark.parametrize("quiet_days", [0, 1])
def test_a_column_whose_values_are_suddenly_unseen_is_named(tmp_path, kind, quiet_days):
    train(tmp_path, day(0, "{}"), "--model", kind, "--epochs", 1)
    for number in range(quiet_days):
        assert go_on(tmp_path, day(1 + number, "{}"), "--epochs", 1)["changed_columns"] == []
    assert go_on(tmp_path, day(5, "7{}"), "--epochs", 1)["changed_columns"] == ["user"]
    assert go_on(tmp_path, day(6, "7{}"), "--epochs", 1)["changed_columns"] == []


def test_a_column_that_is_new_every_day_is_named_once(tmp_path):
    train(tmp_path, day(0, campaign="c0"))
    found = [go_on(tmp_path, day(n, campaign=f"c{n}"))["changed_columns"] for n in (1, 2)]
    assert found == [["campaign"], []]


def test_a_new_column_is_named_until_it_is_added_or_ignored(tmp_path):
    train(tmp_path, day(0), "--ignore", "request")
    assert go_on(tmp_path, day(1, offer="a"), "--drop", "site")["new_columns"] == ["offer"]
    assert go_on(tmp_path, day(2, offer="a"), "--ignore", "offer")["new_columns"] == []
    summary = go_on(tmp_path, day(3, offer="a"), "--add", "offer")
    assert summary["new_columns"] == summary["changed_columns"] == []


def test_remarks_are_printed(tmp_path):
    train(tmp_path, day(0))
    rows = [row | {"paid": row["click"]} for row in day(1, "user{}", **{"\x1b[2Jx": 1})]
    model = tmp_path / "model"
    shown = printed(
        "train", write(tmp_path / "log", rows), "--from", model, "--out", model, "--add", "paid"
    )
    assert "Column 'paid' may leak" in shown
    assert "Column 'user' has suddenly" in shown
    assert "[2Jx' is new" in shown
    assert "\x1b" not in shown
