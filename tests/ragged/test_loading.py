"""Ragged through a DataLoader."""

import pytest
import torch
from torch.utils.data import DataLoader, StackDataset, Subset

import manyhot as mh

ROWS = [[1, 2], [], [3], [4], [5, 6, 7]]


@pytest.mark.parametrize("workers", [0, 1])
def test_the_default_collation_gives_the_rows_that_the_sampler_chose(workers):
    history = mh.Ragged.from_lists(ROWS)
    fields = mh.Ragged.from_lists([[row, [9]] for row in ROWS])
    samples = StackDataset(place=torch.arange(5), history=history, fields=fields)
    batches = list(DataLoader(Subset(samples, range(5)), 2, shuffle=True, num_workers=workers))
    assert [len(batch["history"]) for batch in batches] == [2, 2, 1]
    for batch in batches:
        expected = [ROWS[place] for place in batch["place"]]
        assert batch["history"].tolist() == expected
        assert batch["fields"].tolist() == [[row, [9]] for row in expected]


def test_samples_that_bring_their_own_ragged_feed_a_collection():
    samples = [{"history": mh.Ragged.from_lists([row])} for row in ROWS]
    layer = mh.nn.EmbeddingCollection({"history": 4})
    (batch,) = DataLoader(samples, 5)
    expected = layer({"history": mh.Ragged.from_lists(ROWS)})
    assert torch.equal(layer(batch)["history"], expected["history"])


def test_stack_joins_tensors_and_refuses_a_mixture():
    rows = [torch.tensor(row, dtype=torch.int64) for row in ROWS]
    (batch,) = DataLoader(rows, 5, collate_fn=mh.Ragged.stack)
    assert batch.tolist() == ROWS
    for samples in ([], [rows[0], batch], [batch, batch[:2]]):
        with pytest.raises(ValueError):
            mh.Ragged.stack(samples)
