"""What a model's choices would have earned, from a log of another's."""

import numpy as np
import pandas as pd
import pytest
from logs import as_json, command, printed, refusal

import manyhot as mh

SEGMENTS, ITEMS = 6, 3
RATES = np.random.default_rng(0).uniform(0.05, 0.6, (SEGMENTS, ITEMS))
UNEVEN = np.array([0.6, 0.3, 0.1])
JUDGED = "--group", "request", "--chance", "p"


def offers(requests, seed, chances=UNEVEN, rates=RATES):
    random = np.random.default_rng(seed)
    segments = random.integers(SEGMENTS, size=requests)
    items = random.choice(ITEMS, requests, p=chances)
    log = pd.DataFrame({"request": np.arange(requests), "segment": segments})
    log = log.merge(pd.DataFrame({"item": range(ITEMS)}), how="cross")
    chosen = np.arange(requests) * ITEMS + items
    log.loc[chosen, "p"] = chances[items]
    log.loc[chosen, "click"] = 1.0 * (random.random(requests) < rates[segments, items])
    return log


def saved(path, log):
    log.to_csv(path, index=False)
    return path


def trained(path, *options, log):
    ignored = "--ignore", "request", "--ignore", "p"
    as_json("train", saved(path.with_suffix(".csv"), log), *ignored, *options, "--out", path)
    return path


@pytest.fixture(scope="module")
def good(folder):
    options = "--label", "click", "--cross", "segment:item"
    return trained(folder / "good", *options, log=offers(3000, 1000))


@pytest.fixture(scope="module")
def blind(folder):
    """All candidates tie."""
    return trained(folder / "blind", "--label", "click", "--ignore", "item", log=offers(3000, 1000))


def true_reward(model):
    rows = [{"segment": x, "item": item} for x in range(SEGMENTS) for item in range(ITEMS)]
    scores = mh.Classifier.load(model).decision_function(rows).reshape(RATES.shape)
    return RATES[scores == scores.max(1, keepdims=True)].mean()


def test_the_estimate_is_the_doubly_robust_one_in_any_order_of_rows(tmp_path, good):
    log = offers(500, 1)
    log["q"] = mh.Classifier.load(good).predict_proba(log)[:, 1]
    log["best"] = log.groupby("request").q.transform("max")
    chosen = log.dropna()
    ratios = (chosen.q == chosen.best) / chosen.p
    shuffled = saved(tmp_path / "log.csv", log.sample(frac=1, random_state=0))
    found = as_json("eval", good, shuffled, *JUDGED)["policy"]
    assert found["reward"] == pytest.approx(
        (chosen.best + ratios * (chosen.click - chosen.q)).mean()
    )
    assert found["logged"] == pytest.approx(chosen.click.mean())
    assert found["effective_requests"] == pytest.approx(ratios.sum() ** 2 / (ratios**2).sum())
    assert (found["requests"], found["too_thin"]) == (500, None)


def test_the_intervals_cover_the_truth(tmp_path, good, blind):
    truth = true_reward(good)
    truths = truth, truth - true_reward(blind)
    covered = []
    for seed in range(100):
        log = saved(tmp_path / "log.csv", offers(400, seed))
        found = as_json("eval", good, log, *JUDGED, "--against", blind, "--threads", 1)
        intervals = found["policy"]["interval"], found["against"]["policy"]["interval"]
        covered.append([a <= x <= b for x, (a, b) in zip(truths, intervals, strict=True)])
    assert np.mean(covered, 0) == pytest.approx(0.95, abs=0.045)


def test_the_gate_goes_by_the_reward(tmp_path, good, blind):
    log, gate = saved(tmp_path / "log.csv", offers(3000, 1)), "--fail-if-worse"
    assert "reward: +0," in printed("eval", good, log, *JUDGED, "--against", good, gate)
    assert "model is better" in printed("eval", good, log, *JUDGED, "--against", blind, gate)
    status, _, error = command("eval", blind, log, *JUDGED, "--against", good, gate)
    assert (status, "clearly worse" in error) == (3, True)


@pytest.mark.parametrize(
    ("log", "words"),
    [
        (offers(40, 1), "effective requests"),
        (offers(3000, 1, np.array([0, 1.0, 0])), "did not try"),
        (offers(3000, 1, rates=RATES / 1000), "rewards are the same"),
    ],
)
def test_a_thin_log_says_so_and_fails_the_gate(tmp_path, good, log, words):
    arguments = "eval", good, saved(tmp_path / "log.csv", log), *JUDGED
    assert words in printed(*arguments)
    status, _, error = command(*arguments, "--against", good, "--fail-if-worse")
    assert (status, words in error) == (3, True)


def test_neither_model_may_read_the_chances(tmp_path, good):
    log, leaky = saved(tmp_path / "log.csv", offers(500, 1)), tmp_path / "leaky"
    as_json("train", log, "--label", "click", "--role", "p:amount", "--out", leaky)
    later = saved(tmp_path / "later.csv", offers(500, 2))
    for model, other in ((leaky, good), (good, leaky)):
        assert f"{leaky} reads 'p'" in refusal("eval", model, later, *JUDGED, "--against", other)


FAULTS = {
    "above 0": lambda log: log.assign(p=log.p * 0),
    "at most 1": lambda log: log.assign(p=log.p * 100),
    "'often'": lambda log: log.assign(p=log.p.map({0.1: "often", 0.3: 0.3, 0.6: 0.6})),
    "has no label": lambda log: log.assign(click=log.click.replace(0, np.nan)),
    "has a label": lambda log: log.assign(click=log.click.fillna(0)),
    "only one is chosen": lambda log: log.assign(request=log.request // 2),
    "every candidate": lambda log: log.dropna(),
    "too small": lambda log: log.assign(p=log.p / 2),
}


@pytest.mark.parametrize("words", FAULTS)
def test_chances_that_cannot_be_are_refused(tmp_path, good, words):
    log = saved(tmp_path / "log.csv", FAULTS[words](offers(500, 1)))
    assert words in refusal("eval", good, log, *JUDGED)


@pytest.mark.parametrize("target", ["--label click --label buy", "--label outcome --loss softmax"])
def test_several_outputs_are_judged_by_their_values(tmp_path, target):
    log = offers(1000, 1)
    log["buy"] = log.click * (log.request % 3 == 0)
    log["outcome"] = (log.click + log.buy).map({0: "none", 1: "click", 2: "buy"})
    unused = ["click", "buy"] if "outcome" in target else ["outcome"]
    model = trained(tmp_path / "model", *target.split(), log=log.drop(columns=unused))
    arguments = "eval", model, saved(tmp_path / "log.csv", log), *JUDGED
    assert "--value" in refusal(*arguments)
    found = as_json(*arguments, "--value", "buy=20")["policy"]
    assert found["logged"] == pytest.approx(20 * log.buy.mean())
    assert found["interval"][0] < found["reward"] < found["interval"][1]
