import numpy as np
import pytest

from manyhot.kernels.cpu import index
from manyhot.table.cpu.storage import SlotStorage


@pytest.mark.parametrize("length", [64, 1000, 50_000])
@pytest.mark.parametrize("factor", [1, 1.001, 1.34, 5])
def test_a_crowded_index_keeps_every_id_as_it_grows_in_place(length, factor):
    count = length * 98 // 100
    slots = np.zeros(count, index.SLOT)
    slots["id"] = np.random.default_rng(length).integers(2**62, size=count)
    slots["tag"], slots["row"] = 1, np.arange(count)
    storage = SlotStorage(length)
    index.place_all(slots, storage.slots)

    storage.resize(int(length * factor))
    rows = np.empty(count, np.int64)
    index.find(storage.slots, np.zeros(count, np.int32), slots["id"].copy(), rows)
    assert (rows == slots["row"]).all()
    assert np.count_nonzero(storage.slots["tag"]) == count
