import gzip

import pytest
from logs import as_json, predictions

# Vowpal Wabbit's test log loss at its best rate, and the margin allowed over it.
SCORED = {
    "criteo": ("label", 0.4634 + 0.002),
    "avazu": ("click", 0.4168 + 0.004),
    "employee": ("ACTION", 0.1698 + 0.002),
    "adult": ("label", 0.3026 + 0.002),
    "movielens": ("label", 0.5598 + 0.002),
}
# The file to train on, its options, and the file to predict.
PUBLISHED = [
    ("criteo.tsv.gz", ("--label", 1), "criteo-unlabelled.tsv.gz"),
    ("criteo-pandas.csv", ("--label", "label"), None),
    ("avazu.csv.gz", ("--label", "click"), "avazu-unlabelled.csv.gz"),
    ("adult.data.gz", ("--label", 15, "--positive", ">50K"), "adult.test.gz"),
    ("a9a.gz", (), "a9a.t.gz"),
    ("rcv1.train.vw.gz", (), "rcv1.test.vw.gz"),
    ("houses.vw", (), None),
    ("namespaces.vw", (), None),
    ("partly-labelled.vw", (), None),
    ("criteo.ffm", (), None),
    ("criteo.slot", ("--label", "click"), None),
    ("amazon.slot", (), None),
]


@pytest.mark.parametrize("name", SCORED)
def test_defaults_match_a_tuned_vowpal_wabbit(tmp_path, shared_data, name):
    label, bound = SCORED[name]
    train, test = (next(shared_data.glob(f"splits/{name}.{x}.*")) for x in ("train", "test"))
    as_json("train", train, "--label", label, "--out", tmp_path)
    assert as_json("eval", tmp_path, test)["log_loss"] <= bound


@pytest.mark.parametrize(("train", "options", "test"), PUBLISHED)
def test_files_as_published(tmp_path, shared_data, train, options, test):
    as_json("train", shared_data / "published" / train, *options, "--out", tmp_path)
    path = shared_data / "published" / (test or train)
    content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    heading = ".csv" in path.name or path.name == "adult.test.gz"
    chances = predictions(tmp_path, path)
    assert len(chances) == len(content.strip().splitlines()) - heading
    assert 0 < chances.min() < chances.max() < 1
