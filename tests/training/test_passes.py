"""Hold-outs, early stopping, refitting and the search for crosses."""

import numpy as np
import pytest
from logs import assert_same_examples, click_rows, predictions, read, refusal, write
from training.support import paired_rows, saved, scores, state, table, train, words

from manyhot.data.features.crossing import Crossing
from manyhot.training import stopping
from manyhot.training.rows import cache, hold_out

both_kinds = pytest.mark.parametrize("kind", ["linear", "deepfm"])


def numbered(count=1000):
    """Each row has an ID of its own, which is in the model only if the row was learned."""
    days = np.random.default_rng(0).integers(1, 11, count)
    return [
        {"click": row["click"], "row": f"r{n}", "user": row["user"], "day": f"2024-03-{day:02}"}
        for n, (row, day) in enumerate(zip(click_rows(count), days, strict=True))
    ]


def held_out(folder, rows, *options):
    summary = train(folder, rows, "--no-refit", "--overwrite", *options)
    _, batch = read(folder / "model.csv", label="click")
    learned = np.isin(batch.ids[batch.fields == 0], saved(folder / "model", "table", "id"))
    assert summary["valid"]["rows"] == np.count_nonzero(~learned)
    return ~learned


def test_a_random_hold_out_is_a_fifth_up_to_a_limit(tmp_path, monkeypatch):
    held = held_out(tmp_path, numbered(), "--hold-out", "random")
    assert held.sum() == 200
    assert 70 < held[:500].sum() < 130
    monkeypatch.setattr(hold_out, "MAX_ROWS", 50)
    fewer = held_out(tmp_path, numbered(), "--hold-out", "random")
    assert fewer.sum() == (fewer & held).sum() == 50


def test_a_hold_out_by_time_goes_by_the_clock_or_else_by_place(tmp_path):
    rows = numbered()
    held = held_out(tmp_path, rows, "--hold-out", "time")
    days = np.array([row["day"] for row in rows], "M8[D]")
    assert held.sum() == 200 and days[held].min() >= days[~held].max()
    held = held_out(tmp_path, rows, "--hold-out", "time", "--time", "none")
    assert held.tolist() == [0] * 800 + [1] * 200


@pytest.mark.parametrize("options", [[], ["--ignore", "day"]])
def test_a_hold_out_by_a_column_of_times_takes_the_latest(tmp_path, options):
    rows = numbered()
    held = held_out(tmp_path, rows, "--hold-out", "time:day", *options)
    days = np.array([row["day"] for row in rows])
    assert max(days[~held]) < min(days[held])
    assert 100 <= held.sum() <= 320


def test_a_hold_out_by_group_splits_no_group(tmp_path):
    rows = numbered()
    held = held_out(tmp_path, rows, "--hold-out", "group:USER")
    users = np.array([row["user"] for row in rows])
    assert not {*users[held]} & {*users[~held]}
    assert 150 < held.sum() < 250


def test_one_group_cannot_be_split(tmp_path):
    log = write(tmp_path / "log.csv", [row | {"site": "x"} for row in click_rows(300)])
    options = "--label", "click", "--out", tmp_path / "m", "--hold-out", "group:site"
    assert "'site' has too few different values" in refusal("train", log, *options)


def noisy_rows(count, seed):
    """Many rare IDs that mean nothing, so later passes overfit."""
    noise = np.random.default_rng(seed).integers(count // 3, size=(count, 4))
    rows = zip(click_rows(count, seed), noise, strict=True)
    return [row | dict(zip("pqrs", words("n", ids), strict=True)) for row, ids in rows]


def test_early_stopping_keeps_the_best_model(tmp_path):
    valid = noisy_rows(1500, seed=1)
    options = "--model", "deepfm", "--epochs", 30, "--valid", write(tmp_path / "valid.csv", valid)
    summary = train(tmp_path, noisy_rows(3000, seed=0), *options)
    curve = [point for point in state(tmp_path / "model")["curve"] if point["valid"]]
    best = min(curve, key=lambda point: point["valid"])
    assert best["rows"] == summary["epochs"] * 3000 < curve[-1]["rows"] < 30 * 3000
    assert best["valid"] == summary["valid"]["log_loss"] < curve[-1]["valid"] - 0.005
    assert scores(tmp_path, valid)["log_loss"] == pytest.approx(best["valid"], abs=1e-6)


def test_later_passes_do_not_make_the_linear_model_overfit(tmp_path):
    losses = []
    for epochs in (1, 10):
        options = "--epochs", epochs, "--hold-out", "none", "--overwrite"
        train(tmp_path, noisy_rows(3000, seed=0), *options)
        losses.append(scores(tmp_path, noisy_rows(1500, seed=1))["log_loss"])
    assert losses[1] < losses[0] + 0.002


@both_kinds
def test_a_large_log_stops_within_the_pass_that_overfits(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(stopping, "LARGE_LOG", 1000)
    valid = write(tmp_path / "valid.csv", noisy_rows(1000, seed=1))
    summary = train(tmp_path, noisy_rows(16_000, seed=0), "--model", kind, "--valid", valid)
    learned = state(tmp_path / "model")["curve"][-1]["rows"]
    assert 0 < learned / 16_000 - summary["epochs"] < 1


@both_kinds
@pytest.mark.parametrize(("limit", "refit"), [(1000, "anew"), (50, "on top")])
def test_each_row_is_counted_once_however_often_it_is_learned(
    tmp_path, monkeypatch, kind, limit, refit
):
    monkeypatch.setattr(hold_out, "MAX_ROWS", limit)
    options = "--model", kind, "--epochs", 4, "--cross", "none", "--entry", "count_filter_entry:2"
    summary = train(tmp_path, numbered(), *options)
    assert (summary["valid"]["refit"], summary["waiting_ids"]) == (refit, 1000)
    _, batch = read(tmp_path / "model.csv", label="click")
    assert saved(tmp_path / "model", "table", "count").sum() == len(batch.ids)


@both_kinds
def test_without_a_hold_out_every_epoch_runs(tmp_path, kind):
    summary = train(tmp_path, numbered(), "--model", kind, "--epochs", 3, "--hold-out", "none")
    curve = state(tmp_path / "model")["curve"]
    assert (summary["epochs"], summary["valid"], curve[-1]["rows"]) == (3, None, 3000)
    assert curve[-1]["train"] < curve[0]["train"]
    assert summary["log_loss"] > curve[-1]["train"]


def test_by_default_the_linear_model_streams_once(tmp_path, monkeypatch):
    monkeypatch.delattr(cache.RowCache, "__init__")
    summary = train(tmp_path, click_rows())
    assert (summary["epochs"], summary["valid"], summary["shuffled"]) == (1, None, False)


@both_kinds
def test_a_sorted_log_beyond_memory_gives_a_sound_model(tmp_path, monkeypatch, kind):
    options = "--model", kind, "--epochs", 2
    train(tmp_path, click_rows(4000), *options, name="clean")
    monkeypatch.setattr(cache, "MEMORY_BYTES", 30_000)
    train(tmp_path, sorted(click_rows(4000), key=lambda row: row["click"]), *options)
    clean, mended = (scores(tmp_path, click_rows(seed=1), name) for name in ("clean", "model"))
    assert mended["log_loss"] < clean["log_loss"] + 0.01
    again = "train", tmp_path / "model.csv", "--label", "click", "--out", tmp_path / "m", *options
    assert "sorted or grouped by label" in refusal(*again, "--no-shuffle")


@pytest.mark.parametrize("count", [2, 30])
def test_a_tiny_log_trains_a_deep_model(tmp_path, count):
    rows = table(click=[0, 1] * (count // 2), site=["a", "b"] * (count // 2))
    assert train(tmp_path, rows, "--model", "deepfm")["valid"] is None
    first, second, *_ = predictions(tmp_path / "model", tmp_path / "model.csv")
    assert first < second


@pytest.mark.parametrize("options", ["--cross auto", "--model fm --epochs 2"])
def test_the_search_keeps_the_cross_that_helps(tmp_path, options):
    summary = train(tmp_path, paired_rows(3000), *options.split())
    assert [x["name"] for x in summary["columns"] if x["role"] == "cross"] == ["a:b"]
    assert scores(tmp_path, paired_rows(2000, seed=1))["log_loss"] < 0.32


def test_the_search_adds_nothing_to_an_additive_log(tmp_path):
    summary = train(tmp_path, click_rows(6000), "--cross", "auto")
    assert [x["name"] for x in summary["columns"] if x["role"] == "cross"] == []


def test_crosses_added_to_the_cache_are_those_that_the_reader_gives(tmp_path):
    rows = [row | {"at": f"2024-03-01 {n % 24:02}:00"} for n, row in enumerate(click_rows(300))]
    log, declared = write(tmp_path / "log.csv", rows), [["at", "price"]]
    schema, batch = read(log, label="click", cross=declared)
    wider, expected = read(
        log,
        label="click",
        cross=[*declared, ["site", "visits"], ["user", "at"], ["user", "visits", "at"]],
    )
    assert_same_examples(expected, Crossing(schema, wider)(batch))
