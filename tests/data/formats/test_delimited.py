import bz2
import csv
import gzip
import io
import lzma
import pickle
import zipfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from logs import assert_same_examples, click_rows, csv_text, predictions, printed, read, write

import manyhot as mh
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


def ipc(table, writer, rows, **options):
    out = io.BytesIO()
    with writer(out, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as file:
        file.write_table(table, rows)
    return out.getvalue()


def numbered(content):
    header, *lines = content.splitlines(keepends=True)
    return header + "".join(f'"{number}",{line}' for number, line in enumerate(lines, 1))


TABLE = pa.Table.from_pylist(ROWS)
SAME_AS_CLEAN = {
    "double colons": CLEAN.replace(",", "::"),
    "control-A": CLEAN.replace(",", "\x01"),
    "single spaces": csv_text(ROWS, delimiter=" "),
    "typed header": "click:float,user:token,site:token,price:float,visits:float\n"
    + CLEAN.partition("\n")[2],
    "row names": numbered(CLEAN),
    "closing separators": CLEAN.replace("\n", ",\n").replace(",\n", "\n", 1),
    "labels with exponents": csv_text([row | {"click": f"{row['click']}e0"} for row in ROWS]),
    "arrow file": ipc(TABLE, pa.ipc.new_file, 7, compression="zstd"),
    "arrow stream": ipc(TABLE, pa.ipc.new_stream, 200),
    "two arrow streams": b"".join(ipc(x, pa.ipc.new_stream, 90) for x in (TABLE[:99], TABLE[99:])),
    "gzipped arrow file": gzip.compress(ipc(TABLE, pa.ipc.new_file, 300)),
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


@pytest.mark.parametrize("form", ["arrow file", "arrow stream", "parquet"])
def test_a_cut_binary_file_is_refused(tmp_path, form):
    with pytest.raises(InputError, match="log is truncated or damaged"):
        read(write(tmp_path / "log", SAME_AS_CLEAN[form][:-500]), label="click")


def test_damaged_offsets_are_not_followed(tmp_path):
    content = ipc(pa.table({"y": [0, 1, 0], "x": ["abc", "de", "f"]}), pa.ipc.new_stream, 3)
    sound, damaged = (np.array([0, x, 5, 6], "<i4").tobytes() for x in (3, 1 << 30))
    with pytest.raises(InputError, match="damaged"):
        read(write(tmp_path / "log", content.replace(sound, damaged)), label="y")


def test_parquet_whose_footer_counts_no_rows(tmp_path, clean):
    content = parquet(TABLE)
    # Thrift's field 3, of 300 rows, and the start of the list of row groups.
    count, zero = b"\x16\xd8\x04\x19", b"\x16\x80\x00\x19"
    path = write(tmp_path / "log", content.replace(count, zero))
    assert pq.read_metadata(path).num_rows == 0
    assert_same_examples(clean, read(path, label="click")[1])


def test_other_formats_are_refused_by_name(tmp_path):
    with pytest.raises(InputError, match="is a pickle"):
        read(write(tmp_path / "log", pickle.dumps(ROWS)), label="click")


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
    "line",
    [
        "1\ta,b,c,d\t2\n",
        "1,a|b|c|d,2\n",
        "1\t5\ta|b\n",
        "1::a::2\n",
        "1 a 2\n",
        "1;1,5;2,5\n",
        "1,a;b,2\n",
        '"1"\t"a"\t"2"\n',
    ],
)
def test_the_separator_is_found_without_a_header(tmp_path, line):
    assert read(write(tmp_path / "log", line * 3), label="1")[0].names == ["2", "3"]


def test_a_header_of_numbers_as_pandas_writes_it(tmp_path, clean):
    path = write(tmp_path / "log", "0,1,2,3,4\n" + CLEAN.partition("\n")[2])
    assert_same_examples(clean, read(path, label="0")[1])


def test_a_named_separator_and_named_columns(tmp_path, clean):
    path = write(tmp_path / "log", CLEAN.partition("\n")[2].replace(",", "~!"))
    options = {"separator": "~!", "columns": "click,user,site,price,visits"}
    assert_same_examples(clean, read(path, text=options, label="click")[1])
    with pytest.raises(InputError, match=r"names 2 columns, but .* has 5"):
        read(path, text=options | {"columns": "click,user"}, label="click")


@pytest.mark.parametrize("form", ["crlf", "parquet"])
def test_columns_are_chosen_from_a_header(tmp_path, form):
    path = write(tmp_path / "log", SAME_AS_CLEAN[form])
    assert read(path, text={"columns": "price, user"}, label="click")[0].names == ["user", "price"]


def test_stray_quotes_that_join_rows_are_an_error_with_both_lines(tmp_path):
    rows = "0,x,p\n1,z,q\n" * 20
    path = write(tmp_path / "log", f'y,a,b\n{rows}1,"tv 40,p\n{rows}0,tv 50",q\n')
    with pytest.raises(InputError, match=r"stray quotes.*line 83, .*tv 50.*line 42.*tv 40"):
        read(path, label="y")


def test_the_decimal_mark_is_saved_with_the_model(tmp_path):
    log = write(tmp_path / "log", "y\tx\n" + "1\t1.250\n0\t980\n0\t1,2\n" * 100)
    printed("train", log, "--label", "y", "--decimal", ",", "--out", tmp_path / "m")
    scores = predictions(tmp_path / "m", write(tmp_path / "new", "x\n1.250\n1250\n1,2\n"))
    assert scores[0] == scores[1] > 0.8 > scores[2]
    typed = write(tmp_path / "typed", '{"x": 1250}\n{"x": 1.2}\n{"x": "1,200"}\n')
    assert predictions(tmp_path / "m", typed).tolist() == [scores[1], scores[2], scores[2]]
    asked = mh.Classifier.load(tmp_path / "m").predict_proba([{"x": "1,200"}])
    assert asked[0, 1] == pytest.approx(scores[2], abs=1e-5)


def test_a_decimal_mark_that_is_first_named_on_a_later_day_is_saved(tmp_path):
    training = "train", "--label", "y", "--out", tmp_path / "m"
    printed(*training, write(tmp_path / "first", "y\tx\n" + "1\t1250\n0\t980\n" * 100))
    later = write(tmp_path / "later", "y\tx\n1\t1.250\n0\t980\n")
    printed(*training, later, "--from", tmp_path / "m", "--decimal", ",")
    assert predictions(tmp_path / "m", later)[0] > 0.8


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ('y\tx\n1\t"a\tb"\n', "quotes enclose cells only if"),
        ("y x\n1 New York City\n", "4 cells where the header has 2"),
        ("log.csv".ljust(257, "\0") + "ustar\0", "tar archive"),
        ('// clicks\n{"y": 1, "x": 2}\n', "record 1: not a whole JSON object"),
    ],
)
def test_a_refusal_names_its_cause(tmp_path, content, words):
    with pytest.raises(InputError, match=words):
        read(write(tmp_path / "log", content), label="y")


def test_a_late_point_between_semicolons_gets_the_same_question(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "BLOCK_BYTES", 1024)
    path = write(tmp_path / "log", "k;y\n" + "a;950\n" * 2000 + "b;1.250\n")
    with pytest.raises(InputError, match=r"record 2002.*1\.250.*--decimal"):
        read(path, label="y", loss="squared")


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_NONE])
def test_quotes_within_cells_between_tabs(tmp_path, quoting):
    texts = ['5" disk', '"Help!"', '"tv', "plain"]
    style = {"quotechar": None} if quoting == csv.QUOTE_NONE else {}
    content = csv_text([{"x": x, "y": 1} for x in texts], delimiter="\t", quoting=quoting, **style)
    assert all_cells(write(tmp_path / "log", content), ["x"]) == [[x] for x in texts]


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
        "y\tx\n1\t2,5\n0\t1.234.567,0\n1\t-12.000",
        'y,x\n1,"2,5"\n0,"1.234.567,00"\n1,-12.000',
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


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_files_that_were_joined_repeat_their_header(tmp_path, encoding, quoting):
    parts = [pd.DataFrame(rows, columns=[*ROWS[0]]) for rows in (ROWS[:100], [], ROWS[100:], [])]
    texts = [part.to_csv(index=False, quoting=quoting) for part in parts]
    joined = write(tmp_path / "joined", b"".join(x.encode(encoding) for x in texts))
    clean = write(tmp_path / "clean", CLEAN)
    assert_same_examples(read(clean, label="click")[1], read(joined, label="click")[1])


def test_a_row_that_is_only_partly_like_the_header_stays(tmp_path):
    assert len(read(write(tmp_path / "log", "a,b,y\na,b,1\nc,d,0\n"), label="y")[1]) == 2


def test_a_typed_header_between_tabs_is_no_slot_text(tmp_path):
    content = "user:token\tseen:token_seq\tlabel:float\n7\t1 2\t1\n8\t3\t0\n"
    assert read(write(tmp_path / "log", content), label="label")[0].names == ["user", "seen"]
