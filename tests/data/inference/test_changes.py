"""--add and --drop, as a daily job uses them."""

import numpy as np
import pandas as pd
import pytest
from logs import as_json, predictions, refusal, write
from sklearn.metrics import roc_auc_score
from training.support import history_rows, paired_rows, scores, train

import manyhot as mh
from manyhot.models.kinds import KINDS


def names(summary):
    return [column["name"] for column in summary["columns"]]


def without(rows, name):
    return [{key: value for key, value in row.items() if key != name} for row in rows]


def go_on(folder, rows, *options):
    return train(folder, rows, "--from", folder / "model", *options)


def rows_with_offers(count, seed):
    rows = history_rows(count, seed)
    offers = np.random.default_rng(seed).integers(4, size=count)
    return [
        {"Offer": f"o{x}"} | row | {"click": x % 2} for x, row in zip(offers, rows, strict=True)
    ]


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_learns_an_added_column_and_does_without_a_dropped_one(tmp_path, kind):
    first = without(rows_with_offers(300, 0), "Offer")
    train(tmp_path, first, "--model", kind, "--cross", "site:item", "--epochs", 1)
    options = "--add", "offer", "--drop", "site", "--role", "offer:id", "--epochs", 1
    for day in (1, 2):
        summary = go_on(tmp_path, without(rows_with_offers(600, day), "site"), *options)
        assert names(summary) == ["item", "seen", "Offer"]
    assert scores(tmp_path, without(rows_with_offers(200, 3), "site"))["auc"] > 0.95


def test_a_cross_is_added_and_dropped(tmp_path):
    train(tmp_path, paired_rows(500), "--cross", "a:c")
    assert "with --add" in refusal(
        "train",
        tmp_path / "model.csv",
        "--from",
        tmp_path / "model",
        "--cross",
        "a:b",
        "--out",
        tmp_path / "x",
    )
    for day in (1, 2):
        summary = go_on(tmp_path, paired_rows(1000, day), "--add", "b:a", "--drop", "c:a")
        assert names(summary) == ["a", "c", "b", "a:b"]
    assert scores(tmp_path, paired_rows(500, 3))["auc"] > 0.85


@pytest.mark.parametrize("kind", ["linear", "fm"])
def test_dropping_a_column_leaves_the_model_calibrated(tmp_path, kind):
    def rows(count, seed):
        random = np.random.default_rng(seed)
        kinds = random.random(count) < 0.9
        clicks = random.random(count) < np.where(kinds, 0.05, 0.8)
        return [
            {"click": int(y), "kind": x, "site": n % 5}
            for n, (x, y) in enumerate(zip(kinds, clicks, strict=True))
        ]

    train(tmp_path, rows(10_000, 0), "--model", kind, "--epochs", 1)
    go_on(tmp_path, rows(3000, 1), "--drop", "kind", "--epochs", 1)
    assert scores(tmp_path, rows(5000, 2))["calibration"] == pytest.approx(1, abs=0.15)


def test_in_a_file_with_no_header_the_new_column_is_the_last(tmp_path):
    model = tmp_path / "model"
    first = write(tmp_path / "first", "".join(f"{n % 2},a{n % 3}\n" for n in range(200)))
    later = write(tmp_path / "later", "".join(f"{n % 2},a{n % 3},b{n % 4}\n" for n in range(400)))
    as_json("train", first, "--label", 1, "--out", model)
    assert names(as_json("train", later, "--from", model, "--add", 3, "--out", model)) == ["2", "3"]
    assert as_json("eval", model, later)["auc"] == 1


def test_a_namespace_is_added(tmp_path):
    model = tmp_path / "model"
    first = write(tmp_path / "first", "".join(f"{n % 2} |u a{n % 3}\n" for n in range(200)))
    lines = (f"{n % 2} |u a{n % 3} |ad b{n % 4}\n" for n in range(400))
    later = "train", write(tmp_path / "later", "".join(lines)), "--from", model, "--out", model
    as_json("train", first, "--out", model)
    assert "no column 'da'" in refusal(*later, "--add", "da")
    summary = as_json(*later, "--add", "ad", "--drop", "all others")
    assert names(summary) == ["u", "ad"]
    assert as_json("eval", model, tmp_path / "later")["auc"] == 1


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--add offr", "no column 'offr'; did you mean 'Offer'"),
        ("--add site:offer", "has no column 'offer'"),
        ("--drop sit", "no column 'sit'; did you mean 'site'"),
        ("--add click", "is the label"),
        ("--drop click", "is the label"),
        ("--add site --drop SITE", "in both"),
        ("--drop site --drop item --drop seen", "no column to learn from"),
        ("--ignore site", "with --drop"),
    ],
)
def test_a_change_that_makes_no_sense_is_refused(tmp_path, options, words):
    train(tmp_path, history_rows(50))
    log, model = write(tmp_path / "later.csv", rows_with_offers(50, 1)), tmp_path / "model"
    before = predictions(model, log)
    assert words in refusal("train", log, "--from", model, "--out", model, *options.split())
    np.testing.assert_array_equal(predictions(model, log), before)


def test_a_new_model_takes_no_change_and_din_keeps_its_two_columns(tmp_path):
    train(tmp_path, history_rows(50), "--model", "din", "--epochs", 1)
    command = "train", tmp_path / "model.csv", "--label", "click", "--out", tmp_path / "next"
    assert "for a new one" in refusal(*command, "--drop", "site")
    assert "the history of din" in refusal(*command, "--from", tmp_path / "model", "--drop", "seen")


@pytest.mark.parametrize("kind", ["linear", "deepfm"])
def test_an_estimator_changes_its_columns(kind):
    table = pd.DataFrame(rows_with_offers(1500, 0))
    labels = table.pop("click")
    model = mh.Classifier(kind, epochs=1).fit(table.drop(columns="Offer")[:300], labels[:300])
    table = table.drop(columns="site")
    model.set_params(add=["Offer", ("Offer", "item")], drop="site")
    for rows in (slice(300, 800), slice(800, 1300)):
        model.partial_fit(table[rows], labels[rows])
    assert names(model.summary_) == ["item", "seen", "Offer", "item:Offer"]
    assert list(model.feature_names_in_) == list(table)
    found = model.decision_function(table[1300:])
    assert roc_auc_score(labels[1300:], found) > 0.95
    for other in (table[1300:].to_numpy(), table[1300:].to_dict("records")):
        assert model.decision_function(other) == pytest.approx(found, abs=1e-5)


def test_a_daily_job_may_repeat_the_role_of_a_vector(tmp_path):
    rows = [{"click": n % 2, "v": f"{n};{n % 3}"} for n in range(50)]
    train(tmp_path, rows, "--role", "v:vector")
    assert go_on(tmp_path, rows[1:], "--role", "v:vector")["total_rows"] == 99
