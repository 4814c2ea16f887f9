"""Several labels, classes, counts, rates and offsets, with each family of model."""

import io
import pickle

import numpy as np
import pandas as pd
import pytest
from logs import as_json, predictions, printed, refusal, write
from scipy.special import expit, softmax
from sklearn import metrics

import manyhot as mh
from manyhot.models.kinds import KINDS

families = pytest.mark.parametrize("kind", [x for x in ("linear", "stack", "deepfm") if x in KINDS])
CLASSES = np.array(["ant", "bee", "cat"])


def world(count, seed):
    """Rows with a label of each kind, and the truth behind them."""
    random, effects = np.random.default_rng(seed), np.random.default_rng(9).normal(size=(2, 12, 3))
    user, item = random.integers(12, size=(2, count))
    logits = effects[0, user] + effects[1, item]
    boost, shows = random.normal(0.5, 1, count).round(3), random.integers(1, 30, count)
    click = random.random(count) < expit(logits[:, 0])
    truth = {
        "click": expit(logits[:, 0]),
        "buy": expit(logits[:, 1] - 1),
        "pet": softmax(logits, 1),
        "visits": np.exp(logits[:, 0] / 2),
        "boosted": expit(logits[:, 0] + boost),
    }
    frame = {
        "user": [f"u{n}" for n in user],
        "item": [f"i{n}" for n in item],
        "click": click.astype(int),
        "buy": np.where(click, random.random(count) < truth["buy"], np.nan),
        "pet": CLASSES[(logits + random.gumbel(size=(count, 3))).argmax(1)],
        "visits": random.poisson(truth["visits"]),
        "boost": boost,
        "boosted": (random.random(count) < truth["boosted"]).astype(int),
        "shows": shows,
        "clicks": random.binomial(shows, truth["click"]),
    }
    return pd.DataFrame(frame), truth


TRAIN, _ = world(4000, 0)
TEST, TRUTH = world(1500, 1)
FEATURES = ["user", "item"]


def train(tmp_path, columns, *options, kind="linear", rows=TRAIN):
    """The model, and a file of other rows."""
    for name, frame in (("train.csv", rows), ("test.csv", TEST)):
        frame[FEATURES + columns].to_csv(tmp_path / name, index=False)
    quick = () if kind == "linear" else ("--epochs", 3, "--hold-out", "none")
    model = tmp_path / "model"
    as_json("train", tmp_path / "train.csv", "--model", kind, *quick, *options, "--out", model)
    return model, tmp_path / "test.csv"


def table(model, log):
    return pd.read_csv(io.StringIO(printed("predict", model, log)))


def error(found, wanted):
    return np.abs(np.asarray(found) - wanted).mean()


@families
def test_several_labels_each_learn_from_the_rows_that_have_them(tmp_path, kind):
    model, log = train(tmp_path, ["click", "buy"], "--label", "click", "--label", "buy", kind=kind)
    found = table(model, log)
    assert list(found) == ["probability_click", "probability_buy"]
    assert error(found.probability_click, TRUTH["click"]) < 0.05
    assert error(found.probability_buy, TRUTH["buy"]) < 0.06

    result = as_json("eval", model, log, "--group", "user", "--by", "item")
    for name, own in result["labels"].items():
        known = TEST[name].notna()
        pair = TEST[name][known], found[f"probability_{name}"][known]
        assert own["log_loss"] == pytest.approx(metrics.log_loss(*pair), abs=1e-4)
        assert own["auc"] == pytest.approx(metrics.roc_auc_score(*pair), abs=1e-4)
        assert own["group_auc"] > 0.5 and len(own["slices"]) == 12
    assert "buy" in printed("eval", model, log, "--by", "item", "--against", model)
    printed("inspect", model, "--html", tmp_path / "report.html", "--data", log)
    assert "ROC of buy" in (tmp_path / "report.html").read_text()


@families
def test_softmax_gives_each_class_its_probability(tmp_path, kind):
    model, log = train(tmp_path, ["pet"], "--label", "pet", "--loss", "softmax", kind=kind)
    found = table(model, log)
    assert list(found) == [f"probability_{name}" for name in CLASSES]
    assert error(found, TRUTH["pet"]) < 0.05
    result = as_json("eval", model, log, "--by", "item")
    wanted = metrics.log_loss(TEST.pet, found.div(found.sum(axis=1), axis=0))
    assert result["log_loss"] == pytest.approx(wanted, abs=1e-4)
    hits = CLASSES[found.to_numpy().argmax(1)] == TEST.pet
    assert result["accuracy"] == pytest.approx(hits.mean())

    printed("export", model, "--out", tmp_path / "export")
    loaded = mh.Classifier.load(tmp_path / "export")
    rows = TEST[FEATURES].to_dict("records")
    assert list(loaded.classes_) == list(CLASSES)
    assert loaded.predict_proba(rows) == pytest.approx(found.to_numpy(), abs=1e-5)
    assert as_json("inspect", model, "--data", log)["data"]["columns"][0]["importance"] > 0.05


@families
@pytest.mark.parametrize("unit", [1, 1e6])
def test_poisson_fits_counts_and_amounts_in_any_unit(tmp_path, kind, unit):
    options = "--label", "visits", "--loss", "poisson"
    rows = TRAIN.assign(visits=TRAIN.visits * unit)
    model, log = train(tmp_path, ["visits"], *options, kind=kind, rows=rows)
    means = table(model, log).prediction
    assert error(means / unit, TRUTH["visits"]) < 0.12 * TRUTH["visits"].mean()
    wanted = metrics.mean_poisson_deviance(TEST.visits, means)
    assert as_json("eval", model, log)["deviance"] == pytest.approx(wanted, rel=1e-4)


def test_rare_and_huge_amounts_leave_poisson_better_than_a_constant():
    def amounts(frame, means):
        random = np.random.default_rng(len(frame))
        return (random.random(len(frame)) < 0.04 * means) * random.lognormal(8, 1.2, len(frame))

    known, wanted = (
        amounts(TRAIN, world(len(TRAIN), 0)[1]["visits"]),
        amounts(TEST, TRUTH["visits"]),
    )
    means = mh.Regressor(loss="poisson").fit(TRAIN[FEATURES], known).predict(TEST)
    constant = metrics.mean_poisson_deviance(wanted, np.full(len(TEST), known.mean()))
    assert metrics.mean_poisson_deviance(wanted, means) < constant


@families
def test_clicks_over_trials_give_the_rate(tmp_path, kind):
    options = "--label", "clicks", "--trials", "shows"
    model, log = train(tmp_path, ["clicks", "shows"], *options, kind=kind)
    TEST[FEATURES].to_csv(tmp_path / "bare.csv", index=False)
    chances = predictions(model, tmp_path / "bare.csv")
    assert error(chances, TRUTH["click"]) < (0.01 if kind == "linear" else 0.03)
    raw = np.repeat([[1, 0]], len(TEST), 0).ravel(), chances.repeat(2)
    counts = np.column_stack([TEST.clicks, TEST.shows - TEST.clicks]).ravel()
    result = as_json("eval", model, log)
    assert result["log_loss"] == pytest.approx(metrics.log_loss(*raw, sample_weight=counts), 1e-4)
    assert result["auc"] == pytest.approx(metrics.roc_auc_score(*raw, sample_weight=counts), 1e-4)


@families
@pytest.mark.parametrize("loss", ["logistic", "squared", "poisson"])
def test_an_offset_is_added_on_every_path(tmp_path, kind, loss):
    random = np.random.default_rng(0)
    shift = 1000 * (loss == "squared")
    rows = TRAIN.assign(boost=TRAIN.boost + shift)
    own = np.log(world(len(TRAIN), 0)[1]["visits"])
    link = {"logistic": expit, "squared": lambda x: x, "poisson": np.exp}[loss]
    if loss == "squared":
        rows["boosted"] = own + rows.boost + random.normal(0, 0.3, len(rows))
    elif loss == "poisson":
        rows["boosted"] = random.poisson(np.exp(own + rows.boost))
    options = "--label", "boosted", "--offset", "boost", "--loss", loss
    model, log = train(tmp_path, ["boosted", "boost"], *options, kind=kind, rows=rows)
    effect = np.log(TRUTH["visits"]) * (2 if loss == "logistic" else 1)
    wanted = link(effect + TEST.boost)
    found = predictions(model, log)
    assert error(found, wanted) < 0.12 * np.abs(wanted).mean()

    estimator = (mh.Classifier if loss == "logistic" else mh.Regressor).load(model)

    def predict(*arguments, **keywords):
        if loss == "logistic":
            return estimator.predict_proba(*arguments, **keywords)[:, 1]
        return estimator.predict(*arguments, **keywords)

    requests = TEST[[*FEATURES, "boost"]].to_dict("records")
    assert predict(requests) == pytest.approx(found, rel=1e-5)
    assert predict(TEST) == pytest.approx(found, rel=1e-5)
    assert predict([{}], context=requests[0]) == pytest.approx(found[:1], rel=1e-5)
    with pytest.raises(ValueError, match="no column 'boost'"):
        predict(TEST[FEATURES].to_dict("records"))


@pytest.mark.parametrize("kind", ["linear", "fm"])
def test_explanations_add_up_for_each_output(tmp_path, kind):
    def explained(columns, *options):
        model, log = train(tmp_path, columns, *options, "--overwrite", kind=kind, rows=TRAIN[:500])
        return pd.read_csv(io.StringIO(printed("predict", model, log, "--explain", 1)))

    labels = "--label", "click", "--label", "buy"
    found = explained(["click", "buy", "boost"], *labels, "--offset", "boost")
    chances = expit(found.base_buy + found.effect_1_buy + found.rest_buy)
    assert error(chances, found.probability_buy) < 1e-5
    assert np.ptp(found.base_buy - TEST.boost) < 1e-5

    found = explained(["pet"], "--label", "pet", "--loss", "softmax")
    assert (found.explained_class == CLASSES[found.iloc[:, :3].to_numpy().argmax(1)]).all()


def test_a_label_may_be_a_rate(tmp_path):
    rows = TRAIN.assign(click=TRAIN.clicks / TRAIN.shows)
    model, log = train(tmp_path, ["click"], "--label", "click", rows=rows)
    assert error(predictions(model, log), TRUTH["click"]) < 0.03
    fitted = mh.Classifier().fit(rows[FEATURES], rows.click)
    assert fitted.predict_proba(TEST)[:, 1] == pytest.approx(predictions(model, log), abs=1e-5)


@pytest.mark.parametrize("positives", [[4, 5], [5]])
def test_some_ratings_are_the_positives(tmp_path, positives):
    stars = np.where(TRAIN.click, np.resize(positives, len(TRAIN)), TRAIN.shows % 3 + 1)
    wanted = predictions(*train(tmp_path, ["click"], "--label", "click"))
    flags = [word for positive in positives for word in ("--positive", positive)]
    rows = TRAIN.assign(click=stars)
    model, log = train(tmp_path, ["click"], "--label", "click", *flags, "--overwrite", rows=rows)
    assert (predictions(model, log) == wanted).all()


def test_the_estimators_choose_by_the_labels():
    many = mh.Classifier().fit(TRAIN[FEATURES], TRAIN.pet)
    assert many.summary_["loss"] == "softmax"
    assert error(many.predict_proba(TEST), TRUTH["pet"]) < 0.04
    assert (many.predict(TEST) == CLASSES[many.predict_proba(TEST).argmax(1)]).all()
    many = pickle.loads(pickle.dumps(many)).partial_fit(TEST[FEATURES], TEST.pet)
    assert many.summary_["total_rows"] == 5500

    by_table = mh.Classifier().fit(TRAIN[FEATURES], TRAIN[["click", "buy"]])
    by_names = mh.Classifier().fit(TRAIN[[*FEATURES, "click", "buy"]], ["click", "buy"])
    assert (by_table.predict_proba(TEST) == by_names.predict_proba(TEST)).all()
    assert error(by_table.predict_proba(TEST)[:, 1], TRUTH["buy"]) < 0.05

    pair = np.column_stack([TRAIN.visits, 100 * TRAIN.visits])
    for loss in ("squared", "poisson"):
        found = mh.Regressor(loss=loss).fit(TRAIN[FEATURES], pair).predict(TEST)
        assert found[:, 1] == pytest.approx(100 * found[:, 0], rel=1e-3, abs=0.01)
    rates = mh.Classifier(trials="shows").fit(TRAIN[[*FEATURES, "shows"]], TRAIN.clicks)
    assert error(rates.predict_proba(TEST[FEATURES])[:, 1], TRUTH["click"]) < 0.01


def test_a_log_sorted_by_class_is_shuffled(tmp_path):
    rows = TRAIN.sort_values("pet", key=lambda pets: pets.map({"bee": 0, "ant": 1, "cat": 2}))
    model, log = train(tmp_path, ["pet"], "--label", "pet", "--loss", "softmax", rows=rows)
    assert error(table(model, log), TRUTH["pet"]) < 0.05


def test_vowpal_wabbits_base_is_an_offset(tmp_path):
    def lines(frame):
        rows = zip(frame.boosted, frame.boost, frame.user, frame.item, strict=True)
        return "".join(f"{y} 1 {base} |u {user} |i {item}\n" for y, base, user, item in rows)

    printed("train", write(tmp_path / "train.vw", lines(TRAIN)), "--out", tmp_path / "model")
    found = predictions(tmp_path / "model", write(tmp_path / "test.vw", lines(TEST)))
    assert error(found, TRUTH["boosted"]) < 0.03
    plain = predictions(tmp_path / "model", write(tmp_path / "plain.vw", "|u u0 |i i0\n"))
    request = mh.Classifier.load(tmp_path / "model").predict_proba([{"u": "u0", "i": "i0"}])
    assert request[:, 1] == pytest.approx(plain)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("y,x\n1,a\n-2,b\n", "--loss poisson", "record 3: column 'y' holds '-2'"),
        ("y,n,x\n1,2,a\n3,2,b\n", "--trials n", "record 3: column 'n' holds '2', which is too few"),
        (
            "y,n,x\n1,2,a\n1,,b\n",
            "--offset n",
            "record 3: column 'n' holds '', which is not an off",
        ),
        ("y,x\n" + "".join(f"c{n},a\n" for n in range(1200)), "--loss softmax", "record 1002: "),
        ("y,x\na,a\na,b\n", "--loss softmax", "fewer than two classes"),
        ("y,n,x\na,1,a\nb,1,b\n", "--loss softmax --offset n", "takes one label"),
        ("y,z,x\n1,0,a\n1,0,b\n", "--label z", "the same label in 'y'"),
        ("y,z,x\n1,0,a\n0,1,b\n", "--label z --negative-rate 0.5", "two classes in one label"),
        ("y,x\n0.5,a\n0,b\n", "--sampled-at 0.5", "labels between 0 and 1"),
        ("y,x\n1,a\n0,b\n", "--label Y", "cannot be both"),
    ],
    ids=range(10),
)
def test_bad_input_gets_one_line(tmp_path, text, options, message):
    log = write(tmp_path / "log.csv", text)
    found = refusal("train", log, "--label", "y", *options.split(), "--out", tmp_path / "model")
    assert message in found


def test_an_unknown_class_is_refused(tmp_path):
    model, _ = train(tmp_path, ["pet"], "--label", "pet", "--loss", "softmax")
    log = write(tmp_path / "new.csv", "user,item,pet\nu1,i1,ANT\nu1,i1,dog\n")
    assert "record 3: column 'pet' holds 'dog', which is none" in refusal("eval", model, log)
