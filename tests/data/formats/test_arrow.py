import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import feather

from manyhot.data.formats import arrow
from manyhot.data.log import Log
from manyhot.data.selection import Selection
from manyhot.errors import InputError


def mixed_table(rows):
    random = np.random.default_rng(0)

    def with_nulls(values, kind=None):
        return pa.array(values, kind, mask=random.random(rows) < 0.2)

    sizes = 10 ** random.integers(19, size=rows)
    words = np.array(["", "a", "café", "x" * 70])[random.integers(4, size=rows)]
    return pa.table(
        {
            "long": with_nulls(random.integers(-sizes // 9, sizes)),
            "edges": pa.array(np.resize([0, 10**8 - 1, 10**8, 2**32, -(2**63), 2**63 - 1], rows)),
            "small": with_nulls(random.integers(-128, 128, rows), pa.int8()),
            "few": with_nulls(words),
            "many": with_nulls([random.bytes(30).hex() for _ in range(rows)]),
            "coded": with_nulls(words).dictionary_encode(),
            "none": pa.nulls(rows, pa.string()),
            "halves": with_nulls(np.arange(rows) + 0.5),
        }
    )


@pytest.mark.parametrize("form", ["parquet", "arrow"])
def test_cells_are_the_values_wherever_blocks_and_batches_end(tmp_path, monkeypatch, form):
    monkeypatch.setattr(arrow, "_MAX_BLOCK_ROWS", 301)
    table, path = mixed_table(5000), tmp_path / "log"
    if form == "parquet":
        pq.write_table(table, path, row_group_size=2999)
    else:
        with pa.ipc.new_file(path, table.schema) as file:
            file.write_table(table, 1111)
    names = table.column_names
    blocks = list(Log([path], threads=2).blocks(Selection("y", None, names, labelled=False)))
    assert np.concatenate([x.records for x in blocks]).tolist() == list(range(1, 5001))
    assert blocks[-1].share_read == pytest.approx(1)
    for name in names:
        found = [cells.cell(row, name) for cells in blocks for row in range(len(cells))]
        assert found == ["" if x is None else str(x) for x in table[name].to_pylist()]


@pytest.mark.parametrize("code", [2, -1])
def test_a_code_outside_its_dictionary_is_not_followed(code):
    codes = pa.array([0, 1, code], pa.int32())
    column = pa.DictionaryArray.from_arrays(codes, ["a", "b"], safe=False)
    with pytest.raises(InputError, match="damaged"):
        arrow.arrow_cells({"x": column}, "log", first_record=1, share_read=1)


@pytest.mark.parametrize("write", [pq.write_table, feather.write_feather])
def test_a_name_that_is_no_text_is_damage(tmp_path, write):
    write(pa.table({"y": [1, 0], "QQQQ": ["a", "b"]}), path := tmp_path / "log")
    path.write_bytes(path.read_bytes().replace(b"QQQQ", b"\xbdQQQ"))
    with pytest.raises(InputError, match="log is truncated or damaged"):
        list(Log([path]).blocks(Selection("y", None)))
