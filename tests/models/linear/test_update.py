from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest
from logs import click_rows, read, write
from scipy.special import expit
from sklearn.metrics import log_loss

import manyhot as mh
from manyhot.models.learner import Pass, Setup
from manyhot.models.linear.learner import LinearLearner
from manyhot.models.settings import Settings


def plain_logits(batch, fields, l1):
    """The formulas of docs/linear.md, one number at a time. Each row is scored, then learned."""
    evidence, precision = defaultdict(float), defaultdict(float)
    bias = bias_precision = total = 0.0
    first_variance = 2 * len(batch) / np.square(batch.values).sum()
    logs, squares, slopes = np.zeros(fields + 1), np.ones(fields + 1), np.zeros(fields)
    for row, label in enumerate(batch.labels):
        one = batch.slice(row, row + 1)
        keys = list(zip(one.fields.tolist(), one.ids.tolist(), strict=True))
        x = one.values.astype(float)
        z, lam = (np.array([held[key] for key in keys]) for held in (evidence, precision))
        tau = first_variance * np.exp(logs[:-1] + logs[-1])
        s = 1 / (lam + 1 / tau[one.fields])
        w = (z - z.clip(-l1, l1)) * s
        c = np.where(x == 1, np.minimum((lam + 1e-3) / (total + 1e-3), 1), 0)
        bias_variance = 1 / (bias_precision + 0.25)
        m, v = bias + x @ w, bias_variance + (x * x * s * (1 - c)).sum()
        yield m

        u, step = m, 1
        while abs(step) >= 0.2:
            curvature = expit(u) * (1 - expit(u))
            step = np.clip((m - u - v * (expit(u) - label)) / (1 + v * curvature), -1, 1)
            u += step
        g, h = (u - m) / v, curvature / (1 + v * curvature)
        move = s * x * (1 - c) * g
        gained = x * x * h / (1 - s * (1 - c) * x * x * h)
        for i, key in enumerate(keys):
            evidence[key] += move[i] / s[i] + (w[i] + move[i]) * gained[i]
            precision[key] += gained[i]
        bias += bias_variance * g - c @ move
        bias_precision = (bias_precision + h / (1 - bias_variance * h)) * (1 - 11 / (row + 200))
        total += h

        np.add.at(slopes, one.fields, (g * w + (g * g - h) * x * s / 2) * x * s * (1 - c))
        if (row + 1) % 32 == 0:
            step = np.append(slopes / tau, (slopes / tau).sum())
            squares += step**2
            logs += 0.7 * step / np.sqrt(squares)
            slopes[:] = 0


def progressive(schema, batches, sample, l1=0):
    setup = Setup(schema, Settings(l1=l1, entry=None, seed=0), threads=2)
    learner = LinearLearner.new(setup, sample)
    outputs = [found for _, found in learner.learn(batches, Pass())]
    return learner, np.concatenate(outputs).ravel()


@pytest.fixture
def log(tmp_path):
    rows = [row | {"tags": f"a{n % 3}|b{n % 5}"} for n, row in enumerate(click_rows(400))]
    return read(write(tmp_path / "log", rows), label="click", multi={"tags": "|"})


@pytest.mark.parametrize("l1", [0, 0.5])
def test_the_kernel_follows_the_formulas(log, l1):
    schema, batch = log
    _, logits = progressive(schema, [batch], batch, l1)
    wanted = np.array(list(plain_logits(batch, len(schema.field_names), l1)))
    assert logits == pytest.approx(wanted, abs=1e-3)


@pytest.mark.parametrize("count", [3, 16, 19])
def test_each_of_several_labels_is_learned_as_it_would_be_alone(log, count):
    schema, batch = log
    random = np.random.default_rng(0)
    labels = (random.random((len(batch), count)) < random.random(count)).astype(batch.labels.dtype)

    def logits_of(chosen):
        rows = replace(batch, labels=labels[:, chosen].squeeze().copy())
        named = replace(schema, labels=tuple(map(str, chosen)))
        return progressive(named, [rows], rows, l1=0.1)[1].reshape(len(batch), -1)

    together = logits_of(range(count))
    order = random.permutation(count)
    assert logits_of(order) == pytest.approx(together[:, order], abs=1e-9)
    # Newton's steps go on until all outputs have settled, so there are more of them together.
    alone = np.hstack([logits_of([label]) for label in range(count)])
    assert np.abs(together - alone).mean() < 0.02


def test_a_row_is_scored_before_its_label_is_seen_however_rows_are_batched(log):
    schema, batch = log
    _, whole = progressive(schema, [batch], batch)
    batch.labels[-1] = 1 - batch.labels[-1]
    pieces = [batch.slice(at, at + 7) for at in range(0, 400, 7)]
    assert (progressive(schema, pieces, batch)[1] == whole).all()


@pytest.mark.parametrize("loss", ["logistic", "squared"])
@pytest.mark.parametrize("seed", range(4))
def test_no_label_weight_or_value_makes_a_weight_infinite(log, loss, seed):
    schema, batch = log
    random = np.random.default_rng(seed)

    def with_extremes(array, extremes):
        is_extreme = random.random(array.shape) < 0.1 ** (seed % 2 + 1)
        return np.where(is_extreme, random.choice(extremes, array.shape), array).astype(array.dtype)

    sizes = [1e-38, 1e-20, 1e10, 1e20, 3e38]
    signed = [0, *sizes, *np.negative(sizes)]
    batch = replace(
        batch,
        values=with_extremes(batch.values, signed),
        weights=with_extremes(batch.weights, sizes),
        labels=with_extremes(batch.labels, signed) if loss == "squared" else batch.labels,
    )
    sample = batch if seed < 2 else log[1]
    learner, outputs = progressive(replace(schema, loss=loss), [batch], sample)
    assert not np.isnan(outputs).any()
    with learner.packed() as packed:
        for parts in packed.groups.values():
            assert all(np.isfinite(array).all() for part in parts for array in part.values())


def test_rows_of_a_thousand_columns_do_not_make_it_diverge():
    random = np.random.default_rng(0)
    table = random.poisson(1.5, (3000, 1000))
    labels = random.logistic(size=3000) < table[:, :5].sum(1) - 8
    model = mh.Classifier().fit(table[:2000], labels[:2000])
    assert log_loss(labels[2000:], model.predict_proba(table[2000:])) < np.log(2)
