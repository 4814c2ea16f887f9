from collections import defaultdict

import numpy as np
import pytest
from logs import click_rows, read, write
from sklearn.metrics import log_loss

import manyhot as mh
from manyhot.models.learner import Pass, Setup
from manyhot.models.linear.learner import BETAS, RATES, LinearLearner
from manyhot.models.settings import Settings


def textbook_ftrl(batch, l1):
    """FTRL-proximal as published, in every lane, over a running base rate."""
    z, n = (defaultdict(lambda: np.zeros(len(RATES))) for _ in range(2))

    def weight(key):
        shrunk = np.sign(z[key]) * np.maximum(np.abs(z[key]) - l1, 0)
        return -shrunk * RATES / (BETAS + np.sqrt(n[key]))

    for row, label in enumerate(batch.labels):
        one, positives = batch.slice(row, row + 1), batch.labels[:row].sum()
        keys = ["bias", *zip(one.fields.tolist(), one.ids.tolist(), strict=True)]
        values = dict(zip(keys, [1, *one.values], strict=True))
        logit = np.log((positives + 1) / (row - positives + 1))
        logit = logit + sum(weight(key) * value for key, value in values.items())
        for key, value in values.items():
            grad = (1 / (1 + np.exp(-logit)) - label) * value
            z[key] += grad - (np.sqrt(n[key] + grad**2) - np.sqrt(n[key])) / RATES * weight(key)
            n[key] += grad**2
    return {key: weight(key) for key in z if key != "bias"}


@pytest.fixture
def log(tmp_path):
    rows = [row | {"tags": f"a{n % 3}|b{n % 5}"} for n, row in enumerate(click_rows(400))]
    return read(write(tmp_path / "log", rows), label="click", multi={"tags": "|"})


@pytest.mark.parametrize("l1", [0, 0.5])
def test_every_lane_is_textbook_ftrl(log, l1):
    schema, batch = log
    learner, wanted = (
        LinearLearner(Setup(schema, Settings(l1=l1, entry=None, seed=0))),
        textbook_ftrl(batch, l1),
    )
    list(learner.learn([batch], Pass()))
    fields, ids = zip(*wanted, strict=True)
    rows = learner.table.find(np.array(fields, np.int32), np.array(ids, np.int64))
    assert learner.table.rows[rows, : len(RATES)] == pytest.approx(
        np.array([*wanted.values()]), abs=2e-4
    )


def test_a_row_is_scored_before_its_label_is_seen_however_rows_are_batched(log):
    schema, batch = log
    setup = Setup(schema, Settings(l1=0, entry=None, seed=0), threads=2)

    def logits(batches):
        return np.concatenate([found for _, found in LinearLearner(setup).learn(batches, Pass())])

    whole = logits([batch])
    batch.labels[-1] = 1 - batch.labels[-1]
    assert (logits(batch.slice(at, at + 7) for at in range(0, 400, 7)) == whole).all()


def test_rows_of_a_thousand_columns_do_not_make_it_diverge():
    random = np.random.default_rng(0)
    table = random.poisson(1.5, (3000, 1000))
    labels = random.logistic(size=3000) < table[:, :5].sum(1) - 8
    model = mh.Classifier().fit(table[:2000], labels[:2000])
    assert log_loss(labels[2000:], model.predict_proba(table[2000:])) < np.log(2)
