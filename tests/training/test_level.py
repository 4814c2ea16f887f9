"""The rate that a model ends at, and the rows and weights that decide it."""

from collections import Counter

import numpy as np
import pytest
from logs import as_json, predictions, printed, refusal, write

import manyhot as mh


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


def timed_rows(rates, first_minute):
    rows = drifting_rows(rates, first_minute)
    start = np.datetime64("2024-03-04T00:00") + first_minute
    # Every part of the log has all hours of the week, so that no time explains the rate.
    return [row | {"time": str(start + 11 * place)} for place, row in enumerate(rows)]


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
    train = "train", drift[0], "--label", "click", "--ignore", "at", "--out"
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


@pytest.fixture(scope="module")
def drift(tmp_path_factory):
    """A rise in the rate, with a column that numbers the rows, and the rows that come next."""
    folder = tmp_path_factory.mktemp("drift")
    rows = drifting_rows([0.1] * 12_000 + [0.3] * 8000, 0)
    earlier = write(folder / "earlier.csv", [row | {"at": n} for n, row in enumerate(rows)])
    return earlier, write(folder / "later.csv", drifting_rows([0.3] * 5000, 1))


def decided(summary, what):
    (decision,) = (x for x in summary["decisions"] if x["what"] == what)
    return decision


@pytest.mark.parametrize(
    "options", ["", "--hold-out time", "--cross auto", "--epochs 3", "--model fm", "--model stack"]
)
@pytest.mark.parametrize(
    ("clock", "rate"),
    [("", 0.18), ("--level latest", 0.3), ("--time at", 0.3), ("--time at --level all", 0.18)],
)
def test_a_model_ends_at_the_rate_that_its_clock_and_level_name(
    drift, tmp_path, options, clock, rate
):
    options = "--ignore", "at", *options.split(), *clock.split()
    as_json("train", drift[0], "--label", "click", "--out", tmp_path / "m", *options)
    assert predictions(tmp_path / "m", drift[1]).mean() == pytest.approx(rate, rel=0.17)


@pytest.mark.parametrize(
    "options", ["", "--shuffle", "--model fm --epochs 1", "--model stack --shuffle"]
)
def test_the_last_rows_of_a_log_sorted_by_label_never_set_the_level(tmp_path, options):
    rows = sorted(drifting_rows([0.2] * 3000, 0), key=lambda row: row["click"])
    log, model = write(tmp_path / "log.csv", rows), tmp_path / "m"
    as_json("train", log, "--label", "click", "--level", "latest", "--out", model, *options.split())
    assert predictions(model, log).mean() == pytest.approx(0.2, abs=0.03)


@pytest.mark.parametrize("loss", ["squared", "poisson", "softmax"])
@pytest.mark.parametrize("kind", ["linear", "stack"])
def test_every_loss_ends_at_the_latest_level(kind, loss):
    random = np.random.default_rng(0)
    at = random.permutation(12_000)
    labels = random.binomial(2, np.where(at < 9000, 0.2, 0.6))
    table = {"at": at, "ad": [f"a{x}" for x in random.integers(20, size=len(at))]}
    estimator = mh.Classifier if loss == "softmax" else mh.Regressor
    model = estimator(kind, loss=loss, time="at", ignore=["at"]).fit(table, labels)
    means = model.predict_proba(table) @ [0, 1, 2] if loss == "softmax" else model.predict(table)
    assert means.mean() == pytest.approx(1.2, rel=0.08)


def test_the_clock_is_the_full_column_with_the_latest_times_and_is_saved(tmp_path):
    def log(name, first_minute):
        rows = timed_rows([0.2] * 500, first_minute)
        more = [{"joined": "2020-01-05", "bought": "2030-01-01" * row["click"]} for row in rows]
        return write(tmp_path / name, [a | b for a, b in zip(more, rows, strict=True)])

    model = tmp_path / "m"
    options = "--label", "click", "--out", model
    assert decided(as_json("train", log("a.csv", 0), *options), "clock")["chosen"] == "time"
    onward = "--from", model, "--out", model
    assert decided(as_json("train", log("b.csv", 6000), *onward), "clock")["chosen"] == "time"
    for name, given in (("c.csv", ["--time", "none"]), ("d.csv", [])):
        summary = as_json("train", log(name, ord(name[0]) * 200), *onward, *given)
        assert decided(summary, "clock")["chosen"] == "none"
    assert "neither times nor numbers" in refusal("train", log("e.csv", 1), *onward, "--time", "ad")


@pytest.mark.parametrize(("has_true_time", "ignored"), [(False, 1), (True, 1), (True, 0)])
def test_a_time_that_follows_the_label_is_not_the_clock(tmp_path, has_true_time, ignored):
    rows = timed_rows([0.3] * 4000, 0)
    for row, day in zip(rows, np.random.default_rng(0).integers(1, 28, len(rows)), strict=True):
        row["updated_at"] = f"2025-{1 + 3 * row['click']:02}-{day:02}"
        if not has_true_time:
            del row["time"]
    log, model = write(tmp_path / "log.csv", rows), tmp_path / "m"
    options = "--label", "click", *["--ignore", "updated_at"] * ignored, "--out", model
    assert decided(as_json("train", log, *options), "clock")["chosen"] != "updated_at"
    assert predictions(model, log).mean() == pytest.approx(0.3, abs=0.05)


def test_a_later_day_may_lack_an_ignored_clock_or_its_times(tmp_path):
    first, model = write(tmp_path / "a.csv", timed_rows([0.3] * 500, 0)), tmp_path / "m"
    options = "--label", "click", "--model", "stack", "--out", model, "--overwrite"
    rows = drifting_rows([0.3] * 500, 1)
    for ignored, later in ((["--ignore", "time"], rows), ([], [x | {"time": ""} for x in rows])):
        as_json("train", first, *options, *ignored)
        log = write(tmp_path / "b.csv", later)
        assert as_json("train", log, "--from", model, "--out", model)["total_rows"] == 1000


def conversions(path, today):
    """A log as it stands at the start of `today`. A conversion takes up to three days."""
    random = np.random.default_rng(0)
    days = np.sort(random.uniform(0, 40, 40_000))
    arrives = np.where(random.random(len(days)) < 0.2, days + random.uniform(0, 3, len(days)), 99)
    times = np.datetime64("2024-03-01") + (days * 86_400).astype("m8[s]")
    rows = [
        {"click": int(arrival < today), "time": str(time), "ad": f"a{n % 17}"}
        for n, (arrival, time) in enumerate(zip(arrives, times, strict=True))
    ]
    stray = rows[0] | {"time": "2099-01-01T00:00:00"}
    return write(path, [*[stray] * 200, *rows[: days.searchsorted(today)]]), days


@pytest.mark.parametrize("kind", ["linear", "stack"])
def test_under_a_label_delay_each_row_is_learned_once_when_it_is_ripe(tmp_path, kind):
    log, model = tmp_path / "log.csv", tmp_path / "m"
    options = "--label", "click", "--model", kind, "--label-delay", "3d"
    for today in (25, 26, 26, 40):
        _, days = conversions(log, today)
        summary = as_json("train", log, *options, "--out", model)
        options = "--from", model
        latest = days[days < today][-1]
        assert summary["total_rows"] == pytest.approx(days.searchsorted(latest - 3), abs=1)
    assert predictions(model, log).mean() == pytest.approx(0.2, rel=0.07)


def test_a_run_that_would_lose_the_waiting_rows_is_refused(tmp_path):
    rows, model = timed_rows([0.3] * 2000, 0), tmp_path / "m"
    first, second = write(tmp_path / "a.csv", rows[:1000]), write(tmp_path / "b.csv", rows[1000:])
    as_json("train", first, "--label", "click", "--label-delay", "1d", "--out", model)
    onward = "--from", model, "--out", model
    assert "left waiting" in refusal("train", second, *onward)
    assert "--time differs" in refusal("train", first, second, *onward, "--time", "none")
    assert as_json("train", first, second, *onward, "--label-delay", 0)["total_rows"] == 2000


def test_the_summary_sets_the_level_against_the_mean(tmp_path):
    log, _ = conversions(tmp_path / "log.csv", 30)
    text = printed("train", log, "--label", "click", "--out", tmp_path / "m")
    assert "days: the mean is 0." in text and "in the whole log (--level)" in text


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--label-delay soon", "such as 30m"),
        ("--label-delay 7", "like 7d"),
        ("--label-delay 7d --time none", "needs a clock"),
        ("--label-delay 52w", "no new row"),
    ],
)
def test_a_label_delay_that_cannot_work_is_refused(tmp_path, options, cause):
    log = write(tmp_path / "log.csv", timed_rows([0.3] * 200, 0))
    train = "train", log, "--label", "click", "--out", tmp_path / "m"
    assert cause in refusal(*train, *options.split())


@pytest.mark.parametrize("rate", [0.05, 0.2, 0.5])
def test_a_jump_from_the_earlier_rate_is_remarked_on(tmp_path, rate):
    model = tmp_path / "m"
    first = write(tmp_path / "a.csv", drifting_rows([0.2] * 5000, 0))
    as_json("train", first, "--label", "click", "--out", model)
    second = write(tmp_path / "b.csv", drifting_rows([rate] * 5000, 1))
    jumps = as_json("train", second, "--from", model, "--out", model)["rate_jumps"]
    assert [x["now"] for x in jumps] == ([] if rate == 0.2 else [pytest.approx(rate, abs=0.02)])


def test_one_label_of_several_may_never_occur():
    users = np.arange(2000) % 20
    labels = np.column_stack([users % 2, users % 3 == 0, np.zeros(2000)]).astype(int)
    table = {"user": [f"u{x}" for x in users]}
    model = mh.Classifier().fit(table, labels)
    assert model.summary_["constant_labels"] == ["label_3"]
    assert model.predict_proba(table).mean(0) == pytest.approx([0.5, 0.35, 0], abs=0.01)


@pytest.mark.parametrize("values", [3, 30, 3000])
@pytest.mark.parametrize("kind", ["linear", "stack"])
def test_weights_count_rows_only_where_rows_are_grouped(kind, values):
    random = np.random.default_rng(values)
    cells = np.minimum(random.zipf(1.3, (20_000, 2)), [values, 12])
    rows = np.column_stack([cells, random.random(len(cells)) < 0.3])
    grouped, counts = np.unique(rows, axis=0, return_counts=True)

    def reading(table, weights, **options):
        model = mh.Classifier(kind, epochs=1, **options).fit(table[:, :2], table[:, 2], weights)
        return decided(model.summary_, "weights")["chosen"]

    assert reading(grouped, counts // counts.min()) == "counts of equal rows"
    assert reading(grouped, counts, counts=False) == "relative"
    assert reading(rows, random.geometric(0.3, len(rows))) == "relative"
