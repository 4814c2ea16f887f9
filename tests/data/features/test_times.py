import itertools
import zoneinfo
from datetime import UTC, datetime, timedelta

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from logs import assert_same_examples, features, read, write
from sklearn.metrics import roc_auc_score

import manyhot as mh
from manyhot.data.cells import cells_of
from manyhot.data.features.schema import Column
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
    "[%d/%b/%Y:%H:%M:%S +0000]",
    "%Y%m%dT%H%M%SZ",
    "%Y%m%dT%H%M%S+0900",
    "%Y%m%d %H:%M:%S",
    "%Y-%m-%d_%H-%M-%S",
    "%Y-%m-%d-%H.%M.%S.%f",
    "%d-%b-%y %I.%M.%S.%f %p",
    "%d%b%Y:%H:%M:%S",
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
def test_unix_time_counts_in_a_column_named_for_time(tmp_path, iso, unit):
    cells = [int(x.timestamp()) * unit for x in MOMENTS]
    assert_same_examples(iso, read_times(tmp_path / "log", cells, "created_at")[1])
    assert read_times(tmp_path / "log", cells, "user")[0].columns[0].role == "integer"


@pytest.mark.parametrize("unit", [1, 1.0, 10**3, 10**6])
@pytest.mark.parametrize("name", ["t", "4", "zeitpunkt"])
def test_unix_time_in_order_counts_under_any_name(tmp_path, iso, name, unit):
    cells = [int(x.timestamp()) * unit for x in MOMENTS]
    assert_same_examples(iso, read_times(tmp_path / "log", cells, name)[1])
    assert read_times(tmp_path / "log", cells[::-1], name)[0].columns[0].role == "time"


@pytest.mark.parametrize(
    ("name", "role"),
    [
        *((name, "time") for name in ("created", "created_utc", "ctime", "posted_on")),
        *((name, "integer") for name in ("account", "created_by", "playtime")),
    ],
)
def test_digits_in_no_order_go_by_their_name(tmp_path, name, role):
    cells = np.random.default_rng(0).permutation([int(x.timestamp()) for x in MOMENTS])
    assert read_times(tmp_path / "log", cells, name)[0].columns[0].role == role


@pytest.mark.parametrize(("name", "first"), [("account", 1_000_000_000), ("adId", 1_700_000_000)])
def test_ids_in_order_are_no_times(tmp_path, name, first):
    cells = range(first, first + 100)
    assert read_times(tmp_path / "log", cells, name)[0].columns[0].role == "integer"


@pytest.mark.parametrize("spelling", ["%Y%m%d-%H%M%S", "%Y%m%d_%H", "%Y-%m-%d-00%M%H"])
def test_a_code_that_starts_with_a_date_is_no_time(tmp_path, spelling):
    cells = [f"{x:{spelling}}" for x in MOMENTS]
    assert read_times(tmp_path / "log", cells, "order")[0].columns[0].role == "id"


def test_a_spreadsheets_serial_days(tmp_path, iso):
    cells = [round(x.timestamp() / 86_400 + 25_569, 10) for x in MOMENTS]
    assert_same_examples(iso, read_times(tmp_path / "log", cells)[1])


def test_parquet_timestamps(tmp_path, iso):
    pq.write_table(pa.table({"y": [1] * len(MOMENTS), "time": MOMENTS}), tmp_path / "log")
    assert_same_examples(iso, read(tmp_path / "log", label="y")[1])


def test_the_clock_and_the_calendar_are_features(tmp_path):
    cells = ["2024-03-04 09:10", "2024-03-11 09:50", "2024-03-05 09:10", "2024-03-04 20:00"]
    cells += ["2024-02-29 20:00", "2025-03-01 20:00"]
    batch = read_times(tmp_path / "log", cells)[1]
    shared = [len({*features(batch, 0)} & {*features(batch, row)}) for row in range(1, 6)]
    assert shared == [5, 3, 3, 1, 1]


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
    assert (
        TimeColumn(Column("t", "time")).seconds(cells_of([moment.isoformat()], ["t"], ""))
        == moment.timestamp()
    )


@given(
    st.lists(st.sampled_from([*"0129-/.: TZ+", "2024", "Jan", "pm", "99999999999"]), max_size=40)
)
def test_fuzz_gives_a_time_or_none(pieces):
    try:
        seconds = TimeColumn(Column("t", "time", date_order="dmy", zone="UTC")).seconds(
            cells_of(["".join(pieces)], ["t"], "")
        )[0]
    except InputError as error:
        assert "--dates" in str(error)
    else:
        assert np.isnan(seconds) or abs(seconds) < 3e11


def forms_of(instants, folder):
    """The same instants, as a table for each way to write them."""
    tokyo, york = (instants.tz_convert(zone) for zone in ("Asia/Tokyo", "America/New_York"))
    unix = instants.as_unit("s").asi8
    columns = {
        "Tokyo": tokyo,
        "New York": york,
        "+09:00": [x.isoformat() for x in tokyo],
        "-0500 and -0400": york.strftime("%d/%b/%Y:%H:%M:%S %z"),
        "year last": york.strftime("%a %b %d %H:%M:%S %z %Y"),
        "EST and EDT": york.strftime("%Y-%m-%d %H:%M:%S %Z"),
        "Z": instants.strftime("%Y-%m-%dT%H:%M:%SZ"),
        "GMT": instants.strftime("%a, %d %b %Y %H:%M:%S GMT"),
        "seconds": unix,
        "float nanoseconds": unix * 1e9,
    }
    forms = {name: pd.DataFrame({"time": column}) for name, column in columns.items()}
    pq.write_table(pa.table(forms["Tokyo"]), folder / "plain", store_schema=False)
    return forms | {"Parquet without Arrow's zone": pq.read_table(folder / "plain")}


INSTANTS = pd.date_range("2024-03-01", periods=600, freq="1h", tz="UTC")


def test_an_instant_has_one_score_however_it_is_written(tmp_path):
    forms, labels = forms_of(INSTANTS, tmp_path), INSTANTS.hour < 9
    for trained_on in forms.values():
        model = mh.Classifier().fit(trained_on, labels)
        wanted = model.decision_function(trained_on)
        assert roc_auc_score(labels, wanted) > 0.95
        for name, table in forms.items():
            rows = pa.table(table).to_pylist()
            assert model.decision_function(table) == pytest.approx(wanted), name
            assert model.decision_function(rows) == pytest.approx(wanted, abs=1e-6), name


@pytest.mark.parametrize("zone", ["America/New_York", "Australia/Lord_Howe", "+05:45"])
def test_a_time_with_no_zone_is_on_the_models_clock(tmp_path, zone):
    instants = pd.date_range("2024-01-01", periods=3000, freq="3h", tz="UTC")
    local = instants.tz_convert(zone).tz_localize(None)
    mh.Classifier(zone=zone).fit({"time": instants.as_unit("s").asi8}, local.hour < 9).save(
        tmp_path
    )
    model = mh.Classifier.load(tmp_path)
    assert model.decision_function({"time": local}) == pytest.approx(
        model.decision_function({"time": instants})
    )


def test_an_offset_is_refused_where_training_named_no_zone():
    table = {"time": INSTANTS.tz_localize(None)}
    model = mh.Classifier().fit(table, INSTANTS.hour < 9)
    request = [{"time": "2024-03-05T13:00:00+09:00"}]
    with pytest.raises(ValueError, match=r"name no zone.*zone"):
        model.predict(request)
    model.set_params(zone="+09:00").partial_fit(table, INSTANTS.hour < 9)
    local = [{"time": "2024-03-05 13:00"}]
    assert model.decision_function(request) == model.decision_function(local)
    with pytest.raises(ValueError, match="zone differs"):
        model.set_params(zone="UTC").partial_fit(table, INSTANTS.hour < 9)
    with pytest.raises(ValueError, match="no time zone"):
        mh.Classifier(zone="Mars/Olympus").fit(table, INSTANTS.hour < 9)


def test_each_day_has_the_month_and_year_of_the_calendar(tmp_path):
    days = pd.date_range("1967-01-01", "2001-01-01", freq="1D")
    ids = read_times(tmp_path / "log", days.strftime("%Y-%m-%d"))[1].ids.reshape(-1, 5)
    for place, wanted in ((3, days.month), (4, days.year)):
        assert (pd.factorize(ids[:, place])[0] == pd.factorize(wanted)[0]).all()


DECADES = pd.to_datetime(np.random.default_rng(0).integers(7e8, 18e8, 300), unit="s", utc=True)
ZONES = ["Asia/Tokyo", "America/Juneau", "Asia/Novosibirsk", "Etc/GMT+5", "America/Port-au-Prince"]


def seconds_in(zone, cells):
    column = Column("time", "time", zone=zone, date_order="dmy")
    return TimeColumn(column).seconds(cells_of(cells, ["time"], "log"))


@pytest.mark.parametrize("zone", ["UTC", "Europe/Paris"])
@pytest.mark.parametrize(
    "spelling",
    ["{:%Y-%m-%d %H:%M:%S}.000 {}", "{:%Y-%m-%dT%H:%M:%S}[{}]", "{:%d/%m/%Y %I:%M:%S %p} {}"],
)
def test_each_time_may_name_its_own_zone(zone, spelling):
    local = [(x.tz_convert(name), name) for x, name in zip(DECADES, itertools.cycle(ZONES))]
    found = seconds_in(zone, [spelling.format(*pair) for pair in local])
    assert (found == seconds_in(zone, [x.isoformat() for x in DECADES])).all()


def test_a_clock_that_comes_twice_or_never_is_read_as_python_reads_it():
    zone = zoneinfo.ZoneInfo("America/New_York")
    days = [pd.date_range(day, periods=16, freq="15min") for day in ("2024-03-10", "2024-11-03")]
    clocks = [clock.to_pydatetime() for day in days for clock in day]
    found = seconds_in("UTC", [f"{clock} {zone}" for clock in clocks])
    assert found.tolist() == [clock.replace(tzinfo=zone).timestamp() for clock in clocks]


def test_a_column_keeps_the_zone_that_its_cells_name_and_requests_follow():
    cells = [f"{x.tz_convert('America/Juneau'):%Y-%m-%d %H:%M:%S} America/Juneau" for x in DECADES]
    model = mh.Classifier().fit({"at": cells}, np.arange(len(cells)) % 2)
    assert model.summary_["columns"][0]["zone"] == "America/Juneau"
    wanted = model.decision_function({"at": DECADES})
    assert model.decision_function([{"at": cell} for cell in cells]) == pytest.approx(wanted)
    with pytest.raises(ValueError, match="zone this machine does not know"):
        model.decision_function([{"at": "2024-03-05 13:45:00 Mars/Olympus"}])


@pytest.mark.parametrize(
    ("spell", "unit"),
    [
        (lambda x: f"{x:%Y%m%dT%H%MZ}", "min"),
        (lambda x: f"{x:%Y-%m-%dt%H:%M:%Sz}", "s"),
        (lambda x: f"{x.tz_convert('+01:00'):%Y-%m-%dT%H}+01:00", "h"),
        (lambda x: f"{x.tz_convert('-05:00'):%Y-%m-%dT%H}-05:00", "h"),
        (lambda x: f"{x.tz_convert('-03:00'):%Y-%m-%d %H:%M:%S} BRT", "s"),
        (lambda x: f"{x.tz_convert('-08:00'):%a %b %d %H:%M:%S.123 %Y} PST", "s"),
        (lambda x: f"{x:%a %b %d %Y %H:%M:%S} GMT+0000 (Coordinated Universal Time, Marl)", "s"),
        (lambda x: f"{x.timestamp():.9E}".replace("+0", ""), "s"),
        (lambda x: f"{x.timestamp() * 1000:.12e}", "s"),
        (lambda x: f"{x.timestamp() * 1000:.0f}", "s"),
        (lambda x: f"{x.timestamp():.0f}000000", "s"),
    ],
)
def test_further_spellings_of_an_instant(tmp_path, spell, unit):
    cells = [*map(spell, DECADES)]
    wanted = seconds_in("Asia/Tokyo", [x.isoformat() for x in DECADES.floor(unit)])
    assert (seconds_in("Asia/Tokyo", cells) == wanted).all()
    assert read_times(tmp_path / "log", cells)[0].columns[0].role == "time"


@pytest.mark.parametrize("spelling", ["%G-W%V-%u", "%Y-%m-%d+01:00"])
def test_further_spellings_of_a_date(tmp_path, spelling):
    logs = (read_times(tmp_path / "log", DECADES.strftime(x))[1] for x in ("%Y-%m-%d", spelling))
    assert_same_examples(*logs)


def test_a_spreadsheets_rounded_milliseconds_are_no_time():
    assert np.isnan(seconds_in("UTC", ["1.70964E+12"])).all()


def test_sparks_int96_holds_instants(tmp_path):
    times = pa.array([*DECADES, pd.Timestamp("9999-12-31", tz="UTC")], pa.timestamp("us", "UTC"))
    table = pa.table(
        {
            "y": np.ones(len(times)),
            "at": times,
            "visit": pa.StructArray.from_arrays([times], ["at"]),
        }
    )
    logs = []
    for is_int96 in (False, True):
        options = {"use_deprecated_int96_timestamps": is_int96, "store_schema": False}
        pq.write_table(table, tmp_path / "log", **options)
        logs.append(read(tmp_path / "log", label="y", zone="Asia/Tokyo")[1])
    assert_same_examples(*logs)
