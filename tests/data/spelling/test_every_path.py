"""Each type's values go down every path, and must get one score or a clear refusal."""

import dataclasses
import datetime as dt
import enum
import json
import uuid
from collections import OrderedDict
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import manyhot as mh
from manyhot.data.log import Log
from manyhot.data.spelling.arrow import column_text, period_texts
from manyhot.data.spelling.python import cell_text
from manyhot.errors import InputError

RANDOM = np.random.default_rng(13)
KINDS = 8
WORDS = ["a", "b c", "café", "x,y", 'q"r', "it's", "東京", "🙂"]
SECONDS = RANDOM.integers(10**9, 2 * 10**9, KINDS)
TICKS = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
UUIDS = [uuid.UUID(bytes=RANDOM.bytes(16)) for _ in range(KINDS)]
DECIMALS = RANDOM.normal(size=KINDS) * 10.0 ** np.arange(-9, 15, 3)
LISTS = [[*RANDOM.integers(20, size=n % 4 + 1).tolist(), 100 + n] for n in range(KINDS)]
VECTORS = RANDOM.normal(size=(KINDS, 4)).astype(np.float32)
MAPS = [[(WORDS[n], 1.5), (f"k:{n}", -0.25), ("gone", None)][: n % 3 + 1] for n in range(KINDS)]
RECORDS = [{"age": n, "home": {"city": WORDS[n]}, "seen": LISTS[n]} for n in range(KINDS)]
JSON_LINES = {"orient": "records", "lines": True, "date_format": "iso", "double_precision": 15}
Colour = enum.Enum("Colour", "A B C D E F G H")


def integers(kind):
    limits = np.iinfo(kind)
    return pa.array(RANDOM.integers(limits.min, limits.max, KINDS, kind))


def ticks(seconds, unit):
    """Every other one has a fraction of a second."""
    return seconds * TICKS[unit] + RANDOM.integers(TICKS[unit], size=KINDS) * (np.arange(KINDS) % 2)


def clocks(kind):
    stored = pa.array(ticks(np.arange(KINDS) * 7000, kind.unit.replace("ns", "us")))
    stored = pa.compute.multiply(stored, 1000 if kind.unit == "ns" else 1)
    return stored.cast(pa.int32() if kind.bit_width == 32 else pa.int64()).view(kind)


def decimals(kind):
    return pa.array([Decimal(int(x)).scaleb(-kind.scale) for x in SECONDS // 1000 * 10], kind)


ARROW = [
    *map(integers, ["i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"]),
    pa.array([True, False]),
    pa.array(RANDOM.normal(size=KINDS).astype(np.float16)),
    pa.array(DECIMALS.astype(np.float32)),
    pa.array(DECIMALS),
    pa.array(np.arange(KINDS) * 1000.0),
    *map(decimals, [pa.decimal128(12, 2), pa.decimal128(38, 0), pa.decimal256(50, 4)]),
    *(pa.array(WORDS, kind) for kind in (pa.string(), pa.large_string(), pa.string_view())),
    *(pa.array(WORDS).cast(kind) for kind in (pa.binary(), pa.large_binary(), pa.binary_view())),
    pa.array([own.bytes for own in UUIDS], pa.binary(16)),
    pa.array([own.bytes for own in UUIDS], pa.uuid()),
    pa.array([b"sixteen letters!", "sixteen lettré!".encode(), b"\xff" * 16, bytes(16), b"\xff"]),
    pa.ExtensionArray.from_storage(pa.bool8(), pa.array([0, 1], pa.int8())),
    pa.ExtensionArray.from_storage(pa.json_(), pa.array([*map(json.dumps, WORDS)])),
    pa.array(SECONDS // 86_400, pa.int32()).view(pa.date32()),
    pa.array(SECONDS // 86_400 * 86_400_000).view(pa.date64()),
    *(
        pa.array(ticks(SECONDS, unit)).view(pa.timestamp(unit, zone))
        for unit, zone in zip(TICKS, [None, "UTC", "America/New_York", "+05:30"], strict=True)
    ),
    pa.array(ticks(SECONDS, "ns")).view(pa.timestamp("ns")),
    *map(clocks, [pa.time32("s"), pa.time32("ms"), pa.time64("us"), pa.time64("ns")]),
    *(pa.array(ticks((np.arange(KINDS) - 2) ** 7, x)).view(pa.duration(x)) for x in TICKS),
    pa.array(WORDS).dictionary_encode(),
    integers("i8").dictionary_encode(),
    *(
        pa.array(LISTS, kind(pa.int64()))
        for kind in (pa.list_, pa.large_list, pa.list_view, pa.large_list_view)
    ),
    pa.array([WORDS[n : n + 3] for n in range(KINDS)]),
    pa.array([[[n], [n + 1, 50]] for n in range(KINDS)]),
    pa.array(VECTORS.tolist(), pa.list_(pa.float32(), 4)),
    pa.array([row[: n % 4 + 1] for n, row in enumerate(VECTORS.tolist())]),
    pa.FixedShapeTensorArray.from_numpy_ndarray(VECTORS.reshape(-1, 2, 2)),
    pa.array(MAPS, pa.map_(pa.string(), pa.float64())),
    pa.array([[(n, 2), (50, n)] for n in range(KINDS)], pa.map_(pa.int64(), pa.int32())),
    pa.array(RECORDS),
    pa.UnionArray.from_sparse(
        pa.array([0, 1] * 4, pa.int8()), [pa.array(WORDS), pa.array(range(KINDS))]
    ),
]
PANDAS = {
    **{
        f"period {x}": pd.Series(pd.period_range("2024-01-01", periods=KINDS, freq=x))
        for x in ("Y", "Q", "M", "W", "D", "h")
    },
    "cut": pd.cut(pd.Series(range(5, 80, 10)), range(0, 90, 10)),
    "cut left": pd.cut(pd.Series(range(5, 80, 10)), range(0, 90, 10), right=False),
    "qcut": pd.qcut(pd.Series(range(KINDS)), KINDS),
    "interval": pd.Series(pd.interval_range(0.0, 4.0, KINDS)),
    "category": pd.Series(WORDS, dtype="category"),
    "mixed category": pd.Series([*WORDS[:4], 1, 2, 3, 4], dtype="category"),
    "str": pd.Series(WORDS, dtype="str"),
    "string": pd.Series(WORDS, dtype="string[python]"),
    "Int64": pd.Series(SECONDS * 2**31, dtype="Int64"),
    "Float32": pd.Series(DECIMALS, dtype="Float32"),
    "boolean": pd.Series([True, False], dtype="boolean"),
    "sparse": pd.Series(range(KINDS), dtype="Sparse[float64]"),
    "uuid": pd.Series(UUIDS),
    "decimal": pd.Series([Decimal(n) / 8 for n in range(KINDS)]),
    "huge": pd.Series([2**80 + n for n in range(KINDS)]),
    "enum": pd.Series(list(Colour)),
    "mixed": pd.Series([2.5, True, 1, 3, 4.5, False, 0, 7], dtype=object),
    "dates and times": pd.Series(
        [dt.date(2024, 1, 1), *(dt.datetime(2024, 1, 1, n) for n in range(1, KINDS))], dtype=object
    ),
    "sets": pd.Series([*map(set, LISTS)]),
    "tuples": pd.Series([*map(tuple, LISTS)]),
    "lists of NumPy's": pd.Series([list(np.array(own)) for own in LISTS]),
    "arrays": pd.Series(list(VECTORS)),
    "maps": pd.Series([*map(dict, MAPS)]),
    "records": pd.Series(RECORDS),
}
POLARS = {
    "Categorical": pl.Series(WORDS, dtype=pl.Categorical),
    "Enum": pl.Series(WORDS, dtype=pl.Enum(WORDS)),
    "Int128": pl.Series([2**80 + n for n in range(KINDS)], dtype=pl.Int128),
    "Object": pl.Series(UUIDS, dtype=pl.Object),
    "Array": pl.Series(VECTORS),
    "List": pl.Series([WORDS[n : n + 3] for n in range(KINDS)], dtype=pl.List(pl.Categorical)),
    "Struct": pl.Series(RECORDS),
    "entries": pl.Series([[{"key": k, "value": v} for k, v in own] for own in MAPS]),
    "Duration": pl.Series([dt.timedelta(seconds=n**6 / 4) for n in range(KINDS)]),
}


@dataclasses.dataclass
class File:
    path: object


class Paths:
    """One column in every form that its own library can make of it without changing a value."""

    def __init__(self, folder):
        self.folder = folder
        self.forms = {}

    def add(self, name, make):
        try:
            self.forms[name] = make()
        except (
            pa.ArrowException,
            pl.exceptions.PolarsError,
            pl.exceptions.PanicException,
            OverflowError,
            TypeError,
            ValueError,
        ):
            return None
        return self.forms[name]

    def add_file(self, name, write):
        self.add(name, lambda: write(self.folder / name) or File(self.folder / name))

    def add_requests(self, name, rows):
        if self.add(name, rows):
            self.add(f"{name}, slowly", lambda: [*map(OrderedDict, self.forms[name])])
            self.add(f"{name}, by column", lambda: {"x": [x["x"] for x in self.forms[name]]})

    def add_pandas(self, frame):
        self.add("pandas", lambda: frame)
        self.add("pandas objects", lambda: frame.astype(object))
        self.add_requests("pandas dicts", lambda: frame.to_dict("records"))
        self.add_file("pandas.parquet", frame.to_parquet)
        self.add_file("pandas.feather", frame.to_feather)
        self.add_file("pandas.jsonl", lambda path: frame.to_json(path, **JSON_LINES))
        self.add_file("pandas.csv", lambda path: frame.assign(y=0).to_csv(path, index=False))

    def add_polars(self, frame):
        self.add("polars", lambda: frame)
        self.add_requests("polars dicts", frame.to_dicts)
        if frame.dtypes[0] not in (pl.Object, pl.Int128):
            self.add_file("polars.parquet", frame.write_parquet)
            self.add_file("polars.arrow", frame.write_ipc)
            self.add_file("polars.jsonl", frame.write_ndjson)
            if not frame.dtypes[0].is_nested():
                self.add_file("polars.csv", frame.with_columns(y=0).write_csv)


def scores(model, form):
    if not isinstance(form, File):
        return model.decision_function(form)
    pairs = Log([form.path], threads=1).read(model._predictor.schema)
    return model._predictor.outputs(batch for _, batch in pairs)


def assert_one_score(forms, picks, *, refused=(), **options):
    labels = np.random.default_rng(0).random(len(picks)) < [(x or 0) / KINDS + 0.1 for x in picks]
    first = next(iter(forms.values()))
    model = mh.Classifier(threads=1, **options).fit(first, labels)
    wanted = scores(model, first)
    assert len(np.unique(wanted)) > len({*picks}) / 2
    for name, form in forms.items():
        if name in refused:
            with pytest.raises(InputError, match=r"'x"):
                scores(model, form)
        else:
            np.testing.assert_allclose(scores(model, form), wanted, atol=1e-5, err_msg=name)


def picks_of(values):
    return [*range(len(values)), None] * 12


def refused_of(kind):
    """CSV cannot hold maps and structs, and JSON gets some values as records or as floats."""
    if kind in ("cut", "cut left", "qcut", "interval", "enum") or "values=int64" in kind:
        return ["pandas.jsonl"]
    return ["pandas.csv"] if kind in ("maps", "records") or kind[:4] in ("map<", "stru") else []


def changed_on_the_way(kind):
    """The forms in which the library itself has made other values of the column's."""
    if "binary" in str(kind) or kind == pa.uuid():
        return ["pandas.csv"]
    if kind == pa.list_(pa.list_(pa.int64())):
        return ["pandas.csv"]
    if kind == pa.map_(pa.int64(), pa.int32()):
        return ["pandas.parquet", "pandas.feather", "pandas.jsonl"]
    if pa.types.is_map(kind):
        return ["pandas.jsonl"]
    return ["pandas", "polars"] if kind == pa.bool8() else []


@pytest.mark.parametrize("values", ARROW, ids=lambda values: str(values.type))
def test_arrow_types(tmp_path, values):
    kind, picks = values.type, picks_of(values)
    padded = pa.concat_arrays([values, pa.nulls(1, kind)])
    pieces = [padded.slice(len(values) if pick is None else pick, 1) for pick in picks]
    table = pa.table({"x": pa.concat_arrays(pieces)})
    paths = Paths(tmp_path)
    paths.add("arrow", lambda: table)
    paths.add("in pieces", lambda: pa.table({"x": pa.chunked_array(pieces)}))
    if not pa.types.is_struct(kind):
        paths.add("run ends", lambda: pa.table({"x": pa.compute.run_end_encode(table["x"])}))
    paths.add_requests("arrow dicts", table.to_pylist)
    paths.add("arrow scalars", lambda: [{"x": x} for x in table["x"]])
    paths.add_file("arrow.parquet", lambda path: pq.write_table(table, path))
    paths.add("pandas on arrow", lambda: table.to_pandas(types_mapper=pd.ArrowDtype))
    if not pa.types.is_union(kind):
        paths.add_pandas(table.to_pandas(integer_object_nulls=True))
    if (frame := paths.add("polars", lambda: pl.from_arrow(table))) is not None:
        paths.add_polars(frame)
    for name in changed_on_the_way(kind):
        paths.forms = {own: x for own, x in paths.forms.items() if not own.startswith(name)}
    assert len(paths.forms) >= 6
    assert_one_score(paths.forms, picks, refused=refused_of(str(kind)))


@pytest.mark.filterwarnings("ignore:Period.day")
@pytest.mark.parametrize("kind", PANDAS)
def test_pandas_types(tmp_path, kind):
    picks = picks_of(PANDAS[kind])
    column = PANDAS[kind].reindex([-1 if pick is None else pick for pick in picks])
    frame = pd.DataFrame({"x": column.reset_index(drop=True)})
    paths = Paths(tmp_path)
    paths.add_pandas(frame)
    if kind in ("mixed", "dates and times"):
        # Arrow makes all the values of one type.
        del paths.forms["pandas.parquet"], paths.forms["pandas.feather"]
    if "cut" in kind:
        del paths.forms["pandas.feather"]  # Once pandas is loaded, Arrow cannot open it.
    assert_one_score(paths.forms, picks, refused=refused_of(kind))


@pytest.mark.parametrize("kind", POLARS)
def test_polars_types(tmp_path, kind):
    picks = picks_of(POLARS[kind])
    paths = Paths(tmp_path)
    paths.add_polars(pl.DataFrame({"x": POLARS[kind].gather(pl.Series(picks, dtype=pl.UInt32))}))
    assert_one_score(paths.forms, picks, refused=["polars.jsonl"] if kind == "entries" else [])


@pytest.mark.parametrize("values", ARROW, ids=lambda values: str(values.type))
def test_a_column_is_spelled_as_its_values_are(values):
    singly = list(values.to_numpy()) if values.type == pa.float32() else values.to_pylist()
    if "list<item: float>" in str(values.type) or "tensor" in str(values.type):
        singly = list(VECTORS)
    texts = [cell_text(value).encode(errors="surrogateescape") for value in singly]
    assert column_text(values).to_pylist() == texts
    assert column_text(values[1:]).to_pylist() == texts[1:]


@pytest.mark.parametrize(
    "frequency", ["Y-JUN", "Q-MAR", "2M", "W-WED", "W", "min", "s", "ms", "ns"]
)
def test_periods_are_spelled_as_pandas_does(frequency):
    periods = pd.period_range("1969-11-20", periods=20, freq=frequency)
    assert period_texts(periods.asi8, periods.freqstr) == [*map(str, periods)]


@pytest.mark.parametrize(
    ("value", "words"),
    [(1j, "complex"), (object(), "has no text"), ([{"a": 1}], "list of records")],
)
def test_what_has_no_spelling_is_refused_everywhere(value, words):
    model = mh.Classifier(multi={"x": "|"}).fit({"x": ["a", "b"]}, [0, 1])
    for table in ([{"x": value}], {"x": [value]}, pd.DataFrame({"x": [value]})):
        with pytest.raises(InputError, match=f"'x' holds .*{words}"):
            model.predict(table)
