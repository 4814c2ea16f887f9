import pickle

import numpy as np
import pytest
import torch
from logs import click_rows, fitted, predictions, printed, read, refusal, write
from training.support import DEEP, history_rows, paired_rows, saved, scores, table, train


@pytest.mark.parametrize("kind", DEEP)
def test_a_deep_model_learns_what_the_linear_one_cannot(tmp_path, kind):
    summary = train(tmp_path, paired_rows(3000), "--model", kind, "--cross", "none")
    assert [column["name"] for column in summary["columns"]] == ["a", "c", "b"]
    # The best possible is 0.27, and a linear model gets 0.69.
    assert scores(tmp_path, paired_rows(2000, seed=1))["log_loss"] < 0.31


def test_hundreds_of_columns_do_not_make_it_diverge(tmp_path):
    def rows(count, seed):
        random = np.random.default_rng(seed)
        counts = random.poisson(2, (500, count))
        click = random.logistic(size=count) < counts[0] - counts[1]
        return table(click=click.astype(int), **{f"c{n}": x for n, x in enumerate(counts)})

    train(tmp_path, rows(1500, 0), "--model", "deepfm", "--epochs", 4, "--hold-out", "none")
    assert scores(tmp_path, rows(400, 1))["log_loss"] < 0.68


def test_din_finds_its_columns_and_the_matching_item(tmp_path):
    options = "--multi", "seen:|", "--model", "din", "--epochs", 12, "--no-refit"
    summary = train(tmp_path, history_rows(4000), *options)
    assert (summary["settings"]["history"], summary["settings"]["item"]) == ("seen", "item")
    assert len(saved(tmp_path / "model", "items", "id")) == 12
    assert scores(tmp_path, history_rows(1000, seed=1))["log_loss"] < 0.1


def test_din_notices_a_candidate_that_is_itself_in_the_history(tmp_path):
    def rows(seed):
        random = np.random.default_rng(seed)
        seen, other = random.integers(5000, size=(3000, 6)), random.integers(5000, size=3000)
        click = random.integers(2, size=3000)
        histories = ["|".join(map(str, ids)) for ids in seen]
        return table(click=click, item=np.where(click, seen[:, 2], other), seen=histories)

    train(tmp_path, rows(0), "--multi", "seen:|", "--model", "din", "--epochs", 6, "--no-refit")
    assert scores(tmp_path, rows(1))["log_loss"] < 0.15


def test_the_result_follows_the_seed_and_not_the_threads(tmp_path):
    def trained(*options):
        train(tmp_path, click_rows(), "--model", "deepfm", "--epochs", 2, "--overwrite", *options)
        return predictions(tmp_path / "model", tmp_path / "model.csv").tolist()

    before = torch.get_rng_state(), torch.get_num_threads()
    assert trained("--threads", 1) == trained("--threads", 3) != trained("--seed", 1)
    assert torch.equal(torch.get_rng_state(), before[0])
    assert torch.get_num_threads() == before[1]


def test_the_unit_of_weights_does_not_matter_and_their_ratio_does(tmp_path):
    def mean_prediction(negative, positive):
        rows = [row | {"w": positive if row["click"] else negative} for row in click_rows()]
        train(tmp_path, rows, "--model", "fm", "--weight", "w", "--epochs", 2, "--overwrite")
        return predictions(tmp_path / "model", tmp_path / "model.csv").mean()

    plain = mean_prediction(1, 1)
    assert mean_prediction(1e-9, 1e-9) == pytest.approx(plain, abs=1e-4)
    assert mean_prediction(1, 5) > plain + 0.15


@pytest.mark.parametrize("kind", ["linear", "deepfm"])
def test_going_on_from_disk_memory_or_a_pickle_is_the_same(tmp_path, kind):
    days = [write(tmp_path / f"{day}.csv", click_rows(700, seed=day)) for day in (1, 2)]
    options = {"model": kind, "epochs": 3}
    first, _ = fitted(days[0], label="click", **options)
    first.save(tmp_path / "model")
    copy = pickle.loads(pickle.dumps(first))
    results = [fitted(days[1], x, **options) for x in (first, copy)]
    results.append(fitted(days[1], start_from=tmp_path / "model", **options))
    _, batch = read(days[0], label="click")
    for model, summary in results:
        assert (summary["total_rows"], model.learner.baseline.rows) == (1400, 1400)
        np.testing.assert_array_equal(*(x.scorer.outputs(batch) for x in (model, results[0][0])))


def test_bounds_on_the_tables_hold(tmp_path):
    rows = [row | {"user": f"u{number // 2}"} for number, row in enumerate(click_rows())]
    options = "--model", "deepfm", "--epochs", 1, "--overwrite"
    free = train(tmp_path, rows, *options)
    bounded = train(tmp_path, rows, *options, "--max-rows", 300)
    assert free["embeddings"] > 1000 > 300 >= max(bounded["ids"], bounded["embeddings"])
    assert train(tmp_path, rows, *options, "--entry", "count_filter_entry:3")["waiting_ids"] >= 1000
    assert train(tmp_path, rows, *options, "--l1", 2)["nonzero_weights"] < free["ids"] / 5


def test_the_summary_reads_well(tmp_path):
    log = write(tmp_path / "log.csv", click_rows(500))
    text = printed("train", log, "--label", "click", "--model", "fm", "--out", tmp_path / "m")
    for words in ("100 random rows", "then again on all rows", "Validation log loss"):
        assert words in text


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--model forest", "one of linear, stack, fm, deepfm, dcn, din"),
        ("--hashed-weights 100", "--hashed-weights is for deep models"),
        ("--model fm --hashed-weights 3", "from 16"),
        ("--model fm --hashed-weights 100 --max-rows 5", "--max-rows bounds a table"),
        ("--model fm --dim 0", "--dim must be"),
        ("--model fm --item user", "for --model din"),
        ("--model din", "--multi"),
        ("--model din --multi site:|", "--history and --item"),
        ("--model din --multi site:| --item usr", "no column 'usr'"),
        ("--model fm --device tpu", "cpu, cuda or cuda:N"),
        ("--model fm --device cuda:99", "needs a GPU"),
        ("--epochs 0", "at least 1"),
        ("--hold-out group", "group:COLUMN"),
        ("--hold-out group:usr", "no column 'usr'"),
        ("--hold-out none --cross auto", "needs validation rows"),
        ("--negative-rate 0", "above 0"),
        ("--sampled-at nan", "above 0"),
        ("--negative-rate 0.5 --loss squared", "two classes"),
        ("--checkpoint-every 0", "at least 1"),
        ("--forget-after -1", "at least 0"),
    ],
)
def test_bad_options_are_refused(tmp_path, options, words):
    log = write(tmp_path / "log.csv", click_rows(200))
    out = tmp_path / "model"
    assert words in refusal("train", log, "--label", "click", "--out", out, *options.split())
    assert not out.exists()


@pytest.mark.parametrize("option", ["--model dcn", "--dim 4", "--hashed-weights 100"])
def test_a_trained_model_keeps_its_shape(tmp_path, option):
    train(tmp_path, click_rows(200), "--model", "fm", "--epochs", 1)
    again = "train", tmp_path / "model.csv", "--from", tmp_path / "model", "--out", tmp_path / "m"
    assert f"{option.split()[0]} differs" in refusal(*again, *option.split())


def test_din_takes_no_second_history_for_the_item(tmp_path):
    rows = history_rows(200)
    for row, other in zip(rows, history_rows(200, seed=1), strict=True):
        row |= {"item": row["item"] % 4, "skipped": other["seen"]}
    assert train(tmp_path, rows, "--model", "din", "--epochs", 1)["settings"]["item"] == "item"


@pytest.mark.parametrize("options", [("--epochs", 1), ("--hold-out", "none")])
def test_a_single_pass_learns_the_weights_nearly_as_well_as_linear(tmp_path, options):
    effects = np.random.default_rng(0).normal(size=300)

    def rows(seed):
        random = np.random.default_rng(seed)
        users = random.integers(len(effects), size=6000)
        click = random.logistic(size=len(users)) < effects[users]
        return table(click=click.astype(int), user=[f"u{user}" for user in users])

    losses = []
    for model in ("linear", "fm"):
        train(tmp_path, rows(1), "--model", model, "--overwrite", *options)
        losses.append(scores(tmp_path, rows(2))["log_loss"])
    assert losses[1] < losses[0] + 0.02
