"""`hash_ids` gives the command's IDs, however the values come."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from logs import printed
from safetensors.numpy import load_file
from torch.utils.data import DataLoader

import manyhot as mh

pl = pytest.importorskip("polars")

WORDS = ["u7", "7", "a much longer value, with a comma", "naïve", "u7"]
LISTS = [["a", "b"], [], None, ["c", None, "a"]]


def test_the_ids_are_those_in_a_model_that_the_command_saved(tmp_path):
    log = pd.DataFrame({"user": [*WORDS, None], "tags": ["a|b", "c"] * 3, "y": [0, 1] * 3})
    pd.concat([log] * 20).to_csv(tmp_path / "log.csv", index=False)
    printed(
        "train", tmp_path / "log.csv", "--label", "y", "--model", "linear", "--out", tmp_path / "m"
    )
    parts = [load_file(path) for path in (tmp_path / "m").glob("*.safetensors")]
    saved = {
        pair for x in parts if "id" in x for pair in zip(x["field"], x["id"].tolist(), strict=True)
    }
    assert {id_ for field, id_ in saved if field == 0} == set(mh.hash_ids(log["user"]).tolist())
    assert {id_ for field, id_ in saved if field == 1} == set(mh.hash_ids(LISTS).values.tolist())


@pytest.mark.parametrize(
    "kind",
    [
        tuple,
        iter,
        np.array,
        pd.Series,
        pd.Categorical,
        pl.Series,
        pa.array,
        lambda x: pa.chunked_array([x[:2], x[2:]]),
        lambda x: pa.array(x).dictionary_encode(),
        lambda x: pd.Series(x, dtype=object, index=range(9, 4, -1)),
    ],
)
def test_every_kind_of_column_gives_the_ids_of_its_values(kind):
    assert mh.hash_ids(kind(WORDS)).tolist() == [mh.hash_ids(word).item() for word in WORDS]


@pytest.mark.parametrize("kind", [list, pd.Series, pl.Series, lambda x: pa.array([[], *x])[1:]])
def test_lists_give_a_ragged_without_their_missing_values(kind):
    a, b, c = mh.hash_ids(["a", "b", "c"]).tolist()
    assert mh.hash_ids(kind(LISTS)).tolist() == [[a, b], [], [], [c, a]]


def test_a_number_has_the_id_of_its_text_and_arrays_keep_their_shape():
    expected = mh.hash_ids(["7", str(2**62 + 1), ""])
    for values in ([7.0, 2**62 + 1, None], pd.array([7, 2**62 + 1, None], "Int64")):
        assert torch.equal(mh.hash_ids(values), expected)
    assert torch.equal(mh.hash_ids(torch.full((2, 3), 7)), expected[0].expand(2, 3))
    assert mh.hash_ids([]).shape == (0,)
    assert torch.equal(mh.hash_ids(np.arange(40_000))[-1], mh.hash_ids("39999"))


@pytest.mark.parametrize(
    ("values", "error"),
    [
        ([2.0**62], ValueError),
        (np.float32([2**25]), ValueError),
        (pd.DataFrame({"a": [1]}), TypeError),
        ([[["a"]]], TypeError),
        ([{"a": 1}], TypeError),
    ],
)
def test_rounded_ids_and_what_is_no_column_are_refused(values, error):
    with pytest.raises(error):
        mh.hash_ids(values)


def test_a_forked_loader_hashes_after_the_parent_has_used_its_threads():
    mh.nn.DynamicEmbedding(4, fields=2)(mh.hash_ids(np.arange(100_000).reshape(-1, 2)))
    (batch,) = DataLoader(LISTS, 4, collate_fn=mh.hash_ids, num_workers=1, timeout=60)
    assert batch.tolist() == mh.hash_ids(LISTS).tolist()
