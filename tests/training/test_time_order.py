"""Logs whose later rows differ from their earlier ones, or whose order has another meaning."""

import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
from logs import as_json, predictions, refusal, write

from manyhot.training import first_look
from manyhot.training.rows import latest


def drifting_rows(rates, seed):
    random = np.random.default_rng(seed)
    return [
        {
            "click": int(random.random() < rate),
            "user": f"u{random.integers(200)}",
            "ad": f"a{random.integers(30)}",
        }
        for rate in rates
    ]


def train_from_pipe(log, *arguments):
    train = [sys.executable, "-m", "manyhot", "train", "-", *map(str, arguments)]
    return subprocess.run(train, input=log.read_bytes(), capture_output=True, check=False)


@pytest.fixture(scope="module")
def drift(tmp_path_factory):
    folder = tmp_path_factory.mktemp("drift")
    earlier = write(folder / "earlier.csv", drifting_rows([0.1] * 12_000 + [0.3] * 8000, 0))
    return earlier, write(folder / "later.csv", drifting_rows([0.3] * 5000, 1))


@pytest.mark.parametrize(
    "options",
    [[], ["--hold-out", "time"], ["--cross", "auto"], ["--epochs", 3], ["--model", "fm"], None],
)
def test_a_model_ends_at_the_latest_rate(drift, tmp_path, options):
    earlier, later = drift
    options = ["--valid", later] if options is None else options
    summary = as_json("train", earlier, "--label", "click", "--out", tmp_path / "m", *options)
    assert summary["shuffled"] == ("fm" in options)
    assert as_json("eval", tmp_path / "m", later)["calibration"] == pytest.approx(1, abs=0.1)


def timed_rows(rates, first_minute):
    rows = drifting_rows(rates, first_minute)
    start = np.datetime64("2024-03-04T00:00") + first_minute
    # Every part of the log has all hours of the week, so that no time explains the rate.
    return [row | {"time": str(start + 11 * place)} for place, row in enumerate(rows)]


@pytest.mark.parametrize(
    "options", [[], ["--epochs", 1, "--hold-out", "random"], ["--model=stack"]]
)
@pytest.mark.parametrize("parts", [1, 10], ids=["all of it", "each part"])
def test_so_it_does_if_the_newest_rows_come_first(tmp_path, monkeypatch, parts, options):
    monkeypatch.setattr(first_look, "_ROWS", 1000)
    monkeypatch.setattr(latest, "_MAX_ROWS", 3000)
    rows = timed_rows([0.1] * 12_000 + [0.3] * 8000, 0)
    falling = [row for part in np.array_split(rows, parts) for row in part[::-1]]
    log = write(tmp_path / "falling.csv", falling)
    later = write(tmp_path / "later.csv", timed_rows([0.3] * 5000, 11 * len(rows)))
    summary = as_json("train", log, "--label", "click", "--out", tmp_path / "m", *options)
    assert not summary["shuffled"]
    # At the oldest rate it would be a third.
    assert as_json("eval", tmp_path / "m", later)["calibration"] == pytest.approx(1, abs=0.15)


def daily_rows(rates, first_day, rows_a_day):
    days = np.datetime64("2024-03-04") + first_day + np.arange(len(rates)) // rows_a_day
    pairs = zip(drifting_rows(rates, first_day), days, strict=True)
    return [row | {"day": str(day)} for row, day in pairs]


@pytest.mark.parametrize("options", [[], ["--model=stack"]])
def test_and_if_its_first_rows_all_have_one_date(tmp_path, monkeypatch, options):
    monkeypatch.setattr(first_look, "_ROWS", 300)
    rows = daily_rows([0.1] * 14_000 + [0.3] * 7000, 0, 500)
    log = write(tmp_path / "falling.csv", rows[::-1])
    later = write(tmp_path / "later.csv", daily_rows([0.3] * 3500, 42, 500))
    as_json("train", log, "--label", "click", "--out", tmp_path / "m", *options)
    assert as_json("eval", tmp_path / "m", later)["calibration"] == pytest.approx(1, abs=0.1)


def test_files_are_learned_in_order_of_time_whatever_their_names(tmp_path):
    rows = timed_rows([0.1] * 3000 + [0.3] * 3000, 0)
    logs = tmp_path / "logs"
    logs.mkdir()
    for name, part in zip(["jan", "feb", "mar", "apr"], np.array_split(rows, 4), strict=True):
        write(logs / f"{name}.csv", list(part))
    whole = write(tmp_path / "whole.csv", rows)
    for name, log, options in (("a", whole, []), ("b", logs, []), ("c", logs, ["--no-shuffle"])):
        as_json("train", log, "--label", "click", "--out", tmp_path / name, *options)
    wanted = pytest.approx(predictions(tmp_path / "a", whole))
    assert predictions(tmp_path / "b", whole) == wanted
    assert predictions(tmp_path / "c", whole) != wanted


def test_files_whose_times_overlap_keep_their_order(tmp_path, monkeypatch):
    monkeypatch.setattr(first_look, "_ROWS", 1000)
    days = [timed_rows([0.1] * 2000, 50), timed_rows([0.3] * 2000, 0)]
    logs = [write(tmp_path / f"{number}.csv", rows) for number, rows in enumerate(days)]
    for name, options in (("a", []), ("b", ["--no-shuffle"])):
        as_json("train", *logs, "--label", "click", "--out", tmp_path / name, *options)
    assert (predictions(tmp_path / "a", logs[0]) == predictions(tmp_path / "b", logs[0])).all()


@pytest.mark.parametrize("kind", ["linear", "stack"])
def test_a_log_sorted_by_key_and_then_by_time_ends_at_the_latest_rate(tmp_path, kind):
    rows = timed_rows([0.1] * 12_000 + [0.3] * 8000, 0)
    log = write(tmp_path / "by_ad.csv", sorted(rows, key=lambda row: row["ad"]))
    later = write(tmp_path / "later.csv", timed_rows([0.3] * 5000, 11 * len(rows)))
    as_json("train", log, "--label", "click", "--model", kind, "--out", tmp_path / "m")
    chances = predictions(tmp_path / "m", later)
    assert chances.mean() == pytest.approx(0.3, rel=0.1)
    assert chances.std() < 0.05  # No ad is better than another.


@pytest.mark.parametrize("rates", [[0.1] * 3000 + [0.3] * 3000, [0.3] * 3000 + [0] * 600])
def test_a_file_and_a_pipe_give_one_model(tmp_path, rates):
    log = write(tmp_path / "log.csv", drifting_rows(rates, 2))
    as_json("train", log, "--label", "click", "--out", tmp_path / "file")
    assert train_from_pipe(log, "--label", "click", "--out", tmp_path / "pipe").returncode == 0
    assert (predictions(tmp_path / "file", log) == predictions(tmp_path / "pipe", log)).all()


def hourly_rows(day, count, seed):
    rows = drifting_rows([0.2] * count, seed)
    seconds = np.linspace(0, 86_399, count).astype("timedelta64[s]")
    times = np.datetime64(f"2024-05-{day:02}T00:00:00") + seconds
    return [row | {"at": str(time)} for row, time in zip(rows, times, strict=True)]


def test_one_day_of_rows_predicts_the_next(tmp_path):
    today = write(tmp_path / "today.csv", hourly_rows(6, 30_000, 0))
    as_json("train", today, "--label", "click", "--out", tmp_path / "m")
    tomorrow = write(tmp_path / "tomorrow.csv", hourly_rows(7, 2000, 1))
    assert predictions(tmp_path / "m", tomorrow).mean() / 0.2 == pytest.approx(1, abs=0.07)


@pytest.mark.parametrize("kind", ["linear", "stack", "fm"])
def test_a_rise_in_the_last_month_lasts_into_the_next(tmp_path, kind):
    def log(name, rates, first_day, days):
        seconds = np.linspace(0, days * 86_400, len(rates), endpoint=False).astype("m8[s]")
        pairs = zip(drifting_rows(rates, days), np.datetime64(first_day) + seconds, strict=True)
        return write(tmp_path / name, [row | {"at": str(time)} for row, time in pairs])

    earlier = log("earlier.csv", [0.1] * 10_000 + [0.3] * 10_000, "2023-11-01", 60)
    as_json("train", earlier, "--label", "click", "--model", kind, "--out", tmp_path / "m")
    later = log("later.csv", [0.3] * 2000, "2024-01-01", 7)
    assert predictions(tmp_path / "m", later).mean() == pytest.approx(0.3, rel=0.1)


def test_a_log_in_time_order_holds_out_its_end(tmp_path):
    rows = hourly_rows(6, 3000, 0)
    mixed = [rows[n] for n in np.random.default_rng(0).permutation(len(rows))]
    for name, log, wanted in (("ordered", rows, "time:at"), ("mixed", mixed, "random")):
        path = write(tmp_path / f"{name}.csv", log)
        options = "--label", "click", "--epochs", 2, "--out", tmp_path / name
        summary = as_json("train", path, *options)
        assert summary["valid"]["hold_out"] == wanted


@pytest.mark.parametrize("place", [3, 1500, 2990])
def test_one_absurd_label_does_not_move_the_groups(tmp_path, place):
    random = np.random.default_rng(0)
    rows = [{"y": 10 * (n % 3 + 1) + random.normal(), "group": f"g{n % 3}"} for n in range(3000)]
    rows[place]["y"] = 99_999
    log = write(tmp_path / "log.csv", rows)
    as_json("train", log, "--label", "y", "--loss", "squared", "--out", tmp_path / "m")
    assert predictions(tmp_path / "m", log)[:3] == pytest.approx([10, 20, 30], abs=1)


def test_rows_grouped_with_counts_teach_what_the_raw_rows_do(tmp_path):
    effects = np.random.default_rng(0).normal(size=(2, 12))

    def raw_rows(seed):
        random = np.random.default_rng(seed)
        first, second = np.minimum(random.geometric(0.3, (2, 30_000)), 11)
        clicks = random.logistic(size=30_000) < effects[0, first] + effects[1, second] - 1
        triples = zip(clicks, first, second, strict=True)
        return [{"click": int(y), "query": f"q{a}", "page": f"p{b}"} for y, a, b in triples]

    raw, test = raw_rows(1), write(tmp_path / "test.csv", raw_rows(2))
    counted = sorted(Counter(tuple(row.items()) for row in raw).items())
    grouped = [dict(row) | {"n": count} for row, count in counted]
    losses = []
    for name, rows, options in (("raw", raw, []), ("grouped", grouped, ["--weight", "n"])):
        log = write(tmp_path / f"{name}.csv", rows)
        as_json("train", log, "--label", "click", "--out", tmp_path / name, *options)
        chances = predictions(tmp_path / name, test)
        clicks = np.array([row["click"] for row in raw_rows(2)])
        losses.append(-np.log(np.where(clicks, chances, 1 - chances)).mean())
    assert losses[1] == pytest.approx(losses[0], abs=0.003)


def test_the_sampling_rate_carries_over_until_it_is_restated(tmp_path):
    days = [write(tmp_path / f"{n}.csv", drifting_rows([0.5] * 4000, n)) for n in range(3)]
    model = tmp_path / "m"
    as_json("train", days[0], "--label", "click", "--sampled-at", 0.1, "--out", model)
    as_json("train", days[1], "--from", model, "--out", model)
    assert predictions(model, days[2]).mean() == pytest.approx(1 / 11, rel=0.1)
    as_json("train", days[2], "--from", model, "--out", model, "--sampled-at", 1)
    assert predictions(model, days[2]).mean() == pytest.approx(0.5, rel=0.1)


def test_min_count_is_the_count_filter(drift, tmp_path):
    train = "train", drift[0], "--label", "click", "--out"
    plain = as_json(*train, tmp_path / "a", "--min-count", 110)
    spelled = as_json(*train, tmp_path / "b", "--entry", "count_filter_entry:110")
    assert 30 < plain["ids"] == spelled["ids"] < 230
    both = "--min-count", 2, "--entry", "none"
    assert "give one of them" in refusal(*train, tmp_path / "c", *both)


def test_a_step_in_the_rate_is_not_left_to_the_weekdays(tmp_path):
    def log(name, days, rates):
        rows = drifting_rows(np.repeat(rates, 3000), len(days))
        times = np.linspace(days.start, days.stop, len(rows), endpoint=False) * 86_400
        times = np.datetime64("2024-03-04") + times.astype("m8[s]")
        return write(
            tmp_path / name, [x | {"time": str(at)} for x, at in zip(rows, times, strict=True)]
        )

    earlier = log("earlier.csv", range(11), [0.1] * 8 + [0.3] * 3)
    as_json("train", earlier, "--label", "click", "--out", tmp_path / "m")
    assert (
        as_json("eval", tmp_path / "m", log("later.csv", range(11, 12), [0.3]))["calibration"] > 0.8
    )


def test_memorised_rows_of_a_thinned_log_do_not_raise_the_rate(tmp_path):
    def log(name, seed):
        random = np.random.default_rng(seed)
        effects = np.random.default_rng(0).normal(size=20_000)
        users = random.integers(len(effects), size=60_000)
        clicks = random.logistic(size=len(users)) < effects[users] - 1
        rows = [{"click": int(x), "user": f"u{y}"} for x, y in zip(clicks, users, strict=True)]
        return write(tmp_path / name, rows)

    def calibration(*options):
        options = "--label", "click", "--negative-rate", 0.1, "--hold-out", "random", *options
        as_json("train", log("first.csv", 1), *options, "--out", tmp_path / "m", "--overwrite")
        return as_json("eval", tmp_path / "m", log("second.csv", 2))["calibration"]

    # With --shuffle, the level is left as it was learned.
    assert calibration() == pytest.approx(calibration("--shuffle"), abs=0.05)


def test_a_hold_out_by_time_gives_a_log_in_no_order_its_latest_rate(drift, tmp_path):
    rows = drifting_rows([0.1] * 12_000 + [0.3] * 8000, 0)
    numbered = [row | {"at": place} for place, row in enumerate(rows)]
    log = write(tmp_path / "log.csv", list(np.random.default_rng(0).permutation(numbered)))
    options = "--ignore", "at", "--hold-out", "time:at", "--epochs", 1
    as_json("train", log, "--label", "click", "--out", tmp_path / "m", *options)
    assert as_json("eval", tmp_path / "m", drift[1])["calibration"] == pytest.approx(1, abs=0.1)
