"""A spreadsheet respells dates and rounds long numbers, whatever their column's name."""

import datetime

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from logs import assert_same_examples, read, write

import manyhot as mh
from manyhot.errors import InputError

DAY = datetime.timedelta(days=1)
DAY_0 = datetime.datetime(1899, 12, 30)
MOMENTS = st.datetimes(datetime.datetime(1928, 1, 1), datetime.datetime(2099, 1, 1))
TIMES = st.lists(MOMENTS.map(lambda x: x.replace(microsecond=0)), min_size=1, max_size=10)


def serial(time):
    return f"{(time - DAY_0) / DAY:.15g}"


def examples(path, cells, role="time"):
    log = write(path, "y;signup\n" + "".join(f"1;{cell}\n" for cell in cells))
    return read(log, label="y", roles={"signup": role})[1]


@given(TIMES, st.sampled_from(".,"))
def test_a_column_of_times_reads_counts_of_days(tmp_path, times, mark):
    path = tmp_path / "log"
    serials = [serial(time).replace(".", mark) for time in times]
    assert_same_examples(examples(path, times), examples(path, serials))


@pytest.mark.parametrize(
    ("parts", "role"),
    [(86_400, "time"), (1440, "time"), (12, "amount"), (100, "amount"), (997, "amount")],
)
def test_days_to_the_second_are_times_under_any_name(tmp_path, parts, role):
    days = 45_000 + np.random.default_rng(0).integers(300 * parts, size=200) / parts
    log = write(tmp_path / "log", [{"y": 1, "x": f"{day:.15g}"} for day in days])
    assert read(log, label="y")[0].columns[0].role == role


def test_a_clock_alone_may_be_a_share_of_the_day(tmp_path):
    clocks = [datetime.time(hour, 20) for hour in range(24)]
    shares = [f"{(hour + 1 / 3) / 24:.15g}" for hour in range(24)]
    assert_same_examples(examples(tmp_path / "log", clocks), examples(tmp_path / "log", shares))


@given(MOMENTS, st.sampled_from(["%Y-%m-%d", "%d.%m.%Y", "%m/%d/%Y %H:%M", "%Y-%m-%dT%H:%M:%S"]))
def test_a_column_of_numbers_refuses_a_date(tmp_path, time, spelling):
    with pytest.raises(InputError, match="a date, but the model reads numbers"):
        examples(tmp_path / "log", [45356, time.strftime(spelling)], "integer")


def test_codes_and_versions_among_numbers_are_no_dates(tmp_path):
    cells = [7, "10.0.1904", "2024-03-05-0001", "555-12-1234", "1-2-3", "2024-03", "12-"]
    assert len(examples(tmp_path / "log", cells, "integer")) == len(cells)


@pytest.mark.parametrize("spelling", ["%d-%b", "%M:%S.0", "%d de mayo"])
def test_a_file_of_times_in_an_unread_spelling_is_refused(tmp_path, spelling):
    times = [datetime.datetime(2024, 3, 1, 9, 2 * n) + n * DAY for n in range(30)]
    write(first := tmp_path / "first", [{"y": 1, "seen": time} for time in times * 40])
    write(later := tmp_path / "later", [{"y": 1, "seen": x.strftime(spelling)} for x in times])
    with pytest.raises(InputError, match=r"later, record .* not a time in a spelling"):
        read(first, later, label="y")


def test_a_column_of_times_may_be_mostly_placeholders(tmp_path):
    cells = ["2024-03-05", *["", "NA", "never", "0000-00-00", "0001-01-01", "-1"] * 20]
    assert len(examples(tmp_path / "log", cells)) == len(cells)


@given(st.integers(10**11, 10**15 - 10**13), st.integers(2, 5))
def test_a_rounded_id_is_refused_and_a_rounded_amount_is_not(tmp_path, code, decimals):
    path, rounded = tmp_path / "log", f"{code:.{decimals}E}"
    for role in ("id", "integer"):
        with pytest.raises(InputError, match="lost the digits of an exact ID"):
            examples(path, [rounded], role)
    assert len(examples(path, [rounded], "amount")) == 1
    assert_same_examples(
        examples(path, [code], "integer"), examples(path, [f"{code:.14E}"], "integer")
    )


def test_a_recommender_refuses_rounded_items():
    rows = {"user": ["a", "b"] * 20, "item": ["4.00638E+12", "4.00639E+12"] * 20}
    with pytest.raises(InputError, match="lost the digits of an exact ID"):
        mh.Recommender(user="user", item="item").fit(rows)


def test_a_request_may_give_an_early_date_as_its_count_of_days():
    days = [datetime.datetime(1950, 1, 1) + 100 * n * DAY for n in range(60)]
    model = mh.Classifier().fit({"born": days}, np.arange(60) % 2)
    rows = [{"born": (day - DAY_0).days} for day in days]
    assert model.decision_function(rows) == pytest.approx(model.decision_function({"born": days}))


@given(st.lists(st.text("ab, ", min_size=1), min_size=1, max_size=10), st.booleans())
def test_quotes_between_tabs_enclose_only_where_every_comma_has_them(tmp_path, words, is_raw):
    def ids(name, content):
        return read(write(tmp_path / name, content), label="y", roles={"x": "id"})[1].ids.tolist()

    cells = [f'"{word}"' if "," in word else word for word in words]
    if is_raw:
        words = cells = [*cells, "a, b"]
    tabs = "y\tx\r\n" + "".join(f"1\t{cell}\r\n" for cell in cells)
    assert ids("tabs", tabs) == ids("commas", [{"y": 1, "x": word} for word in words])
