import itertools

import numpy as np
import pandas as pd
import pytest
import scipy.stats
from logs import as_json, click_rows, command, predictions, printed, refusal, write
from sklearn import metrics

from manyhot.evaluation import groups
from manyhot.evaluation.ranking import Ranking
from manyhot.models.losses.logistic import Logistic


@pytest.fixture(scope="module")
def weighted(folder):
    """A model with row weights, held-out rows, and those rows with its probabilities."""

    def rows(seed):
        weights = np.random.default_rng(seed).choice([0, 0.5, 1, 7], 2000)
        return [x | {"w": w} for x, w in zip(click_rows(2000, seed), weights, strict=True)]

    model, test = folder / "weighted", write(folder / "weighted-test", rows(1))
    train = write(folder / "weighted-train", rows(0))
    as_json("train", train, "--label", "click", "--weight", "w", "--out", model)
    return model, test, pd.DataFrame(rows(1)).assign(p=predictions(model, test))


def reference(rows):
    y, p, w = rows.click, rows.p, rows.w
    loss = metrics.log_loss(y, p, sample_weight=w)
    base = metrics.log_loss(y, np.full(len(y), np.average(y, weights=w)), sample_weight=w)
    return {
        "rows": len(rows),
        "log_loss": loss,
        "auc": metrics.roc_auc_score(y, p, sample_weight=w),
        "normalized_entropy": loss / base,
        "calibration": (p * w).sum() / (y * w).sum(),
    }


def assert_agrees(found, wanted):
    assert {name: found[name] for name in wanted} == pytest.approx(wanted, abs=1e-4)


def test_metrics_agree_with_scikit_learn(weighted):
    model, test, rows = weighted
    found = as_json("eval", model, test, "--group", "user", "--by", "site")
    assert_agrees(found, reference(rows))
    assert len(found["slices"]) == 4
    for one in found["slices"]:
        assert_agrees(one, reference(rows[rows.site == one["value"]]))
    users = [x for _, x in rows[rows.w > 0].groupby("user") if x.click.nunique() == 2]
    aucs, weights = [reference(x)["auc"] for x in users], [x.w.sum() for x in users]
    assert_agrees(found, {"group_auc": np.average(aucs, weights=weights), "groups": len(users)})


def test_large_slices_take_bounded_memory_and_stay_right(monkeypatch):
    monkeypatch.setattr(groups, "_PENDING_ROWS", 50_000)
    random, found = np.random.default_rng(0), groups.GroupMetrics(Logistic())
    logits = random.normal(size=600_000)
    labels = (random.logistic(size=len(logits)) < logits).astype(np.float32)
    for piece in np.split(np.arange(len(logits)), 20):
        found.add(np.zeros(len(piece), np.int64), logits[piece], labels[piece], np.ones(len(piece)))
    assert found.result().metrics["auc"] == pytest.approx(
        metrics.roc_auc_score(labels, logits), 1e-5
    )
    assert len(found._sums.merged()[0]) <= groups._EXACT_LOGITS


def test_against_gives_the_paired_interval(tmp_path, model, log, next_log):
    as_json("train", log, "--label", "click", "--ignore", "user", "--out", tmp_path)
    y = pd.read_csv(next_log).click.to_numpy()
    ours, theirs = (-np.log(np.abs(1 - y - predictions(x, next_log))) for x in (model, tmp_path))
    found = as_json("eval", model, next_log, "--against", tmp_path)["against"]
    assert_agrees(found, {"log_loss": theirs.mean(), "difference": (ours - theirs).mean()})
    interval = scipy.stats.ttest_rel(ours, theirs).confidence_interval()
    assert found["interval"] == pytest.approx([*interval], abs=1e-4)
    assert "This model is better" in printed("eval", model, next_log, "--against", tmp_path)


def test_the_interval_respects_the_groups(tmp_path, model, log, next_log):
    as_json("train", log, "--label", "click", "--ignore", "user", "--out", tmp_path / "other")
    against = "--against", tmp_path / "other"
    rows = [row | {"visit": n} for n, row in enumerate(click_rows(40, seed=1))]
    once = as_json("eval", model, write(tmp_path / "once", rows), *against)["against"]
    copies = write(tmp_path / "copies", rows * 50)
    grouped = as_json("eval", model, copies, *against, "--group", "visit")["against"]
    assert grouped["interval"] == pytest.approx(once["interval"])
    by_row = as_json("eval", model, copies, *against)["against"]
    assert np.ptp(by_row["interval"]) < np.ptp(once["interval"]) / 7


def test_only_a_clearly_worse_model_fails(tmp_path, model, log, next_log):
    poor, check = tmp_path / "poor", "--fail-if-worse"
    as_json("train", log, "--label", "click", "--ignore", "user", "--out", poor)
    status, out, error = command("eval", poor, next_log, "--against", model, check, "--json")
    assert status == 3
    assert '"clearly_worse": true' in out
    assert "clearly worse" in error
    printed("eval", model, next_log, "--against", poor, check)
    printed("eval", model, next_log, "--against", model, check)
    assert "--against" in refusal("eval", model, next_log, check)
    one_site = write(tmp_path / "one", [row | {"site": "news"} for row in click_rows(50)])
    options = "--against", model, "--group", "site", check
    assert "single" in refusal("eval", poor, one_site, *options)


@pytest.mark.parametrize(("label", "loss"), [("click", "logistic"), ("visits", "squared")])
@pytest.mark.parametrize("at", [1, 5, 1000])
def test_ndcg_agrees_with_scikit_learn(tmp_path, log, next_log, label, loss, at):
    # With few columns, many rows of a group are tied.
    options = "--label", label, "--loss", loss, "--ignore", "price", "--out", tmp_path
    as_json("train", log, *options)
    rows = pd.read_csv(next_log).assign(p=predictions(tmp_path, next_log))
    users = [x for _, x in rows.groupby("user") if x[label].any()]
    ndcg = np.mean([metrics.ndcg_score([x[label]], [x.p], k=at) for x in users])
    ranked = "eval", tmp_path, next_log, "--group", "user", "--at", at
    assert_agrees(as_json(*ranked), {"ndcg": ndcg, "ranked_groups": len(users)})
    assert f"NDCG at {at}" in printed(*ranked)


@pytest.mark.parametrize("at", [1, 3, 6])
def test_mrr_is_the_mean_over_all_orders_of_ties(at):
    random = np.random.default_rng(at)
    outputs, labels = random.integers(3, size=(30, 5)), random.random((30, 5)) < 0.3

    def reciprocal_rank(outputs, labels):
        orders = [sorted(x, key=lambda n: -outputs[n]) for x in itertools.permutations(range(5))]
        ranks = labels[orders].argmax(1) + 1
        return np.mean((ranks <= at) / ranks)

    ranking = Ranking(at)
    ranking.add(np.arange(150) // 5, outputs.ravel() * 1.0, labels.ravel() * 1.0, np.ones(150))
    wanted = [reciprocal_rank(x, y) for x, y in zip(outputs, labels, strict=True) if y.any()]
    assert ranking.summary()["mrr"] == pytest.approx(np.mean(wanted))


def test_at_needs_groups(model, log):
    assert "--group" in refusal("eval", model, log, "--at", 3)


def test_against_refuses_a_model_of_the_other_class(tmp_path, model, log):
    as_json("train", log, "--label", "click", "--positive", "0", "--out", tmp_path)
    assert "another class" in refusal("eval", model, log, "--against", tmp_path)


def test_unseen_shares(tmp_path, model):
    rows = [
        row | ({"user": 2**62 + 99} if n % 4 == 0 else {}) for n, row in enumerate(click_rows(400))
    ]
    unseen = as_json("eval", model, write(tmp_path / "log", rows))["unseen"]
    assert (unseen["user"], unseen["site"]) == (0.25, 0)


def test_one_label_leaves_auc_undefined(tmp_path, model):
    log = write(tmp_path / "log", [row | {"click": 0} for row in click_rows(50)])
    found = as_json("eval", model, log, "--group", "user", "--by", "site")
    assert [found[x] for x in ("auc", "group_auc", "normalized_entropy", "calibration")] == [
        None
    ] * 4
    assert found["slices"][0]["auc"] is None
    assert "undefined" in printed("eval", model, log)


def test_regression(tmp_path, log, next_log):
    as_json("train", log, "--label", "price", "--loss", "squared", "--out", tmp_path)
    assert printed("predict", tmp_path, next_log).startswith("prediction\n")
    rows = pd.read_csv(next_log).assign(p=predictions(tmp_path, next_log))
    found = as_json("eval", tmp_path, next_log, "--by", "click")
    for got, part in (
        (found, rows),
        *((x, rows[rows.click == int(x["value"])]) for x in found["slices"]),
    ):
        rmse = metrics.root_mean_squared_error(part.price, part.p)
        assert_agrees(got, {"rmse": rmse, "mae": metrics.mean_absolute_error(part.price, part.p)})
