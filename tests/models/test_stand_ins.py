"""A value never seen scores as the new values of its column do."""

import functools

import numpy as np
import pandas as pd
import pytest
from logs import printed
from scipy.special import expit
from sklearn.metrics import log_loss

import manyhot as mh

KINDS = ["linear", "stack", "deepfm"]
QUICK = {"linear": {}, "stack": {"epochs": 1}, "deepfm": {"epochs": 1}}


def days_of_rows(days, seed):
    """Each day has a luck of its own, which grows towards the evening."""
    random = np.random.default_rng(seed)
    times = np.sort(random.uniform(0, days, 300 * days))
    day, share = times.astype(int), times % 1
    shop = random.integers(20, size=len(times))
    luck = random.normal(0, 1, days)[day] * share
    logits = 3 * share - 3 + luck + random.normal(0, 0.5, 20)[shop]
    stamps = pd.Timestamp("2026-01-05") + pd.to_timedelta(times, "D").round("s")
    rows = pd.DataFrame({"at": stamps, "shop": [f"s{n}" for n in shop]})
    return rows.assign(y=1 * (random.random(len(times)) < expit(logits))), day


@pytest.mark.parametrize("kind", KINDS)
def test_columns_in_runs_do_no_harm_on_later_days(kind):
    cut = 65  # A version starts on day 63, and a range of day numbers on day 64.
    rows, day = days_of_rows(cut + 30, seed=cut)
    versions = [f"v{n}" for n in day // 21]

    def later_loss(**columns):
        table = rows.assign(**columns)
        model = mh.Classifier(kind, **QUICK[kind]).fit(table[day < cut], "y")
        return log_loss(rows.y[day >= cut], model.predict_proba(table[day >= cut]))

    plain = later_loss()
    for columns in ({"day": day}, {"version": versions}, {"day": day, "version": versions}):
        assert later_loss(**columns) < plain + 0.015


@functools.cache
def shop_model(kind):
    random = np.random.default_rng(0)
    user, shop = random.zipf(1.3, 12_000) % 5000, random.integers(30, size=12_000)
    logits = random.normal(0, 0.5, 5000)[user] + random.normal(0, 0.4, 30)[shop] - 2
    rows = pd.DataFrame({"user": [f"u{n}" for n in user], "shop": [f"s{n}" for n in shop]})
    rows = rows.assign(noise=random.choice([*"abcdef"], len(rows)), country="US")
    labels = 1 * (random.random(len(rows)) < expit(logits))
    return mh.Classifier(kind, **QUICK[kind]).fit(rows[:10_000], labels[:10_000]), rows[10_000:]


@pytest.mark.parametrize("kind", KINDS)
def test_a_new_value_scores_as_an_average_one(kind):
    model, rows = shop_model(kind)
    usual = model.decision_function(rows).mean()
    for column, within in {"country": 0.001, "noise": 0.05, "shop": 0.1}.items():
        new = model.decision_function(rows.assign(**{column: "new"}))
        assert new.mean() == pytest.approx(usual, abs=within)


@pytest.mark.parametrize("kind", KINDS)
def test_a_column_that_says_nothing_has_no_effect(kind):
    model, rows = shop_model(kind)
    effects = pd.DataFrame(model.explain(rows), columns=model.columns_)
    assert effects.country.abs().max() < 0.001
    assert effects.noise.abs().mean() < effects.shop.abs().mean() / 3
    assert effects.mean().abs().max() < 0.1


@pytest.mark.parametrize("kind", KINDS)
def test_new_values_score_alike_in_training_and_in_every_saved_form(tmp_path, kind):
    model, rows = shop_model(kind)
    rows = rows[:50].assign(shop="new", country="new")
    wanted = model.decision_function(rows)
    model.save(tmp_path / "model")
    printed("export", tmp_path / "model", "--out", tmp_path / "export")
    for name in ("model", "export"):
        loaded = mh.Classifier.load(tmp_path / name)
        np.testing.assert_allclose(loaded.decision_function(rows), wanted, atol=1e-5)
        requested = loaded.decision_function(rows.to_dict("records"))
        np.testing.assert_allclose(requested, wanted, atol=1e-5)
    validated = model._model.learner.outputs(*model._batches(rows))
    np.testing.assert_allclose(validated, wanted, atol=1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_a_model_of_one_day_keeps_its_rate_on_the_next(kind):
    rows = days_of_rows(30, seed=0)[0]
    rows["at"] = pd.Timestamp("2026-01-05") + (rows["at"] - rows["at"].dt.floor("D"))
    model = mh.Classifier(kind, epochs=2).fit(rows.sort_values("at"), "y")
    tomorrow = rows.assign(at=rows["at"] + pd.Timedelta(days=1))
    assert model.predict_proba(tomorrow)[:, 1].mean() / rows.y.mean() == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("kind", KINDS)
def test_a_small_odd_update_moves_a_model_little(tmp_path, kind):
    random = np.random.default_rng(0)
    shop = random.integers(20, size=9000)
    classes = (random.normal(0, 1.5, (20, 4))[shop] + random.gumbel(size=(9000, 4))).argmax(1)
    rows = pd.DataFrame({"shop": [f"s{n}" for n in shop], "y": np.array([*"ABCD"])[classes]})
    rows[:6000].to_csv(tmp_path / "first.csv", index=False)
    rows[6000:].query("y != 'A'")[:150].to_csv(tmp_path / "more.csv", index=False)
    first, updated = tmp_path / "first", tmp_path / "updated"
    options = "--label", "y", "--loss", "softmax", "--model", kind
    printed("train", tmp_path / "first.csv", *options, "--out", first)
    printed("train", tmp_path / "more.csv", "--from", first, "--out", updated)
    later = rows[7000:]
    before, after = (mh.Classifier.load(x).predict_proba(later) for x in (first, updated))
    assert log_loss(later.y, after) < log_loss(later.y, before) + 0.03


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("role", ["trials", "offset"])
def test_the_unit_of_an_exposure_does_not_matter(kind, role):
    random = np.random.default_rng(0)
    area, days = random.integers(10, size=3000), random.integers(1, 365, 3000)
    counts = random.poisson(np.exp(random.normal(-6, 0.5, 10))[area] * days)
    rows = pd.DataFrame({"area": [f"a{n}" for n in area]})

    def expected(exposures):
        table = rows.assign(e=exposures if role == "trials" else np.log(exposures))
        model = mh.Regressor(kind, loss="poisson", **{role: "e"}, **QUICK[kind]).fit(table, counts)
        return model.predict(table) * (exposures if role == "trials" else 1)

    in_days = expected(days)
    assert in_days.sum() == pytest.approx(counts.sum(), rel=0.05)
    for unit in (1 / 365, 86_400):
        np.testing.assert_allclose(expected(days * unit), in_days, rtol=0.03)
