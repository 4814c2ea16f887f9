import bz2
import csv
import gzip
import io
import lzma
import zipfile

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from logs import assert_same_examples, click_rows, csv_text, read, write

from manyhot.data.formats import text
from manyhot.data.log import Log
from manyhot.data.selection import Selection
from manyhot.errors import InputError

ROWS = click_rows(300)
CLEAN = csv_text(ROWS)
reusing_folder = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


def zipped(content):
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w") as archive:
        archive.writestr("log.csv", content)
    return out.getvalue()


def parquet(table):
    out = io.BytesIO()
    pq.write_table(table, out, row_group_size=70)
    return out.getvalue()


SAME_AS_CLEAN = {
    "tabs": csv_text(ROWS, delimiter="\t"),
    "bars": csv_text(ROWS, delimiter="|"),
    "decimal commas": csv_text(ROWS, delimiter=";").replace(".", ","),
    "byte-order mark": "\ufeff" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.rstrip("\n"),
    "quoted": csv_text(ROWS, quoting=csv.QUOTE_ALL),
    "quoted tabs": csv_text(ROWS, quoting=csv.QUOTE_ALL, delimiter="\t"),
    "spaces": CLEAN.replace(",", ", "),
    "empty rows": CLEAN.replace("\n", "\n\n,,,,\n", 5),
    "title": "Clicks, by day\n\n" + CLEAN,
    "long title": "# one, two, three, four, five, six\n" + CLEAN,
    "padded title": "Clicks,,,,\n,,,,\n" + CLEAN,
    "letter case": CLEAN.replace("click,user", "CLICK, User", 1),
    "pandas index": pd.DataFrame(ROWS).to_csv(),
    "floats for counts": pd.DataFrame(ROWS).astype({"visits": float, "click": float}).to_csv(),
    "true and false": pd.DataFrame(ROWS).astype({"click": bool}).to_csv(),
    "plus and minus": csv_text([row | {"click": f"{2 * row['click'] - 1:+}"} for row in ROWS]),
    "gzip": gzip.compress(CLEAN.encode()),
    "bzip2": bz2.compress(CLEAN.encode()),
    "xz": lzma.compress(CLEAN.encode()),
    "zstd": pa.compress(CLEAN.encode(), "zstd", asbytes=True),
    "lz4": pa.compress(CLEAN.encode(), "lz4", asbytes=True),
    "zip": zipped(CLEAN),
    "parquet": parquet(pa.Table.from_pylist(ROWS)),
    "gzipped parquet": gzip.compress(parquet(pa.Table.from_pylist(ROWS))),
    "parquet with categories": parquet(pa.table(pd.DataFrame(ROWS).astype({"site": "category"}))),
}


@pytest.fixture
def clean(tmp_path):
    return read(write(tmp_path / "clean.csv", CLEAN), label="click")[1]


@pytest.mark.parametrize("form", SAME_AS_CLEAN)
def test_files_as_people_save_them(tmp_path, clean, form):
    assert_same_examples(
        clean, read(write(tmp_path / "log", SAME_AS_CLEAN[form]), label="click")[1]
    )


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_must_be_named(tmp_path, clean, encoding):
    path = write(tmp_path / "log", CLEAN.encode(encoding))
    with pytest.raises(InputError, match="--encoding"):
        read(path, label="click")
    assert_same_examples(clean, read(path, text={"encoding": encoding}, label="click")[1])


def test_later_files_may_order_their_columns_otherwise(tmp_path, clean):
    first = write(tmp_path / "a", ROWS[:100])
    second = write(tmp_path / "b", [dict(reversed(row.items())) for row in ROWS[100:]])
    # The ranges of an amount are chosen from the first thousand rows, whichever files hold them.
    assert_same_examples(clean, read(first, second, label="click")[1])


def test_a_folder_is_its_parts_in_natural_order(tmp_path, clean):
    (folder := tmp_path / "day" / "hour-1").mkdir(parents=True)
    for number in range(12):
        write(folder / f"part-{number}.csv", ROWS[25 * number : 25 * number + 25])
    for name, content in (("_SUCCESS", "done"), (".part-0.crc", "x"), ("part-99.csv", "")):
        write(folder / name, content)
    assert_same_examples(clean, read(folder.parent, label="click")[1])


@pytest.mark.parametrize("title", ["", "|1x3 exported today\n"])
def test_no_header_with_the_label_by_position(tmp_path, clean, title):
    schema, batch = read(write(tmp_path / "log", title + CLEAN.partition("\n")[2]), label="1")
    assert schema.names == ["2", "3", "4", "5"]
    assert_same_examples(clean, batch)


@pytest.mark.parametrize(
    "line", ["1\ta,b,c,d\t2\n", "1,a|b|c|d,2\n", "1;1,5;2,5\n", "1,a;b,2\n", '"1"\t"a"\t"2"\n']
)
def test_the_separator_is_found_without_a_header(tmp_path, line):
    assert read(write(tmp_path / "log", line * 3), label="1")[0].names == ["2", "3"]


def test_a_header_of_numbers_as_pandas_writes_it(tmp_path, clean):
    path = write(tmp_path / "log", "0,1,2,3,4\n" + CLEAN.partition("\n")[2])
    assert_same_examples(clean, read(path, label="0")[1])


def test_two_words_as_labels(tmp_path, clean):
    rows = [row | {"click": ["no", "Yes."][row["click"]]} for row in ROWS]
    schema, batch = read(write(tmp_path / "log", rows), label="click", positive="yes")
    assert schema.classes == ("no", "yes")
    assert_same_examples(clean, batch)


def test_the_negative_word_is_found_late_in_a_sorted_file(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "BLOCK_BYTES", 4096)
    path = write(tmp_path / "log", "y,x\n" + "spam,a\n" * 5000 + "ham,b\n")
    assert read(path, label="y", positive="spam")[0].classes == ("ham", "spam")


def test_a_comma_that_could_mark_either_needs_an_option(tmp_path):
    path = write(tmp_path / "log", 'y,x\n1,2.5\n0,"1,234"\n')
    with pytest.raises(InputError, match=r"record 3.*1,234.*--decimal"):
        read(path, label="y")
    plain = write(tmp_path / "plain", "y,x\n1,2.5\n0,1234\n")
    assert_same_examples(read(plain, label="y")[1], read(path, text={"decimal": "."}, label="y")[1])


@pytest.mark.parametrize(
    "content",
    [
        "y;x\n1;2,5\n0;1.234.567\n1;-12.000",
        "y;x\n1;2.5\n0;1234567\n1;-12000.000",
        "y;x\n1;2,50 €\n0;1\xa0234\xa0567\xa0€\n1;-12 000",
        'y,x\n1,$2.50\n0,"$1,234,567"\n1,-12\'000',
        "y,x\n1,2.5E+00\n0,1.234567E+06\n1,-1.2e4",
    ],
)
@pytest.mark.parametrize("role", ["integer", "amount"])
def test_numbers_as_spreadsheets_write_them(tmp_path, content, role):
    plain = write(tmp_path / "plain", "y,x\n1,2.5\n0,1234567\n1,-12000")
    paths = plain, write(tmp_path / "log", content)
    assert_same_examples(*(read(path, label="y", roles={"x": role})[1] for path in paths))


def test_a_point_between_semicolons_that_could_mark_either_needs_an_option(tmp_path):
    with pytest.raises(InputError, match=r"1\.234.*--decimal"):
        read(write(tmp_path / "log", "y;x\n1;7\n0;1.234\n"), label="y")


def all_cells(path, names):
    blocks = Log([path], threads=1).blocks(Selection(names[0], None, names[:1], labelled=False))
    return [[c.cell(row, name) for name in names] for c in blocks for row in range(len(c))]


@reusing_folder
@given(
    st.lists(st.lists(st.text('ab ,;"\r\né\t', max_size=70), min_size=3, max_size=3), max_size=12),
    st.sampled_from(["\n", "\r\n"]),
    st.integers(16, 200),
)
def test_cells_are_those_that_were_written(tmp_path, monkeypatch, rows, ending, block_bytes):
    monkeypatch.setattr(text, "BLOCK_BYTES", block_bytes)
    out, names = io.StringIO(), ["x", "y", "z"]
    for row in (names, *rows):
        csv.writer(out, lineterminator="\r\n").writerow(row)
        out.seek(out.tell() - 2)
        out.write(ending)
        out.truncate()
    assert all_cells(write(tmp_path / "log", out.getvalue()), names) == rows


@settings(reusing_folder, max_examples=300)
@given(st.lists(st.sampled_from([*b'01a,,;\t"\n\n\r .-e\0\xff']), max_size=150), st.booleans())
def test_fuzz_reads_or_refuses(tmp_path, noise, header):
    path = write(tmp_path / "log", b"y,a,b\n" * header + bytes(noise))
    try:
        batch = read(path, label="y" if header else "1")[1]
    except InputError as error:
        assert str(path) in str(error)
    else:
        assert set(batch.labels) <= {0, 1}
        assert batch.offsets[-1] == len(batch.ids)
