"""Thinned negatives, and forgetting."""

import numpy as np
import pytest
from logs import as_json, click_rows, fitted, predictions, read, refusal, write
from training.support import saved, scores, state, table, train, words

from manyhot.models.ages import Ages
from manyhot.training.state import MAX_POINTS

both_kinds = pytest.mark.parametrize(
    "kind", [[], ["--model", "deepfm", "--epochs", 2]], ids=["linear", "deepfm"]
)
RATES = np.array([0.01, 0.03, 0.08])


def rare_clicks(count, seed=0):
    random = np.random.default_rng(seed)
    site = np.arange(count) % 3
    return table(click=(random.random(count) < RATES[site]).astype(int), site=words("s", site))


def check_calibrated(folder):
    found = predictions(folder / "model", write(folder / "sites.csv", rare_clicks(3)))
    np.testing.assert_allclose(found, RATES, rtol=0.25)
    assert found.sum() == pytest.approx(RATES.sum(), rel=0.1)


@both_kinds
def test_thinned_negatives_leave_the_model_calibrated(tmp_path, kind):
    summary = train(tmp_path, rare_clicks(60_000), "--negative-rate", 0.1, *kind)
    assert summary["thinned_rows"] == pytest.approx(0.9 * 0.96 * 60_000, rel=0.01)
    assert summary["log_loss"] == pytest.approx(0.157, abs=0.012)
    check_calibrated(tmp_path)


@both_kinds
def test_a_log_that_was_thinned_before_leaves_the_model_calibrated(tmp_path, kind):
    kept = np.random.default_rng(1).random(60_000) < 0.2
    rows = [
        row for row, keep in zip(rare_clicks(60_000), kept, strict=True) if keep or row["click"]
    ]
    train(tmp_path, rows, "--sampled-at", 0.2, "--negative-rate", 0.5, *kind)
    check_calibrated(tmp_path)


@both_kinds
def test_the_rate_may_change_from_day_to_day(tmp_path, kind):
    train(tmp_path, rare_clicks(60_000), "--negative-rate", 0.1, *kind)
    train(tmp_path, rare_clicks(300, seed=2), "--from", tmp_path / "model", *kind)
    check_calibrated(tmp_path)


def test_thinning_may_leave_no_row(tmp_path):
    train(tmp_path, click_rows())
    day = write(tmp_path / "day.csv", [row | {"click": 0} for row in click_rows(5)])
    options = "--from", tmp_path / "model", "--out", tmp_path / "next", "--negative-rate", 1e-6
    assert "left no row" in refusal("train", day, *options, "--epochs", 2)
    assert as_json("train", day, *options)["thinned_rows"] == 5
    model, _ = fitted(day, label="click", classes=(0, 1), negative_rate=1e-6, partial=True)
    assert not model.scorer.outputs(read(tmp_path / "model.csv", label="click")[1]).any()


def test_a_column_that_changes_by_the_day_does_not_take_the_intercept(tmp_path):
    train(tmp_path, [row | {"day": "monday"} for row in rare_clicks(30_000)])
    later = scores(tmp_path, [row | {"day": "tuesday"} for row in rare_clicks(30_000, seed=1)])
    assert later["calibration"] == pytest.approx(1, abs=0.15)


def test_the_last_few_labels_do_not_set_the_rate(tmp_path):
    constant = {f"c{number}": "x" for number in range(20)}
    rows = [row | constant for row in rare_clicks(30_000)]
    for row in rows[-30::6]:
        row["click"] = 1
    train(tmp_path, rows, "--no-shuffle")
    assert scores(tmp_path, rows)["calibration"] == pytest.approx(1, abs=0.08)


def day_rows(day):
    return [row | {"user": f"{day}-{n // 2}"} for n, row in enumerate(click_rows(1000, seed=day))]


@both_kinds
def test_idle_ids_are_forgotten_and_no_others(tmp_path, kind):
    model = tmp_path / "model"
    sizes = [train(tmp_path, day_rows(0), "--forget-after", 2000, "--cross", "none", *kind)["ids"]]
    sizes += [train(tmp_path, day_rows(day), "--from", model, *kind)["ids"] for day in range(1, 6)]
    assert max(sizes[2:]) < 1.2 * sizes[1]
    for day, share in (2, 0), (4, 1), (5, 1):
        _, batch = read(write(tmp_path / "day.csv", day_rows(day)), label="click")
        users = batch.ids[batch.fields == 0]
        for group in ["table", "embeddings"] if kind else ["table"]:
            assert np.isin(users, saved(model, group, "id")).mean() == share
    train(tmp_path, day_rows(6), "--from", model, "--forget-after", 0, *kind)
    assert as_json("inspect", model)["ids"] >= sizes[-1] + 500
    assert state(model)["rows"] == 7000


def test_ages_stay_bounded_and_never_forget_too_early():
    ages = Ages()
    for step in range(1, 50_001):
        ages.mark(100 * step, step)
    assert len(ages.rows) <= 512
    for idle_rows in (100, 5_000, 300_000, 4_000_000):
        ages.swept_at = 0
        idle_steps = 50_000 - ages.sweep(idle_rows, 5_000_000)
        assert idle_rows <= 100 * idle_steps <= 1.3 * idle_rows


def test_many_small_batches_equal_one_pass(tmp_path):
    rows, plan = click_rows(1250), {"label": "click", "partial": True}
    first = write(tmp_path / "first.csv", rows[:1000])
    whole, _ = fitted(write(tmp_path / "all.csv", rows), **plan)
    model, _ = fitted(first, **plan)
    for row in rows[1000:]:
        model, _ = fitted(write(tmp_path / "one.csv", [row]), model, **plan)
    _, batch = read(first, label="click")
    np.testing.assert_array_equal(model.scorer.outputs(batch), whole.scorer.outputs(batch))
    assert (len(model.curve) <= MAX_POINTS, model.curve[-1]["rows"]) == (True, 1250)
