"""Awkward cells for each reading rule, and the features that a model makes of them.

Run this file after adding a rule. It adds the new cases to `corpus.json` and changes no other, so
the entries of a format version stay those that its release wrote.
"""

import datetime
import io
import json
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from manyhot.data.features.schema import Column, Schema
from manyhot.data.log import Log
from manyhot.data.selection import Layout
from manyhot.errors import InputError

PINNED = Path(__file__).with_suffix(".json")
LIST = "\x1f"
TIME = {"role": "time", "zone": "UTC", "has_months": True}


def text(cell):
    return b'y,x\n1,"%b"\n' % cell.replace('"', '""').encode()


def parquet(value, **options):
    pq.write_table(pa.table({"y": [1], "x": [value]}), out := io.BytesIO(), **options)
    return out.getvalue()


# For each rule, columns and the logs that they read otherwise without it.
CASES = {
    "written_lists": [
        ({"role": "multi", "separator": "|"}, text("[1, 2]")),
        ({"role": "multi", "separator": ","}, text("{a,NULL,b}")),
        ({"role": "multi", "separator": LIST}, text("a|b")),
        ({"role": "open", "zone": "UTC"}, text("['it\\'s', \"b\"]")),
        ({"role": "sizes", "separator": " "}, text("[1.5 2.5]")),
    ],
    "missing_words": [
        ({"role": "integer"}, text("NA")),
        ({"role": "amount"}, text("\\N")),
        (TIME, text("null")),
        ({"role": "sizes", "separator": "|"}, text("1.5|NaN")),
        ({"role": "sizes", "separator": "|"}, text("1.5|")),
    ],
    "truth_numbers": [
        ({"role": "integer"}, text("TRUE")),
        ({"role": "id", "is_flag": True}, text("0")),
    ],
    "units": [
        ({"role": "amount"}, text("12.5%")),
        ({"role": "amount"}, text("1e3")),
        ({"role": "integer"}, text("PT1M30S")),
        ({"role": "integer"}, text("0 days 00:01:30")),
    ],
    "intervals": [({"role": "id"}, text("(0.0, 10.0]"))],
    "exact_ids": [
        ({"role": "id"}, text("1.2345e+18")),
        ({"role": "integer"}, text("1.23457E+17")),
        ({"role": "multi", "separator": "|"}, text("7|1.2345e+18")),
    ],
    "vw_tokens": [
        ({"role": "weighted"}, text("a: 2 b")),
        ({"role": "weighted"}, text("a:nan b")),
        ({"role": "weighted"}, text(":2 a:red")),
        ({"role": "weighted"}, text("a :1 | :1")),
    ],
    "distinct_forms": [
        ({"role": "weighted"}, text("[a, b]")),
        ({"role": "multi", "separator": LIST}, b'{"y": 1, "x": {"a": 2}}\n'),
    ],
    "csv_spelling": [
        ({"role": "id"}, parquet(datetime.timedelta(seconds=90))),
        ({"role": "id"}, parquet(bytes(range(16)))),
        ({"role": "id"}, parquet(datetime.datetime(2024, 3, 5, tzinfo=datetime.UTC))),
    ],
    "distinct_time_parts": [(TIME, text("2024-03-07 09:30:00"))],
    "calendar_months": [(TIME, text("2024-03-01 00:30:00"))],
    "compact_times": [
        (TIME, text("20240305T134500")),
        (TIME, text("2024-03-05_13-45-00")),
        (TIME, text("2024-03-05 134500")),
    ],
    "further_time_names": [
        ({"name": "created", "role": "open", "zone": "UTC"}, b"y,created\n1,1709646300\n"),
    ],
    "quotes_between_tabs": [({"role": "id"}, b'y\tx\n1\t"5"" disk"\n')],
    "quoted_commas": [({"role": "id"}, b'y\tx\r\n1\t"Paris, Texas"\r\n')],
    "both_marks": [({"role": "amount"}, b'y,x\n1,"1.250,5"\n')],
    "zone_names": [
        (TIME, text("2024-03-05 21:45:00.000 Asia/Tokyo")),
        (TIME, text("2024-03-05 03:45:00 America/Juneau")),
        (TIME, text("2024-03-05 07:45:00 Etc/GMT+5")),
        (TIME, text("2024-03-05 09:45:00 BRT")),
        (TIME | {"zone": "+09:00"}, text("2024-03-05t12:45:00z")),
        (TIME, text("Tue Mar 05 2024 13:45:00 GMT+0100 (Central European Standard Time)")),
    ],
    "further_times": [
        (TIME, text("20240305T1245Z")),
        (TIME, text("2024-03-05T13+01:00")),
        (TIME, text("Tue Mar 05 04:45:00.123 2024 PST")),
        (TIME, text("1.7096427E9")),
        (TIME, text("978301010101")),
        (TIME, text("881250949000000")),
        (TIME, text("2024-03-05+01:00")),
        (TIME, text("2024-W10-2")),
        (TIME, text("45356,57")),
    ],
    "int96_in_utc": [
        (
            TIME | {"zone": "+09:00"},
            parquet(datetime.datetime(2024, 3, 5), use_deprecated_int96_timestamps=True),
        ),
    ],
    "composed_text": [
        ({"role": "id"}, text("Zu\u0308rich")),
        ({"role": "id"}, parquet("\u1112\u1161\u11ab")),
        ({"role": "multi", "separator": "|"}, text("a|\u304b\u3099")),
        ({"role": "amount"}, text("\uff11\uff12\uff0e\uff15")),
    ],
    "plain_punctuation": [
        ({"role": "id"}, text("Jo\u2019s")),
        ({"role": "id"}, text("\u201ca\u201d \u2013 b\u2014c\u2026\u00a0")),
        ({"role": "multi", "separator": "|"}, text('["it\\u2019s", "a\u00a0b"]')),
        ({"role": "integer"}, text("12\u00a0")),
    ],
    "spreadsheet_dates": [
        (TIME, text("21916")),
        (TIME, text("0.75")),
        ({"role": "integer"}, text("2024-03-05")),
        (TIME, text("05.03.24")),
    ],
    "spreadsheet_rounding": [
        ({"role": "id"}, text("4.00638E+12")),
        ({"role": "integer"}, text("1,23E+11")),
        ({"role": "multi", "separator": "|"}, text("7|4.00638E+14")),
        (TIME, text("1.70965E+12")),
    ],
    "half_characters": [
        ({"role": "id"}, b'{"y": 1, "x": "cut \\ud83d and the rest"}\n'),
        ({"role": "multi", "separator": "|"}, text('["cut \\ud83d and the rest"]')),
    ],
}
NAMED_CASES = {
    f"{rule} {number}": (rule, *case)
    for rule, cases in CASES.items()
    for number, case in enumerate(cases, 1)
}


def features_of(log, folder, **settings):
    """The IDs and values as one text, which is "refused" for an error."""
    column = Column(**{"name": "x"} | settings)
    schema = Schema(("y",), None, (column,), (), Layout("table", ("y", column.name)), "logistic")
    (path := Path(folder, "log")).write_bytes(log)
    try:
        ((_, batch),) = Log([path], threads=1).read(schema)
    except InputError:
        return "refused"
    return " ".join(f"{x:x}:{value:.4g}" for x, value in zip(batch.ids, batch.values, strict=True))


if __name__ == "__main__":
    from manyhot.data.features.rules import ALL_RULES, RULES_OF_VERSION

    pinned = json.loads(PINNED.read_text())
    rule_sets = {f"version {number}": rules for number, rules in RULES_OF_VERSION.items()}
    with tempfile.TemporaryDirectory() as folder:
        for name, (_, settings, log) in NAMED_CASES.items():
            for title, rules in (rule_sets | {"with its rule": ALL_RULES}).items():
                found = features_of(log, folder, rules=rules, **settings)
                pinned.setdefault(name, {}).setdefault(title, found)
    PINNED.write_text(json.dumps(pinned, indent=1) + "\n")
