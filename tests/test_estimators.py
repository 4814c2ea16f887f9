import pickle
import sys
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse
from logs import as_json, click_rows, predictions, printed, write
from sklearn.datasets import dump_svmlight_file
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import manyhot as mh

ROWS = click_rows(1500)
TABLE = pd.DataFrame(ROWS)
X, Y = TABLE.drop(columns="click"), TABLE.click
FORMS = {
    "pandas": X,
    "objects": X.astype(object),
    "nullable": X.replace("", None).convert_dtypes(),
    "polars": pl.DataFrame(ROWS).drop("click"),
    "arrow": pa.table(X),
    "dicts": X.to_dict("records"),
    "columns": X.to_dict("list"),
    "lists": X.astype(object).to_numpy().tolist(),
}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("estimator")
    log = write(folder / "log.csv", ROWS)
    as_json("train", log, "--label", "click", "--out", folder / "model")
    return folder / "model", log, predictions(folder / "model", log)


@pytest.mark.parametrize("form", FORMS)
def test_every_kind_of_table_gives_the_model_of_the_command(trained, form):
    model, _, wanted = trained
    for estimator in (mh.Classifier().fit(FORMS[form], Y), mh.Classifier.load(model)):
        chances = estimator.predict_proba(FORMS[form])
        assert chances[:, 1] == pytest.approx(wanted, abs=1e-6)
        assert chances.sum(1) == pytest.approx(1)


def test_the_command_opens_what_an_estimator_saved(tmp_path, trained):
    _, log, wanted = trained
    mh.Classifier().fit(TABLE, "click").save(tmp_path)
    assert predictions(tmp_path, log) == pytest.approx(wanted, abs=1e-6)
    assert as_json("eval", tmp_path, log)["rows"] == 1500
    with pytest.raises(ValueError, match="already holds a model"):
        mh.Classifier().fit(X, Y).save(tmp_path)
    with pytest.raises(ValueError, match=r"Classifier\.load"):
        mh.Regressor.load(tmp_path)


def test_partial_fit_equals_one_pass_through_pickles_and_folders(tmp_path, trained):
    estimator = mh.Classifier().partial_fit(X[:1000], Y[:1000])
    estimator = pickle.loads(pickle.dumps(estimator)).partial_fit(X[1000:1001], Y[1000:1001])
    estimator.save(tmp_path)
    estimator = mh.Classifier.load(tmp_path).partial_fit(X[1001:], Y[1001:])
    assert estimator.predict_proba(X)[:, 1] == pytest.approx(trained[2], abs=1e-6)
    served = pickle.loads(pickle.dumps(mh.Classifier.load(trained[0])))
    assert served.predict_proba(X)[:, 1] == pytest.approx(trained[2], abs=1e-6)


def test_classes_keep_their_values(tmp_path):
    words = Y.map({0: "no", 1: "yes"})
    mh.Classifier().fit(X, words).save(tmp_path)
    estimator = mh.Classifier.load(tmp_path)
    assert estimator.classes_.tolist() == ["no", "yes"]
    assert estimator.score(X, words) > 0.7


def test_sample_weights_move_the_prediction():
    heavy = mh.Classifier().fit(X, Y, sample_weight=1 + 9 * Y)
    assert heavy.predict_proba(X)[:, 1].mean() > Y.mean() + 0.2


def test_scikit_learns_tools():
    assert cross_val_score(mh.Classifier(), X, Y, scoring="roc_auc", cv=3).min() > 0.7
    grid = {"l1": np.array([0.0, 500.0]), "entry": [None, mh.CountFilterEntry(2)]}
    search = GridSearchCV(
        mh.Classifier(cross=[("user", "site")]), grid, scoring="neg_log_loss", cv=2
    )
    assert search.fit(X, Y).best_params_["l1"] == 0
    columns = X[["user", "site"]]
    pipeline = make_pipeline(OneHotEncoder(), mh.Classifier()).fit(columns, Y)
    assert pipeline.score(columns, Y) > 0.68


def test_a_sparse_matrix_equals_its_libsvm_file(tmp_path):
    matrix = scipy.sparse.random_array((1500, 40), density=0.1, rng=0).tocsr()
    matrix.data = matrix.data.round(2) * 8
    matrix.indices, matrix.indptr = matrix.indices.astype("i4"), matrix.indptr.astype("i4")
    dump_svmlight_file(matrix, Y, str(log := tmp_path / "log"))
    as_json("train", log, "--out", tmp_path / "model")
    fitted = mh.Classifier().fit(matrix.tocoo(), Y)
    wanted = predictions(tmp_path / "model", log)
    for form in (matrix, matrix.toarray()):
        assert fitted.predict_proba(form)[:, 1] == pytest.approx(wanted, abs=1e-6)


@pytest.mark.parametrize("model", ["linear", "deepfm"])
def test_regressor(model):
    y = 1000 + 50 * (X.user % 7) + 20 * np.log(X.price)
    estimator = mh.Regressor(model).fit(X[:1200], y[:1200], valid=None)
    assert estimator.score(X[1200:], y[1200:]) > 0.8


@pytest.mark.parametrize(
    ("table", "labels", "words"),
    [
        (X, Y[:-1], "1,499"),
        (X, Y * 0, "two classes"),
        (X, X.price, "continuous"),
        (X, Y.where(Y > 0), "missing"),
        (X.user, Y, "rows and columns"),
        (TABLE, "clik", "did you mean 'click'"),
    ],
)
def test_bad_input_to_fit(table, labels, words):
    with pytest.raises(ValueError, match=words):
        mh.Classifier().fit(table, labels)


def test_a_missing_column_is_named_and_extra_keys_are_not_read(trained):
    with pytest.raises(NotFittedError):
        mh.Classifier().predict(X)
    estimator = mh.Classifier.load(trained[0])
    for lacking in (X.drop(columns="price"), [ROWS[0], {"user": 1, "site": "a", "visits": 2}]):
        with pytest.raises(ValueError, match="no column 'price'"):
            estimator.predict_proba(lacking)
    with pytest.raises(ValueError, match="many values"):
        estimator.predict_proba([ROWS[0] | {"site": ["a", "b"]}])
    shouted = {name.upper(): value for name, value in ROWS[0].items()}
    chances = estimator.predict_proba([ROWS[0] | {"other": object()}, shouted])[:, 1]
    assert chances == pytest.approx([trained[2][0]] * 2, abs=1e-6)
    assert estimator.predict_proba([]).shape == (0, 2)


def test_requests_equal_the_file_for_every_kind_of_value(tmp_path):
    rows = [
        row
        | {
            "at": datetime(2024, 1, 1) + timedelta(hours=5 * n),
            "seen": [n % 5, n % 7][: n % 3],
            "score": [None, float("nan"), 3.0, 1e17, 1e-7][n % 5],
            "flag": n % 2 == 0,
            "note": ["a\0b", "plain", "é" * 50][n % 3],
        }
        for n, row in enumerate(ROWS[:300])
    ]
    pq.write_table(pa.Table.from_pylist(rows), log := tmp_path / "log")
    printed("train", log, "--label", "click", "--cross", "at:seen", "--out", tmp_path / "model")
    estimator, wanted = mh.Classifier.load(tmp_path / "model"), predictions(tmp_path / "model", log)
    assert estimator._predictor.requests.read_quickly(rows)
    singly = [estimator.predict_proba([row])[0, 1] for row in rows]
    assert singly == pytest.approx(wanted, abs=1e-6)
    assert estimator.predict_proba(rows * 40)[:, 1] == pytest.approx([*wanted] * 40, abs=1e-6)


def test_unusual_requests_equal_their_text_and_leak_no_references(trained):
    estimator = mh.Classifier.load(trained[0])
    user = ROWS[0]["user"]
    pairs = [(np.int64(user), str(user)), (2**70, str(2**70)), (b"x", "x"), (pd.NA, "")]
    pairs += [(-(2**63), str(-(2**63))), ("x" * (2 << 20), "unknown"), ("\udcff", "unknown")]
    for value, text in pairs:
        request = [ROWS[0] | {"user": value}]
        references = sys.getrefcount(value), sys.getrefcount(np.int64)
        wanted = estimator.decision_function([OrderedDict(ROWS[0] | {"user": text})])
        assert estimator.decision_function(request) == wanted
        assert (sys.getrefcount(value), sys.getrefcount(np.int64)) == references
    with pytest.raises(ValueError, match="row 2 of the request is a str"):
        estimator.predict_proba([ROWS[0], "text"])


def test_threads_share_one_model(trained):
    estimator = mh.Classifier.load(trained[0])
    with ThreadPoolExecutor(8) as pool:
        parts = pool.map(
            estimator.predict_proba, [ROWS[at : at + 5] for at in range(0, 1500, 5)] * 5
        )
    assert np.vstack([*parts])[:, 1] == pytest.approx([*trained[2]] * 5, abs=1e-6)
