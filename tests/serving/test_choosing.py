import os
from collections import Counter

import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st
from logs import printed

import manyhot as mh
from manyhot.errors import InputError
from manyhot.models.kinds import KINDS

ITEMS = [{"item": name} for name in "abcde"]
RATES = np.array([0.1, 0.3, 0.28, 0.05, 0.2])
CONTEXT = {"site": "news"}


def log(rows, rates=RATES):
    random = np.random.default_rng(0)
    items = random.integers(len(ITEMS), size=rows)
    return {
        "item": np.array(list("abcde"))[items],
        "site": random.choice(["news", "mail"], rows),
        "click": 1 * (random.random(rows) < rates[items]),
        "buy": 1 * (random.random(rows) < rates[::-1][items] / 4),
    }


def clicks(rows=300, rates=RATES, **options):
    return mh.Classifier(ignore=["buy"], **options).fit(log(rows, rates), "click")


class Draw(np.random.RandomState):
    def __init__(self, number):
        self.random = lambda: number


def chances(model, rows=ITEMS, **options):
    """Each row's, found by stepping through the draws."""
    found = []
    for place in range(len(rows)):
        draw = Draw(sum(found) + 1e-9)
        index, chance = model.choose(rows, context=CONTEXT, random_state=draw, **options)
        assert index == place
        found.append(chance)
    assert sum(found) == pytest.approx(1)
    return np.array(found)


@pytest.fixture(scope="module")
def small():
    return clicks()


@pytest.mark.parametrize("kind", [x for x in ("linear", "stack", "deepfm") if x in KINDS])
def test_a_model_and_its_export_choose_alike(tmp_path, kind):
    model = clicks(model=kind, epochs=1)
    model.save(tmp_path / "model")
    printed("export", tmp_path / "model", "--out", tmp_path / "export")
    assert chances(mh.Classifier.load(tmp_path / "export")) == pytest.approx(chances(model), 1e-3)


def test_the_stated_chances_are_the_frequencies(small):
    random = np.random.default_rng(0)
    drawn = Counter(small.choose(ITEMS, context=CONTEXT, random_state=random) for _ in range(8000))
    assert len(drawn) == len(ITEMS)
    expected = [8000 * chance for _, chance in drawn]
    assert scipy.stats.chisquare([*drawn.values()], expected).pvalue > 0.01


@given(st.lists(st.sampled_from([*ITEMS, {"item": "new"}]), min_size=1, max_size=12))
def test_a_better_row_has_a_better_chance_and_equal_rows_the_same(small, rows):
    rates, found = small.predict_proba(rows, context=CONTEXT)[:, 1], chances(small, rows)
    assert (np.sign(rates[:, None] - rates) == np.sign(found[:, None] - found)).all()


@pytest.mark.parametrize("scale", [1, 0.03])
def test_exploring_falls_to_a_small_cost_and_stays_there(scale):
    def cost(rows):
        model = clicks(rows, RATES * scale)
        rates = model.predict_proba(ITEMS, context=CONTEXT)[:, 1]
        return 1 - chances(model) @ rates / rates.max()

    assert cost(300) > 0.02
    assert 0.005 < cost(300_000) < 0.02


@pytest.mark.parametrize("loss", ["squared", "poisson"])
def test_the_unit_of_a_number_does_not_matter(loss):
    rows = log(500)
    labels = rows.pop("click") + 3 * rows.pop("buy")
    cents, euros = (mh.Regressor(loss=loss).fit(rows, labels * unit) for unit in (1000, 0.1))
    assert chances(cents) == pytest.approx(chances(euros), 0.02)
    assert chances(euros).min() < 0.05


def test_values_rank_and_choose_by_worth(small):
    model = mh.Classifier().fit(log(20_000), ["click", "buy"])
    predictions = model.predict_proba(ITEMS, context=CONTEXT)
    for values in ({"click": 1, "buy": 0}, {"click": 1, "buy": 20}, {"click": -1, "buy": 0}):
        order = np.argsort(-predictions @ [*values.values()])
        best, indices = model.top_k(ITEMS, 3, context=CONTEXT, values=values)
        assert (best, [*indices]) == (pytest.approx(predictions[order[:3]]), [*order[:3]])
        assert [*np.argsort(-chances(model, values=values))] == [*order]
    assert chances(small, values={"click": 7}) == pytest.approx(chances(small))
    for values, words in ((None, "worth"), ({"by": 1}, "'by'"), ({"buy": np.nan}, "finite")):
        with pytest.raises(InputError, match=words):
            model.choose(ITEMS, context=CONTEXT, values=values)
    with pytest.raises(InputError, match="no row"):
        small.choose([])


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_seed_repeats_a_draw_and_a_fork_does_not(small):
    def draws(seed=None):
        alike = [ITEMS[0] | CONTEXT] * 100
        return bytes(small.choose(alike, random_state=seed)[0] for _ in range(20))

    assert draws(5) == draws(5)
    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            os.write(writing, draws())
        finally:
            os._exit(0)
    os.close(writing)
    os.waitpid(child, 0)
    with os.fdopen(reading, "rb") as pipe:
        assert pipe.read() not in (b"", draws())
