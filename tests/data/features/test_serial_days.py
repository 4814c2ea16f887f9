"""A spreadsheet may save a column of dates as counts of days, whatever the column's name."""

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


def test_a_request_may_give_an_early_date_as_its_count_of_days():
    days = [datetime.datetime(1950, 1, 1) + 100 * n * DAY for n in range(60)]
    model = mh.Classifier().fit({"born": days}, np.arange(60) % 2)
    rows = [{"born": (day - DAY_0).days} for day in days]
    assert model.decision_function(rows) == pytest.approx(model.decision_function({"born": days}))
