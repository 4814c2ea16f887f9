import shutil

import pytest
from logs import as_json, click_rows, printed, write

from manyhot.data.batch import Batch
from manyhot.data.log import Log
from manyhot.evaluation.columns import Importance
from manyhot.models.scoring import ScoringModel

HOSTILE = "<img src=x onerror=document.title='ran'></td><script>document.title='ran'</script>"


def leaky_rows(seed):
    return [
        row
        | {
            "request": f"r{seed}-{n}",
            "seconds_on_page": n + 1 if row["click"] else "",
            HOSTILE: HOSTILE if row["click"] and n % 2 else "plain",
        }
        for n, row in enumerate(click_rows(3000, seed))
    ]


@pytest.fixture(scope="module")
def leaky(folder):
    train = write(folder / "leaky.csv", leaky_rows(0))
    as_json("train", train, "--label", "click", "--out", folder / "leaky")
    return folder / "leaky", train


def test_a_leak_is_pointed_out_and_memorised_ids_are_not(leaky):
    model, train = leaky
    columns = as_json("inspect", model, "--data", train)["data"]["columns"]
    assert [column["name"] for column in columns if column["suspicious"]] == ["seconds_on_page"]


def test_importance_curves_and_strongest_values(model, next_log):
    data = as_json("inspect", model, "--data", next_log)["data"]
    importance = {column["name"]: column["importance"] for column in data["columns"]}
    assert importance["user"] > 0.05 > 0.01 > abs(importance["visits"])
    assert (data["roc_curve"][0], data["roc_curve"][-1]) == ([0, 0], [1, 1])
    assert all(abs(predicted - seen) < 0.2 for predicted, seen in data["calibration_curve"])
    users = {x["value"] for x in data["strongest"] if x["column"] == "user"}
    assert users and users <= {str(2**62 + user) for user in range(60)}


def test_a_linear_models_shortcut_gives_the_same_importance(model, next_log):
    predictor = ScoringModel.load(model)
    sample = Batch.join(
        [x for _, x in Log([next_log]).read(predictor.schema, predictor.label_reader())]
    )
    quick, whole = (
        Importance(sample, predictor.scorer.outputs, predictor.loss, additive=additive).of([0, 2])
        for additive in (True, False)
    )
    assert quick == pytest.approx(whole)


def test_values_of_every_role_are_named(tmp_path):
    rows = [
        {
            "y": n % 2,
            "at": f"2024-03-04 {9 + n % 2:02}:00",
            "tags": ["b|c", "b|d"][n % 2],
            "w": f"k{n % 2}:0.5",
        }
        for n in range(40)
    ]
    log = write(tmp_path / "log", rows)
    options = "--multi", "tags:|", "--role", "w:weighted", "--cross", "tags:w", "--no-shuffle"
    as_json("train", log, "--label", "y", *options, "--out", tmp_path / "model")
    strongest = as_json("inspect", tmp_path / "model", "--data", log)["data"]["strongest"]
    raising = {entry["value"] for entry in strongest if entry["weight"] > 0}
    assert {"Monday 10:00", "10:00", "d", "k1", "d \N{MULTIPLICATION SIGN} k1"} <= raising


def test_a_report_without_data_and_for_regression(tmp_path, log):
    as_json("train", log, "--label", "price", "--loss", "squared", "--out", tmp_path / "model")
    for data in ((), ("--data", log)):
        printed("inspect", tmp_path / "model", "--html", tmp_path / "page.html", *data)
        page = (tmp_path / "page.html").read_text()
        assert page.count("<svg") == 1
        assert ("Importance" in page) == bool(data)


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on PATH")
def test_the_page_in_a_browser(tmp_path, leaky):
    from playwright.sync_api import sync_playwright

    test = write(tmp_path / "test.csv", leaky_rows(1))
    printed("inspect", leaky[0], "--html", tmp_path / "page.html", "--data", test)
    requests, problems = [], []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        # The page must be safe without its policy too.
        page = browser.new_page(viewport={"width": 380, "height": 800}, bypass_csp=True)
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: problems.append(message.text))
        page.goto((tmp_path / "page.html").as_uri())
        assert page.title() == "leaky: manyhot report"
        assert page.locator("img, script").count() == 0
        assert HOSTILE in page.locator("td").all_inner_texts()
        assert "seconds_on_page" in page.get_by_role("alert").inner_text()
        assert [chart.bounding_box()["width"] > 250 for chart in page.locator("svg").all()] == [
            True
        ] * 3
        assert page.evaluate("document.documentElement.scrollWidth") <= 380
    assert (requests, problems) == ([(tmp_path / "page.html").as_uri()], [])
