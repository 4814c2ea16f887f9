import numpy as np
import pytest
from logs import assert_same_examples

from manyhot.checkpoint.spool import Spool
from manyhot.data.batch import Batch
from manyhot.data.rows import RowStream
from manyhot.errors import InputError
from manyhot.training.rows import cache
from manyhot.training.rows.cache import RowCache

COUNT = 6000


@pytest.fixture(scope="module")
def rows():
    """Each row's label is its number. Some rows are empty, and fields go past one byte."""
    random = np.random.default_rng(0)
    offsets = np.concatenate([[0], random.integers(0, 6, COUNT).cumsum()])
    fields = random.integers(300, size=offsets[-1], dtype=np.int32)
    ids = random.integers(-(2**63), 2**63, offsets[-1])
    values = np.where(np.arange(len(ids)) < 9000, 1, random.random(len(ids))).astype(np.float32)
    return Batch(offsets, fields, ids, values, np.arange(COUNT, dtype=float), random.random(COUNT))


@pytest.fixture(params=[10**9, 40_000, 4_000], ids=["in memory", "in piles", "dealt twice"])
def memory(request, monkeypatch):
    monkeypatch.setattr(cache, "MEMORY_BYTES", request.param)
    return request.param


def cached(rows, seed, size=20):
    pieces = [rows.slice(at, at + size) for at in range(0, len(rows), size)]
    kept = RowCache(seed)
    kept.fill((piece, piece.labels) for piece in pieces)
    return kept


def test_every_pass_has_each_row_once_in_a_new_order(rows, memory):
    kept = cached(rows, seed=1)
    passes = [Batch.join([*kept.read(number)]) for number in (0, 1)]
    for shuffled in passes:
        assert_same_examples(rows, shuffled.take(shuffled.labels.argsort()))
        # A buffer or a block shuffle would leave early rows early, or neighbours close.
        assert abs(np.corrcoef(shuffled.labels, rows.labels)[0, 1]) < 0.05
        assert abs(np.corrcoef(shuffled.labels[1:], shuffled.labels[:-1])[0, 1]) < 0.05
    assert (passes[0].labels != passes[1].labels).mean() > 0.9
    assert max(batch.nbytes for batch in kept.read()) <= memory


def test_the_order_follows_the_seed_and_not_the_batches(rows, memory):
    def order(seed, size):
        return Batch.join([*cached(rows, seed, size).read()]).labels.tolist()

    assert order(1, 20) == order(1, 777) != order(2, 20)


def test_without_a_seed_rows_keep_their_order(rows, memory):
    late = Batch.join([*cached(rows, None).read(3, lambda ranks: ranks >= 1000)])
    assert_same_examples(rows.slice(1000, COUNT), late)


def test_take_equals_its_rows_sliced_singly(rows):
    for chosen in (np.random.default_rng(0).integers(COUNT, size=500), np.empty(0, np.int64)):
        singly = [rows.slice(0, 0), *(rows.slice(row, row + 1) for row in chosen)]
        assert_same_examples(Batch.join(singly), rows.take(chosen))


def test_a_stream_counts_rows_across_batches_and_keeps_its_sample(rows):
    stream = RowStream(rows.slice(at, at + 700) for at in range(0, COUNT, 700))
    assert_same_examples(rows.slice(0, 1000), stream.sample(1000, 10**9))
    assert 95 <= len(stream.sample(1000, 100).ids) <= 100
    assert_same_examples(rows.slice(0, 1500), stream.next(1500))
    assert_same_examples(rows.slice(1500, COUNT), stream.next(10**9))
    assert stream.next(1) is None


def test_a_full_temporary_folder_is_named(monkeypatch):
    monkeypatch.setattr("tempfile.TemporaryFile", lambda **x: open("/dev/full", "wb", **x))  # noqa: PTH123, SIM115
    with pytest.raises(InputError, match=r"No space left.*TMPDIR"):
        Spool().put(b"rows")
