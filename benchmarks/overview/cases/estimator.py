"""Classifier and Regressor, beside one pass of scikit-learn's SGD behind its own encoders."""

import pickle
from collections.abc import Iterator
from pathlib import Path

import polars as pl
from sklearn.feature_extraction import FeatureHasher
from sklearn.linear_model import SGDClassifier, SGDRegressor
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import OneHotEncoder

import manyhot as mh
from benchmarks.overview.cases import Case
from benchmarks.overview.cases.shop import PLAIN, shop_log

ONE_HOT, HASHED = "`OneHotEncoder`, SGD", "`FeatureHasher`, SGD"


def _sgd() -> SGDClassifier:
    return SGDClassifier("log_loss", max_iter=1, tol=None)


def _one_hot(learner: object = None) -> Pipeline:
    return make_pipeline(OneHotEncoder(handle_unknown="ignore"), learner or _sgd())


def cases(large: bool, folder: Path) -> Iterator[Case]:
    frame = shop_log(200_000 if large else 100)
    X, y = frame[PLAIN], frame["click"].to_numpy()
    rows = X.to_dict("records")
    codes = X.apply(lambda column: column.factorize()[0]).to_numpy()
    hasher = FeatureHasher()
    sparse = hasher.transform(rows)

    def fit(name: str, peer: str, data: object, theirs: object) -> Case:
        ours = mh.Classifier()
        return Case(f"`fit`, {name}", peer, lambda: ours.fit(data, y), lambda: theirs.fit(data, y))

    yield fit("pandas", ONE_HOT, X, _one_hot())
    yield fit("Polars", ONE_HOT, pl.from_pandas(X), _one_hot())
    yield fit("NumPy", ONE_HOT, codes, _one_hot())
    yield fit("dicts", HASHED, rows, make_pipeline(hasher, _sgd()))
    yield fit("sparse", "SGD", sparse, _sgd())
    regressor = _one_hot(SGDRegressor(max_iter=1, tol=None))
    yield Case(
        "`Regressor.fit`",
        ONE_HOT,
        lambda: mh.Regressor().fit(X, frame["bought"]),
        lambda: regressor.fit(X, frame["bought"]),
    )

    model = mh.Classifier().fit(X, y)
    one_hot = _one_hot().fit(X, y)
    sgd = _sgd().fit(sparse, y)
    yield Case(
        "`partial_fit`, dicts",
        HASHED,
        lambda: model.partial_fit(rows, y),
        lambda: sgd.partial_fit(hasher.transform(rows), y),
    )

    def from_frame() -> object:
        return one_hot.predict_proba(X)

    def from_dicts() -> object:
        return sgd.predict_proba(hasher.transform(rows))

    yield Case("`predict_proba`, pandas", ONE_HOT, lambda: model.predict_proba(X), from_frame)
    yield Case("`explain`", "the same", lambda: model.explain(X), from_frame)
    yield Case("`uncertainty`", "the same", lambda: model.uncertainty(X), from_frame)
    yield Case("`predict_proba`, dicts", HASHED, lambda: model.predict_proba(rows), from_dicts)
    context = {"user": rows[0]["user"]}
    candidates = X.drop(columns="user").to_dict("records")
    top_k = lambda: model.top_k(candidates, 10, context=context)  # noqa: E731
    yield Case("`top_k` with a context", "the same", top_k, from_dicts)
    choose = lambda: model.choose(candidates, context=context)  # noqa: E731
    yield Case("`choose` with a context", "the same", choose, from_dicts)

    def save_and_load() -> None:
        model.save(folder / "model", overwrite=True)
        mh.Classifier.load(folder / "model")

    def through_pickle() -> None:
        (folder / "pickle").write_bytes(pickle.dumps(one_hot))
        pickle.loads((folder / "pickle").read_bytes())

    yield Case("`save` and `load`", "`pickle`, not synced", save_and_load, through_pickle)
