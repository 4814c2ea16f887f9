"""Two days of clicks and a model of the first, for tests of the commands."""

import pytest
from logs import as_json, click_rows, write


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("cli")


@pytest.fixture(scope="module")
def log(folder):
    return write(folder / "day1.csv", click_rows(3000))


@pytest.fixture(scope="module")
def next_log(folder):
    return write(folder / "day2.csv", click_rows(1500, seed=1))


@pytest.fixture(scope="module")
def model(folder, log):
    as_json("train", log, "--label", "click", "--out", folder / "model")
    return folder / "model"
