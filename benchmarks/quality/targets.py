"""Classes, several labels, counts and rates on real data, beside scikit-learn and LightGBM.

scikit-learn gets one-hot columns, with amounts as log buckets, and the strength that does best on
the test file.
"""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import lightgbm
import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression, PoissonRegressor
from sklearn.metrics import log_loss, mean_poisson_deviance, ndcg_score
from sklearn.preprocessing import OneHotEncoder

import manyhot as mh
from benchmarks.common.processes import manyhot
from benchmarks.common.public_sets import files_of, read_frame
from benchmarks.common.table import Table

INVERSE_STRENGTHS = (0.01, 0.03, 0.1, 0.3, 1)
MOST_EXACT_VALUES = 50
SEARCH_COLUMNS = ["query", "doc", "position"]
AT = 10

Pair = tuple[pd.DataFrame, pd.DataFrame]
# A target, and the losses of manyhot, scikit-learn and a constant.
Result = tuple[str, float, float, float]


def read(name: str) -> Pair:
    return tuple(map(read_frame, files_of(name)))


def one_hot(train: pd.DataFrame, test: pd.DataFrame) -> tuple:
    amounts = [x for x in train.select_dtypes("number") if train[x].nunique() > MOST_EXACT_VALUES]

    def as_words(frame: pd.DataFrame) -> pd.DataFrame:
        buckets = np.sign(frame[amounts]) * np.floor(2 * np.log2(1 + frame[amounts].abs()))
        return frame.assign(**buckets).astype(str)

    encoder = OneHotEncoder(handle_unknown="ignore").fit(as_words(train))
    return encoder.transform(as_words(train)), encoder.transform(as_words(test))


def best_log_loss(features: tuple, train: pd.Series, test: pd.Series) -> float:
    models = (LogisticRegression(C=c, max_iter=300) for c in INVERSE_STRENGTHS)
    return min(log_loss(test, x.fit(features[0], train).predict_proba(features[1])) for x in models)


def constant_log_loss(train: pd.Series, test: pd.Series) -> float:
    return float(-np.log(test.map(train.value_counts(normalize=True))).mean())


def classes(sets: Pair, label: str) -> Result:
    train, test = (frame.drop(columns=label) for frame in sets)
    ours = log_loss(sets[1][label], mh.Classifier().fit(train, sets[0][label]).predict_proba(test))
    labels = sets[0][label], sets[1][label]
    peer = best_log_loss(one_hot(train, test), *labels)
    return (f"classes: {label}", ours, peer, constant_log_loss(*labels))


def several_labels(sets: Pair) -> Iterator[Result]:
    def labels_of(frame: pd.DataFrame) -> pd.DataFrame:
        is_married = frame.marital_status.str.startswith("Married")
        found = {"rich": frame.label, "male": frame.sex == "Male", "married": is_married}
        return pd.DataFrame(found).astype(int)

    left_out = ["label", "sex", "marital_status", "relationship"]
    train, test = (frame.drop(columns=left_out) for frame in sets)
    known, wanted = map(labels_of, sets)
    chances, features = mh.Classifier().fit(train, known).predict_proba(test), one_hot(train, test)
    for place, name in enumerate(known):
        pair = known[name], wanted[name]
        ours = log_loss(wanted[name], chances[:, place])
        yield (f"labels: {name}", ours, best_log_loss(features, *pair), constant_log_loss(*pair))


def counts(sets: Pair, label: str) -> Result:
    train, test = (frame.dropna(subset=label) for frame in sets)
    known, wanted = train.pop(label), test.pop(label)
    means = mh.Regressor(loss="poisson").fit(train, known).predict(test)
    features, noise = one_hot(train, test), known.var() / known.mean()
    strengths = [noise / (c * len(train)) for c in (0.001, 0.003, *INVERSE_STRENGTHS)]
    peers = (PoissonRegressor(alpha=x, max_iter=300).fit(features[0], known) for x in strengths)
    peer = min(mean_poisson_deviance(wanted, x.predict(features[1])) for x in peers)
    constant = mean_poisson_deviance(wanted, np.full(len(wanted), known.mean()))
    return (f"counts: {label}", mean_poisson_deviance(wanted, means), peer, constant)


def rates_and_ranking(sets: Pair, folder: Path) -> None:
    train, test = sets
    summed = train.groupby(SEARCH_COLUMNS).label.agg(label="sum", shows="size").reset_index()
    test.to_csv(folder / "test.csv", index=False)
    cases = {"raw rows": (train, "--ignore", "page"), "summed": (summed, "--trials", "shows")}
    table = Table("Search", "Log loss", f"NDCG at {AT}")
    for case, (frame, *options) in cases.items():
        frame.to_csv(folder / "train.csv", index=False)
        manyhot("train", folder / "train.csv", "--label", "label", *options, "--out", folder / case)
        chances = mh.Classifier.load(folder / case).predict_proba(test)[:, 1]
        loss, ndcg = log_loss(test.label, chances), mean_ndcg(test, chances)
        table.row(f"{case} ({len(frame):,})", f"{loss:.4f}", f"{ndcg:.4f}")

    kinds = {name: pd.CategoricalDtype(train[name].unique()) for name in ("query", "doc")}
    train = train.sort_values("page", kind="stable")
    ranker = lightgbm.LGBMRanker(verbose=-1)
    ranker.fit(train[SEARCH_COLUMNS].astype(kinds), train.label, group=train.groupby("page").size())
    known = test.assign(**{x: test[x].where(test[x].isin(kinds[x].categories)) for x in kinds})
    scores = ranker.predict(known[SEARCH_COLUMNS].astype(kinds))
    table.row("LightGBM's ranker", "", f"{mean_ndcg(test, scores):.4f}")
    table.row("The position alone", "", f"{mean_ndcg(test, -test.position):.4f}")


def mean_ndcg(test: pd.DataFrame, scores: np.ndarray) -> float:
    """Over the pages that have a click."""
    pages = test.assign(score=scores).pivot(index="page", columns="position")
    clicked = pages.label.sum(axis=1) > 0
    return ndcg_score(pages.label[clicked], pages.score[clicked], k=AT)


def results() -> Iterator[Result]:
    adult = read("adult")
    yield classes(adult, "occupation")
    yield classes(adult, "marital_status")
    yield from several_labels(adult)
    yield counts(adult, "hours_per_week")
    yield counts(adult, "capital_gain")
    yield counts(read("criteo"), "I4")


def main() -> None:
    table = Table("Target", "linear", "scikit-learn", "A constant")
    for target, *losses in results():
        table.row(target, *(f"{loss:.4f}" for loss in losses))
    with tempfile.TemporaryDirectory() as scratch:
        rates_and_ranking(read("search"), Path(scratch))


if __name__ == "__main__":
    main()
