"""What the stack learns, and when it leaves its network out."""

import subprocess
import sys
import textwrap
from collections import Counter

import numpy as np
import pytest
from logs import as_json, click_rows, fitted, predictions, printed, read, write
from training.support import paired_rows, scores, table, train, words

from manyhot.models.kinds import Stack
from manyhot.models.learner import Pass, Setup
from manyhot.models.settings import Settings
from manyhot.models.stack.learner import StackLearner

STACK = "--model", "stack"


def agreeing_logits(count, seed):
    """Whether two qualities agree, each of 300 values. Few pairs recur, so crosses cannot tell."""
    random = np.random.default_rng(seed)
    a, b = random.integers(300, size=(2, count))
    first, second = 2 * (a % 2) - 1, 2 * (b % 2) - 1
    columns = {"a": words("a", a), "b": words("b", b)}
    return first + second - 1.5 * first * second, columns, random


def agreeing_rows(count, seed=0):
    logits, columns, random = agreeing_logits(count, seed)
    return table(click=(random.logistic(size=count) < logits).astype(int), **columns)


def test_the_network_finds_what_crosses_cannot(tmp_path):
    summary = train(tmp_path, agreeing_rows(12_000), *STACK)
    train(tmp_path, agreeing_rows(12_000), "--cross", "auto", name="linear")
    later = agreeing_rows(3000, seed=1)
    assert summary["network_percent"] > 70
    assert (
        scores(tmp_path, later)["log_loss"] < scores(tmp_path, later, "linear")["log_loss"] - 0.04
    )


@pytest.mark.parametrize("task", ["squared", "poisson", "softmax", "labels", "rates"])
def test_the_network_finds_what_crosses_cannot_for_every_kind_of_label(tmp_path, task):
    def rows(count, seed):
        logits, columns, random = agreeing_logits(count, seed)
        clicks = (random.logistic(size=count) < logits).astype(int)
        base = random.normal(size=count).round(2)
        labels = {
            "squared": {"click": 1e6 + 1e3 * (logits + random.normal(size=count))},
            "poisson": {"click": random.poisson(np.exp(logits / 2 + base)), "base": base},
            "softmax": {"click": words("class", clicks * random.integers(1, 3, size=count))},
            "labels": {"click": clicks, "skip": np.where(base > 0, (1 - clicks).astype(str), "")},
            "rates": {"click": random.binomial(3, 1 / (1 + np.exp(-logits))), "shows": [3] * count},
        }
        return table(**labels[task], **columns)

    options, metric = {
        "squared": ("--loss squared", "rmse"),
        "poisson": ("--loss poisson --offset base", "deviance"),
        "softmax": ("--loss softmax", "log_loss"),
        "labels": ("--label skip", "log_loss"),
        "rates": ("--trials shows", "log_loss"),
    }[task]
    train(tmp_path, rows(10_000, 0), *STACK, *options.split())
    train(tmp_path, rows(10_000, 0), *options.split(), name="linear")
    later = rows(2000, 1)
    assert scores(tmp_path, later)[metric] < 0.96 * scores(tmp_path, later, "linear")[metric]


def test_the_search_for_crosses_finds_a_triple(tmp_path):
    def rows(count, seed):
        random = np.random.default_rng(seed)
        a, b, c, d = random.integers(4, size=(4, count))
        click = random.logistic(size=count) < np.where((a + b + c) % 2, 2.5, -2.5)
        return table(click=click.astype(int), a=words("a", a), b=words("b", b), c=c, d=d)

    summary = train(tmp_path, rows(2000, 0), *STACK)
    assert "a:b:c" in [column["name"] for column in summary["columns"]]
    assert scores(tmp_path, rows(1000, 1))["log_loss"] < 0.33


def test_what_only_neighbouring_rows_give_away_is_not_trusted(tmp_path):
    """The rows of a visit share their label, and later rows are of other visits."""

    def rows(visits, seed):
        random = np.random.default_rng(seed)
        visit = seed * 10**6 + np.arange(visits).repeat(4)
        click = random.integers(2, size=visits).repeat(4)
        return table(click=click, visit=words("v", visit), site=words("s", visit % 5))

    summary = train(tmp_path, rows(1500, 0), *STACK)
    assert summary["valid"]["hold_out"] == "time" and summary["valid"]["log_loss"] > 0.68
    train(tmp_path, rows(1500, 0), name="linear")
    later = rows(500, 1)
    assert (
        scores(tmp_path, later)["log_loss"] < scores(tmp_path, later, "linear")["log_loss"] + 0.01
    )


def test_a_log_sorted_by_label_is_validated_on_random_rows(tmp_path):
    summary = train(tmp_path, sorted(paired_rows(1500), key=lambda row: row["click"]), *STACK)
    assert summary["valid"]["hold_out"] == "random" and summary["valid"]["auc"] > 0.85


def test_a_network_that_harms_the_validation_rows_is_left_out(tmp_path):
    def additive_rows(count):
        _, columns, random = agreeing_logits(count, 1)
        signs = [np.array([2 * (int(x[1:]) % 2) - 1 for x in columns[name]]) for name in "ab"]
        logits = signs[0] + signs[1] + signs[0] * signs[1]
        return table(click=(random.logistic(size=count) < logits).astype(int), **columns)

    valid = write(tmp_path / "valid.csv", additive_rows(2000))
    summary = train(tmp_path, agreeing_rows(8000), *STACK, "--valid", valid, "--cross", "none")
    assert summary["network_percent"] == 0
    corners = table(a=["a0", "a0", "a1", "a1"], b=["b0", "b1", "b0", "b1"])
    chances = predictions(tmp_path / "model", write(tmp_path / "corners.csv", corners))
    assert np.log(chances / (1 - chances)) @ [1, -1, -1, 1] == pytest.approx(0, abs=1e-3)


def test_grouped_rows_give_nearly_what_they_give_the_linear_model(tmp_path):
    counts = Counter(tuple(row.values()) for row in paired_rows(6000))
    rows = [dict(zip(("click", *"acb", "n"), (*key, n), strict=True)) for key, n in counts.items()]
    assert train(tmp_path, rows, *STACK, "--weight", "n")["network_percent"] == 0
    train(tmp_path, rows, "--weight", "n", name="linear")
    stack, linear = (predictions(tmp_path / x, tmp_path / "model.csv") for x in ("model", "linear"))
    np.testing.assert_allclose(stack, linear, atol=0.03)


def test_the_network_does_not_undo_a_shift_of_the_level(tmp_path):
    log = write(tmp_path / "log.csv", agreeing_rows(2000))
    learner = fitted(log, label="click", model="stack")[0].learner
    _, batch = read(log, label="click", cross=learner.setup.schema.crosses)
    before = learner.outputs(batch)
    learner.shift(1.5)
    np.testing.assert_allclose(learner.outputs(batch), before + 1.5, atol=1e-4)


def test_a_short_log_that_ends_without_the_rare_label_keeps_its_rate(tmp_path):
    rows = table(click=[1, *[0] * 19] * 12 + [0] * 60, site=words("s", np.arange(300) % 7))
    train(tmp_path, rows, *STACK)
    assert predictions(tmp_path / "model", tmp_path / "model.csv").mean() > 0.02


def test_no_pass_sees_the_label_of_a_row_before_it_learns_it(tmp_path):
    random = np.random.default_rng(0)
    rows = table(click=random.integers(2, size=2000), unique=words("u", range(2000)))
    train(tmp_path, rows, *STACK, "--hold-out", "none", "--epochs", 6)
    curve = as_json("inspect", tmp_path / "model")["curve"]
    assert curve[-1]["rows"] == 12_000 and min(point["train"] for point in curve) > 0.68


def test_the_model_does_not_depend_on_batches_or_threads(tmp_path):
    schema, batch = read(write(tmp_path / "log.csv", click_rows(1500)), label="click")
    results = []
    for size, threads in ((1500, 1), (37, 2)):
        setup = Setup(schema, Settings(l1=0, entry=None, seed=0), threads=threads)
        learner = StackLearner.new(setup, batch)
        pieces = (batch.slice(start, start + size) for start in range(0, len(batch), size))
        progressive = [outputs for _, outputs in learner.learn(pieces, Pass())]
        results.append(np.concatenate([*progressive, learner.outputs(batch)]))
    np.testing.assert_array_equal(*results)


def test_passes_over_a_second_log_count_both_logs_once(tmp_path):
    first, second = (write(tmp_path / f"{n}.csv", paired_rows(500, n)) for n in range(2))
    options = {"label": "click", "model": "stack", "hold_out": "none", "epochs": 3}
    model, _ = fitted(second, fitted(first, **options)[0], **options)
    beliefs = model.learner.host_table()
    seen = sum(shard.used_rows[:, beliefs.spans["seen"]].sum() for shard in beliefs.shards)
    assert seen == pytest.approx(1000 * len(model.schema.field_names))


def test_a_long_log_streams_once_with_the_crosses_that_its_first_rows_prove(tmp_path, monkeypatch):
    monkeypatch.setattr(Stack, "streams_from", 2000)
    monkeypatch.setattr(Stack, "crosses_freely_up_to", 1000)
    summary = train(tmp_path, paired_rows(3000), *STACK)
    assert (summary["epochs"], summary["valid"], summary["shuffled"]) == (1, None, False)
    assert [column["name"] for column in summary["columns"]] == ["a", "c", "b", "a:b"]
    assert scores(tmp_path, paired_rows(1000, seed=1))["auc"] > 0.88


def test_the_estimator_goes_on_row_by_row_and_loads_no_torch(tmp_path):
    script = """
        import sys
        import manyhot as mh
        rows = [{"a": f"a{n % 2}", "b": f"b{n // 2 % 2}"} for n in range(400)]
        labels = [(n + n // 2) % 2 for n in range(400)]
        model = mh.Classifier(model="stack").fit(rows, labels)
        model.partial_fit(rows[:1], labels[:1])
        assert model.predict(rows[:4]).tolist() == labels[:4]
        assert "torch" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(script)], check=True)


def test_the_summaries_point_to_the_stack_and_say_what_it_kept(tmp_path):
    log = write(tmp_path / "log.csv", paired_rows(1000))
    arguments = "train", log, "--label", "click", "--out", tmp_path / "model", "--overwrite"
    assert "--model stack" in printed(*arguments)
    assert "of its corrections apply" in printed(*arguments, *STACK)


def test_notes_are_not_counted_as_weights(tmp_path):
    summary = train(tmp_path, agreeing_rows(1000), *STACK, "--l1", 1)
    assert 0 < summary["nonzero_weights"] < summary["ids"]
    assert as_json("inspect", tmp_path / "model")["nonzero_weights"] == summary["nonzero_weights"]


def test_a_half_precision_export_predicts_nearly_the_same(tmp_path):
    train(tmp_path, agreeing_rows(4000), *STACK)
    printed("export", tmp_path / "model", "--out", tmp_path / "small", "--int8")
    later = write(tmp_path / "later.csv", agreeing_rows(200, seed=1))
    whole, small = (predictions(tmp_path / name, later) for name in ("model", "small"))
    np.testing.assert_allclose(small, whole, atol=2e-3)
