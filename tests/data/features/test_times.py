from datetime import UTC, datetime, timedelta

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from logs import assert_same_examples, features, read, write

from manyhot.data.cells import cells_of
from manyhot.data.features.times import TimeColumn
from manyhot.errors import InputError

MOMENTS = [datetime(2024, 2, 1, tzinfo=UTC) + timedelta(hours=7 * step) for step in range(120)]
SPELLINGS = [
    "%Y-%m-%dT%H:%M:%SZ",
    "%Y-%m-%d %H:%M:%S.%f+00:00",
    "%Y/%m/%d %H:%M",
    "%d.%m.%Y %H:%M",
    "%d/%m/%Y %H:%M:%S",
    "%m/%d/%y %I:%M %p",
    "%d-%b-%Y %H:%M",
    "%B %d, %Y %I:%M:%S %p",
    "%a, %d %b %Y %H:%M:%S GMT",
    "%a %b %d %H:%M:%S %Y",
    "%d/%b/%Y:%H:%M:%S -0500",
    "%Y%m%d%H%M%S",
    "%Y%m%d%H",
    "%y%m%d%H",
]


def read_times(path, cells, name="time", **options):
    return read(write(path, [{"y": 1, name: cell} for cell in cells]), label="y", **options)


@pytest.fixture
def iso(tmp_path):
    schema, batch = read_times(tmp_path / "iso", [f"{x:%Y-%m-%d %H:%M:%S}" for x in MOMENTS])
    assert schema.columns[0].role == "time"
    return batch


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_gives_the_same_features(tmp_path, iso, spelling):
    assert_same_examples(iso, read_times(tmp_path / "log", [f"{x:{spelling}}" for x in MOMENTS])[1])


@pytest.mark.parametrize("unit", [1, 1.0, 10**3, 10**6, 10**9])
def test_unix_time_counts_only_in_a_column_named_for_time(tmp_path, iso, unit):
    cells = [int(x.timestamp()) * unit for x in MOMENTS]
    assert_same_examples(iso, read_times(tmp_path / "log", cells, "created_at")[1])
    assert read_times(tmp_path / "log", cells, "user")[0].columns[0].role == "integer"


def test_a_spreadsheets_serial_days(tmp_path, iso):
    cells = [round(x.timestamp() / 86_400 + 25_569, 10) for x in MOMENTS]
    assert_same_examples(iso, read_times(tmp_path / "log", cells)[1])


def test_parquet_timestamps(tmp_path, iso):
    pq.write_table(pa.table({"y": [1] * len(MOMENTS), "time": MOMENTS}), tmp_path / "log")
    assert_same_examples(iso, read(tmp_path / "log", label="y")[1])


def test_the_hour_and_the_weekday_are_features(tmp_path):
    cells = ["2024-03-04 09:10", "2024-03-11 09:50", "2024-03-05 09:10", "2024-03-04 20:00"]
    batch = read_times(tmp_path / "log", cells)[1]
    shared = [len({*features(batch, 0)} & {*features(batch, row)}) for row in (1, 2, 3)]
    assert shared == [3, 1, 1]


def test_a_clock_alone_gives_its_hour(tmp_path):
    batch = read_times(tmp_path / "log", ["13:45:10", "1:05 PM", "9:45"])[1]
    assert features(batch, 0) == features(batch, 1) != features(batch, 2)


def test_an_open_order_of_day_and_month_is_asked_for(tmp_path):
    with pytest.raises(InputError, match=r"record 2.*01/02/2024.*--dates"):
        read_times(tmp_path / "log", ["01/02/2024"] * 3)
    told = read_times(tmp_path / "log", ["01/02/2024"], text={"dates": "dmy"})[1]
    assert_same_examples(read_times(tmp_path / "log", ["2024-02-01"])[1], told)
    with pytest.raises(InputError, match="record 3"):
        read_times(tmp_path / "log", ["13/02/2024", "02/13/2024"])


@pytest.mark.parametrize("cells", [["1.2.10", "3.1.12"], ["10.0.0.1", "10.1.20.3"], ["1-2-3"]])
def test_versions_and_addresses_are_not_times(tmp_path, cells):
    assert read_times(tmp_path / "log", cells, "x")[0].columns[0].role == "id"


@given(st.datetimes(datetime(1000, 1, 1)))
def test_seconds_agree_with_the_standard_library(moment):
    moment = moment.replace(microsecond=0, tzinfo=UTC)
    assert TimeColumn("t").seconds(cells_of([moment.isoformat()], ["t"], "")) == moment.timestamp()


@given(
    st.lists(st.sampled_from([*"0129-/.: TZ+", "2024", "Jan", "pm", "99999999999"]), max_size=40)
)
def test_fuzz_gives_a_time_or_none(pieces):
    try:
        seconds = TimeColumn("t", "dmy").seconds(cells_of(["".join(pieces)], ["t"], ""))[0]
    except InputError as error:
        assert "--dates" in str(error)
    else:
        assert np.isnan(seconds) or abs(seconds) < 3e11
