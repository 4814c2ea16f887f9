import csv
import gzip
import io
import json
import random
import subprocess
import sys

import pandas as pd
import pytest
from logs import command, csv_text, write
from purchases import lists_of, purchases, refusal, run, train

ROWS = purchases()
NAMED = "--recommend", "item", "--for", "user"


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recommender")
    train(write(folder / "log.csv", ROWS), folder / "model")
    return folder / "model"


def decided(summary):
    return {decision["what"]: decision["chosen"] for decision in summary["decisions"]}


def without_time(rows):
    return [{"user": row["user"], "item": row["item"]} for row in rows]


@pytest.mark.parametrize("has_clock", [True, False])
def test_lists_come_from_a_users_group_and_beat_popularity(tmp_path, has_clock):
    summary = train(write(tmp_path / "log.csv", ROWS if has_clock else without_time(ROWS)), "m")
    assert decided(summary) == {"clock": "time" if has_clock else "none", "repeats": "no"}
    held = summary["held_out"]
    assert held["ndcg"] > 3 * held["popularity"]["ndcg"]
    assert held["coverage"] > 3 * held["popularity"]["coverage"]
    lists = lists_of("m", "--top", 5)
    assert [*lists] == [f"u{user}" for user in range(400)]
    assert all(item[0] == user[-1] for user, items in lists.items() for item in items)
    assert not any(row["item"] in lists[row["user"]] for row in ROWS)


@pytest.mark.parametrize("has_clock", [True, False])
def test_no_order_of_rows_nor_number_of_threads_changes_a_list(tmp_path, has_clock):
    rows = ROWS if has_clock else without_time(ROWS)
    train(write(tmp_path / "log.csv", rows), "one", "--threads", 1)
    rows = random.Random(0).sample(rows, len(rows))
    halves = write(tmp_path / "a.csv", rows[:999]), write(tmp_path / "b.csv", rows[999:])
    train(halves[0], "other", halves[1], "--threads", 3)
    assert run("recommend", "one", "--threads", 1) == run("recommend", "other", "--threads", 3)


def test_every_format_gives_the_same_lists(tmp_path, model):
    frame = pd.DataFrame(ROWS).assign(time=lambda x: pd.to_datetime(x.time, unit="s"))
    frame.to_parquet("log.parquet")
    baskets = frame.groupby(["user", "time"]).item.agg(list).reset_index()
    baskets.to_parquet("baskets.parquet")
    baskets.assign(item=baskets.item.str.join(";")).to_csv("baskets.csv", index=False)
    write(tmp_path / "log.jsonl", "\n".join(map(json.dumps, ROWS)))
    write(tmp_path / "log.tsv.gz", gzip.compress(csv_text(ROWS, delimiter="\t").encode()))
    expected = run("recommend", model)
    for name in ("log.parquet", "baskets.parquet", "baskets.csv", "log.jsonl", "log.tsv.gz"):
        train(name, "m", "--overwrite", *(["--multi", "item:;"] if name == "baskets.csv" else []))
        assert run("recommend", "m") == expected, name


def test_items_come_back_as_spelled_and_stay_text_in_a_spreadsheet(tmp_path):
    items = ['tea, "green"', "抹茶", "007", "7", "two\nlines", "=1+1", "é" * 300]
    train(write(tmp_path / "log.csv", [{"user": f"@{len(x)}{x}", "item": x} for x in items]), "m")
    run("recommend", "m", "--repeats", "--out", "lists.parquet")
    assert set(pd.read_parquet("lists.parquet").item) == set(items)
    _, out, error = command("recommend", "m", "--repeats")
    rows = [*csv.DictReader(io.StringIO(out, newline=""))]
    assert {row["item"] for row in rows} == {x.replace("=", "'=") for x in items}
    assert all(row["user"].startswith("'@") for row in rows)
    assert "formula" in error


def test_going_on_gives_the_model_of_all_rows_and_lets_new_items_in(tmp_path):
    later = purchases(100, seed=1, first_user=350, first_time=1_710_000_000)
    later += [{"user": row["user"], "item": "new", "time": 1_711_000_000} for row in later[::9]]
    days = write(tmp_path / "1.csv", ROWS), write(tmp_path / "2.csv", later)
    train(days[0], "m")
    assert run("train", days[1], "--from", "m", "--out", "m", "--json")["rows"] == len(later)
    assert "Nothing new" in run("train", days[1], "--from", "m", "--out", "m")
    train(days[0], "both", days[1])
    assert run("recommend", "m") == run("recommend", "both")
    assert lists_of("m", write(tmp_path / "h.csv", "user,item\nx,unheard\n"))["x"][0] == "new"
    assert "--for differs" in refusal(
        "train", days[1], "--from", "m", "--out", "n", "--for", "time"
    )


@pytest.mark.parametrize("has_clock", [True, False])
def test_forgetting_keeps_the_latest_rows(tmp_path, has_clock):
    for day in range(3):
        rows = [
            {"user": f"{day}-{x // 4}", "item": f"{day}-{x % 7}", "time": day} for x in range(40)
        ]
        log = write(tmp_path / f"{day}.csv", rows if has_clock else without_time(rows))
        summary = train(log, "m", *(["--from", "m"] if day else ["--forget-after", 60]))
    assert summary["total_rows"] == 60
    lists = lists_of("m")
    assert {name[0] for user, items in lists.items() for name in (user, *items)} == {"1", "2"}


def test_the_log_decides_on_repeats(tmp_path):
    again = [row | {"time": row["time"] + 10**6} for row in ROWS[::2]]
    log = write(tmp_path / "log.csv", ROWS + again)
    own = {row["item"] for row in ROWS if row["user"] == "u7"}
    assert decided(train(log, "m"))["repeats"] == "yes"
    assert lists_of("m", "--top", 1)["u7"][0] in own
    assert not own & {*lists_of("m", "--no-repeats")["u7"]}
    assert decided(train(log, "n", "--no-repeats"))["repeats"] == "no"
    assert not own & {*lists_of("n")["u7"]}


def test_histories_filters_and_sources(tmp_path, model):
    log = write(tmp_path / "h.csv", "user,item\nnew,4-1\nu7,7-29\nnew,4-2\n")
    lists = lists_of(model, log, "--top", 3)
    assert [*lists] == ["new", "u7"]
    assert [[item[0] for item in items] for items in lists.values()] == [["4"] * 3, ["7"] * 3]
    assert lists_of(model, write(tmp_path / "u.csv", "user\nu7\n")) == {"u7": lists_of(model)["u7"]}
    among = write(tmp_path / "stock.csv", "item,price\n4-1,1\n4-3,1\n4-4,1\n9-0,1\nother,1\n")
    without = write(tmp_path / "barred.csv", "item\n4-4\n")
    assert lists_of(model, log, "--among", among, "--without", without)["new"] == ["4-3", "9-0"]
    first = next(csv.DictReader(io.StringIO(run("recommend", model, log, "--explain", 3))))
    assert ({first["because_1"], first["because_2"]}, first["because_3"]) == ({"4-1", "4-2"}, "")
    assert "passed over 1 row" in command("recommend", model, log, "--among", among)[2]
    assert "also an input" in refusal("recommend", model, "--among", among, "--out", among)


def test_eval_measures_the_lists_that_recommend_gives(tmp_path, model):
    later = [*purchases(60, seed=5), {"user": "u1", "item": "unheard", "time": 0}]
    result = run("eval", model, write(tmp_path / "later.csv", later), "--at", 7, "--json")
    lists, answers = lists_of(model, "--top", 7), pd.DataFrame(later).groupby("user").item.agg(set)
    recalls = [len(own & {*lists[user]}) / len(own) for user, own in answers.items()]
    assert result["recall"] == pytest.approx(sum(recalls) / 60)
    listed = {item for user in answers.index for item in lists[user]}
    assert result["coverage"] == len(listed) / run("inspect", model, "--json")["items"]
    assert result["popularity"]["recall"] < result["recall"] / 3
    train(write(tmp_path / "few.csv", ROWS[:30]), "poor")
    assert command("eval", "poor", "later.csv", "--against", model, "--fail-if-worse")[0] == 3
    assert "Popularity" in run("eval", model, "later.csv", "--against", "poor", "--fail-if-worse")


def test_rows_that_cannot_judge_fail_the_gate(tmp_path, model):
    run("export", model, "--out", "export")
    one_user = write(tmp_path / "one.csv", "user,item\nu1,1-29\nu2,\n")
    for log, reason in ((model.parent / "log.csv", "has learned"), (one_user, "a single")):
        status, _, error = command("eval", "export", log, "--against", model, "--fail-if-worse")
        assert status == 3
        assert reason in error


@pytest.mark.parametrize("items", [("", ""), ("4-1", ""), ("NULL", "4-1"), ("unheard", "")])
def test_every_named_user_gets_a_list_whatever_their_items(tmp_path, model, items):
    rows = [{"user": user, "item": item} for user, item in zip(("new", "u7"), items, strict=True)]
    lists = lists_of(model, write(tmp_path / "h.csv", [{"user": "", "item": "1-1"}, *rows]))
    assert [*lists] == ["new", "u7"]
    if not items[1]:
        assert lists["u7"] == lists_of(model)["u7"]


def test_an_export_can_leave_the_users_out(tmp_path):
    train(write(tmp_path / "log.csv", [x | {"user": f"secret{x['user']}"} for x in ROWS]), "m")
    run("export", "m", "--out", "whole")
    assert run("recommend", "whole") == run("recommend", "m")
    assert run("export", "m", "--out", "bare", "--no-histories", "--json")["total_rows"] == 0
    assert not any(b"secret" in path.read_bytes() for path in (tmp_path / "bare").iterdir())
    log = write(tmp_path / "h.csv", "user,item\nnew,4-1\n")
    assert run("recommend", "bare", log) == run("recommend", "m", log)
    assert "without histories" in refusal("recommend", "bare")
    assert "an export" in refusal("train", log, "--from", "bare", "--out", "next")
    assert "recommender, exported" in run("inspect", "bare")


@pytest.mark.parametrize(
    ("pairs", "expected"),
    [
        (["a,x"], {}),
        (["a,x", "b,y"], {"a": ["y"], "b": ["x"]}),
        (["a,x", "a,y", "b,x", "c,z", ",x", "d,"], {"a": ["z"], "b": ["y", "z"]}),
        ([f"u{x},all" for x in range(500)] + ["a,x"], {"a": ["all"], "u1": ["x"]}),
    ],
)
@pytest.mark.parametrize("clock", ["", ",2024-01-01"])
def test_tiny_logs(tmp_path, pairs, expected, clock):
    lines = ["user,item" + ",day" * bool(clock), *(pair + clock for pair in pairs)]
    run("train", write(tmp_path / "log.csv", "\n".join(lines)), *NAMED, "--out", "m")
    lists = lists_of("m")
    assert {user: lists[user] for user in expected} == expected
    assert bool(lists) == bool(expected)


def test_a_crawler_and_an_item_that_everyone_has_spoil_no_list(tmp_path):
    everyone = [
        {"user": f"u{x}", "item": "bag", "time": 1_700_000_000 + 999 * x} for x in range(400)
    ]
    pages = [*(row["item"] for row in ROWS), *(f"page {x}" for x in range(30_000))]
    crawler = [{"user": "bot", "item": x, "time": 1_800_000_000 + at} for at, x in enumerate(pages)]
    train(write(tmp_path / "log.csv", ROWS + everyone + crawler), "m")
    lists = lists_of("m", "--top", 5)
    assert lists.pop("bot") == ["bag"]
    assert lists_of("m", write(tmp_path / "h.csv", "user,item\nnew,unheard\n"))["new"][0] == "bag"
    assert all(item[0] == user[-1] for user, items in lists.items() for item in items)


def test_rows_that_lack_a_cell_are_counted(tmp_path):
    gaps = [ROWS[0] | {"user": "NULL"}, ROWS[0] | {"item": ""}, ROWS[0] | {"time": "0000-00-00"}]
    summary = train(write(tmp_path / "log.csv", ROWS + gaps), "m")
    assert (summary["skipped_rows"], summary["rows_without_time"]) == (2, 1)


def test_negatives_are_pointed_to_label_and_other_flags_are_not(tmp_path):
    rows = [row | {"clicked": int(at < 2500), "is_gift": at % 2} for at, row in enumerate(ROWS)]
    log = write(tmp_path / "log.csv", rows)
    assert "with --label" in refusal("train", log, *NAMED, "--out", "m")
    assert decided(train(log, "m", "--ignore", "clicked"))["no label"] == "is_gift"
    assert train(write(log, rows[:2500]), "n")["rows"] == 2500


@pytest.mark.parametrize("name", ["later.csv", "later.jsonl", "later.parquet"])
def test_later_logs_with_negatives_are_refused_unless_their_column_was_ignored(tmp_path, name):
    later = pd.DataFrame(ROWS[100:200]).assign(clicked=[1, 0] * 50)
    later.to_csv("later.csv", index=False)
    later.to_json("later.jsonl", orient="records", lines=True)
    later.to_parquet("later.parquet")
    assert "negatives" in refusal("train", name, *NAMED, "--out", "m")
    train(write(tmp_path / "log.csv", ROWS[:100]), "m")
    assert "negatives" in refusal("eval", "m", name)
    assert "negatives" in refusal("train", name, "--from", "m", "--out", "m")
    run("train", name, "--from", "m", "--out", "m", "--ignore", "clicked")
    assert run("eval", "m", name, "--json")["rows"] == 100


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--recommend", "item"], "--for"),
        (["--recommend", "item", "--for", "item"], "both the users and the items"),
        (["--recommend", "iten", "--for", "user"], "did you mean 'item'"),
        ([*NAMED, "--epochs", 3], "--epochs is for a model of labels"),
        ([*NAMED, "--time", "user"], "cannot be the clock"),
    ],
)
def test_refusals(model, options, message):
    assert message in refusal("train", model.parent / "log.csv", *options, "--out", "m")


def test_predict_points_to_recommend(model):
    assert "use manyhot recommend" in refusal("predict", model, model.parent / "log.csv")


def test_it_does_without_torch(model):
    code = "import sys; sys.modules['torch'] = None; from manyhot.cli import main; main()"
    arguments = "train", model.parent / "log.csv", *NAMED, "--out", "m"
    subprocess.run([sys.executable, "-c", code, *arguments], check=True, capture_output=True)
    assert run("recommend", "m") == run("recommend", model)


@pytest.mark.parametrize(
    ("name", "recall", "ndcg"), [("beauty", 0.148, 0.079), ("retail", 0.277, 0.31)]
)
def test_public_data(shared_data, name, recall, ndcg):
    train(shared_data / "positives" / f"{name}.train.csv.gz", "m")
    result = run("eval", "m", shared_data / "positives" / f"{name}.test.csv.gz", "--json")
    assert result["recall"] >= recall
    assert result["ndcg"] >= ndcg
