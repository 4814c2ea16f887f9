"""A lookup that changes nothing finds what a plain probe finds."""

import numpy as np
import pytest

import manyhot as mh
from manyhot.kernels.cpu.index import PADDING
from manyhot.table.cpu.bags import even_bags, spaces_of
from manyhot.table.cpu.table import Table


@pytest.mark.parametrize("size", [0, 25, 5000])
@pytest.mark.parametrize("seed", range(8))
def test_each_position_gets_its_row_in_an_index_that_is_nearly_full(size, seed):
    """Small IDs equal the other words of slots, and occur in both fields."""
    random = np.random.default_rng(seed)
    table = Table({"weight": 1}, entry=mh.CountFilterEntry(2))
    known = random.integers(-size // 3 - 1, size // 3 + 1, 2 * size) << (32 * (seed % 2))
    table.admit(random.integers(2, size=len(known), dtype=np.int32), known)
    table._resize_index(int((len(table) + table.waiting) / 0.95))
    ids = np.concatenate([known, random.integers(-99, 99, 100)])
    by_field = np.tile(ids, 2)
    expected = table.find(np.arange(2, dtype=np.int32).repeat(len(ids)), by_field)
    expected[by_field == 1] = PADDING
    bags = even_bags(len(ids) // 2, 2, 2, by_field=True)
    rows = table.find_each(by_field, bags, spaces_of(range(2)), padding_id=1, threads=2)
    assert (rows[: len(expected)] == expected).all()
