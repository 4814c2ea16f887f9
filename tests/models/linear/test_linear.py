import csv

import numpy as np
import pytest
from logs import as_json, click_rows, predictions, printed, refusal, write


def train(out, *arguments):
    return as_json("train", *arguments, "--label", "click", "--out", out)


def test_the_model_learns_and_says_how_it_read_each_column(tmp_path, log, next_log):
    text = printed("train", log, "--label", "click", "--out", tmp_path, "--ignore", "visits")
    lines = {" ".join(line.split()) for line in text.splitlines()}
    assert {"site IDs", "price amounts: by size only", "visits not used"} <= lines
    result = as_json("eval", tmp_path, next_log)
    assert result["rows"] == 1500
    assert result["auc"] > 0.75
    assert result["normalized_entropy"] < 0.85


def test_threads_do_not_change_the_model(tmp_path, model, log, next_log):
    for threads in (1, 3):
        train(tmp_path / str(threads), log, "--threads", threads)
        assert (
            predictions(tmp_path / str(threads), next_log) == predictions(model, next_log)
        ).all()


@pytest.mark.parametrize(
    "options",
    [(), ("--l1", 1), ("--entry", "count_filter_entry:3"), ("--entry", "probability_entry:0.2")],
)
def test_going_on_equals_one_run_over_both_days(tmp_path, log, next_log, options):
    train(tmp_path / "both", log, next_log, *options)
    train(tmp_path / "daily", log, *options)
    summary = as_json("train", next_log, "--from", tmp_path / "daily", "--out", tmp_path / "daily")
    assert (summary["rows"], summary["total_rows"]) == (1500, 4500)
    # Each run sets its own level, and a waiting ID scores as the last run's new values do.
    tolerance = 0.01
    daily, both = (predictions(tmp_path / name, log) for name in ("daily", "both"))
    assert abs(daily - both).max() <= tolerance


def test_options_that_save_memory(tmp_path):
    rows = [row | {"request": f"r{n}"} for n, row in enumerate(click_rows(3000))]
    log = write(tmp_path / "log", rows)
    plain = train(tmp_path / "plain", log)
    counted = train(tmp_path / "counted", log, "--entry", "count_filter_entry:2")
    assert counted["ids"] + counted["waiting_ids"] == plain["ids"]
    assert counted["waiting_ids"] >= 3000
    assert 400 < train(tmp_path / "chance", log, "--entry", "probability_entry:0.1")["ids"] < 800
    assert train(tmp_path / "l1", log, "--l1", 2)["nonzero_weights"] < plain["nonzero_weights"] / 5
    assert train(tmp_path / "bounded", log, "--max-rows", 500)["ids"] <= 500


def test_a_cross_learns_what_single_columns_cannot(tmp_path):
    pairs = np.random.default_rng(0).integers(2, size=(500, 2))
    log = write(tmp_path / "log", [{"click": a ^ b, "a": f"a{a}", "b": f"b{b}"} for a, b in pairs])
    assert train(tmp_path / "plain", log)["auc"] < 0.7
    assert train(tmp_path / "crossed", log, "--cross", "a:b")["auc"] > 0.99


def test_row_weights_count_and_their_unit_does_not(tmp_path):
    labels = np.random.default_rng(0).integers(2, size=4000)
    chances = []
    for unit in (1, 1024):
        rows = [{"click": y, "x": "a", "w": unit * (3 if y else 1)} for y in labels]
        log = write(tmp_path / "log", [*rows, {"click": 0, "x": "b", "w": 0}])
        assert train(tmp_path / str(unit), log, "--weight", "w")["skipped_rows"] == 1
        chances.append(predictions(tmp_path / str(unit), log)[0])
    assert chances[0] == chances[1] == pytest.approx(0.75, abs=0.04)


@pytest.mark.parametrize("descending", [False, True])
def test_a_file_sorted_by_label_is_shuffled(tmp_path, model, next_log, descending):
    rows = sorted(click_rows(3000), key=lambda row: row["click"], reverse=descending)
    log = write(tmp_path / "sorted.csv", rows)
    assert train(tmp_path / "model", log)["shuffled"]
    losses = [as_json("eval", one, next_log)["log_loss"] for one in (tmp_path / "model", model)]
    assert losses[0] == pytest.approx(losses[1], abs=0.02)
    options = "--label", "click", "--no-shuffle", "--out", tmp_path / "other"
    assert "sorted" in refusal("train", log, *options)


def test_predict_keeps_order_and_needs_no_label(tmp_path, model, next_log):
    rows = click_rows(1500, seed=1)
    bare = [{"n": n} | {k: v for k, v in row.items() if k != "click"} for n, row in enumerate(rows)]
    out = tmp_path / "out.csv"
    printed("predict", model, write(tmp_path / "log", bare[::-1]), "--keep", "n", "--out", out)
    found = list(csv.DictReader(out.open()))
    assert [int(row["n"]) for row in found] == [*range(1500)][::-1]
    assert [float(row["probability"]) for row in found[::-1]] == [*predictions(model, next_log)]


def test_names_are_neither_markup_nor_control_codes(tmp_path):
    name = "[bold]x[/]\x1b[2J"
    log = write(tmp_path / "log", [row | {name: name} for row in click_rows(50)])
    outputs = [
        printed("train", log, "--label", "click", "--out", tmp_path / "model"),
        printed("inspect", tmp_path / "model"),
        printed("eval", tmp_path / "model", log, "--by", name),
    ]
    assert all("[bold]x[/]\\x1b[2J" in text and "\x1b" not in text for text in outputs)


def test_inspect_counts_each_column(model):
    found = as_json("inspect", model)
    assert (found["rows"], found["format_version"]) == (3000, 3)
    assert {c["name"]: c["ids"] for c in found["columns"]}["site"] == 4
    assert found["ids"] == sum(column["ids"] for column in found["columns"])


def test_a_model_with_no_header_predicts_rows_that_lack_the_label(tmp_path, log):
    lines = log.read_text().splitlines(keepends=True)[1:]
    labelled = write(tmp_path / "labelled", "".join(lines))
    bare = write(tmp_path / "bare", "".join(line.partition(",")[2] for line in lines))
    printed("train", labelled, "--label", 1, "--out", tmp_path / "m")
    assert (predictions(tmp_path / "m", bare) == predictions(tmp_path / "m", labelled)).all()
    assert "no column '1'" in refusal("eval", tmp_path / "m", bare)
