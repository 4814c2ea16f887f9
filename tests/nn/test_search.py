"""`topk` and `sample`."""

import pytest
import torch
from table.support import assert_identical
from torch.testing import assert_close

import manyhot as mh
from manyhot.table.cpu import search


@pytest.mark.parametrize("fields", [1, 2])
@pytest.mark.parametrize("k", [1, 10, 5000])
def test_topk_matches_torch_on_a_dense_copy(k, fields, device, monkeypatch):
    monkeypatch.setattr(search, "_NUMBERS_PER_BLOCK", 1)
    monkeypatch.setattr("manyhot.table.gpu.search._NUMBERS_PER_BLOCK", 1)
    layer = mh.nn.DynamicEmbedding(5, fields=fields, init_std=1, seed=0, device=device)
    table, queries = layer.table, torch.randn(3, 3, 5, generator=torch.manual_seed(0)).to(device)
    assert table.topk(queries, k)[1].shape == (3, 3, 0)
    layer(torch.arange(600 * fields, device=device).view(-1, fields) << 40).sum().backward()
    mh.optim.Adagrad(layer.parameters()).step()
    for _ in range(2):
        ids = table.ids(fields - 1)
        expected = (queries @ table.get(ids, fields - 1).T).topk(min(k, len(ids)))
        scores, found = table.topk(queries, k, fields - 1)
        assert_close(scores, expected.values)
        assert_identical(found[..., :10], ids[expected.indices[..., :10]])
        assert_close(table.topk(queries[:, 0], k, fields - 1)[0], scores[:, 0])
        table.remove(found[..., 0], fields - 1)


@pytest.mark.parametrize("count", [2, 20])
def test_topk_reads_half_rows_of_any_width(count):
    weight, queries = torch.randn(300, 21).bfloat16(), torch.randn(count, 21)
    scores, _ = mh.nn.DynamicEmbedding.from_pretrained(weight).table.topk(queries, 5)
    assert_close(scores, (queries @ weight.float().T).topk(5).values)


def test_topk_orders_nan_and_infinities_as_torch_does():
    weight = torch.tensor([[-torch.inf], [1], [torch.nan], [-torch.inf], [torch.inf]])
    table = mh.nn.DynamicEmbedding.from_pretrained(weight).table
    for k in range(1, 6):
        scores, ids = table.topk(torch.ones(1), k)
        assert_close(scores, weight[:, 0].topk(k).values, equal_nan=True)
        assert len(ids.unique()) == k
    assert table.topk(torch.ones(0, 1), 2)[0].shape == (0, 2)


@pytest.mark.parametrize("power", [0, 0.75, 1])
def test_samples_follow_the_counts(power, device):
    layer = mh.nn.DynamicEmbedding(2, entry=mh.CountFilterEntry(2), device=device)
    layer(torch.tensor([5] * 2 + [-6] * 16 + [7] * 81 + [8], device=device))
    layer.table.set([9], torch.ones(1, 2))
    chances = torch.tensor([16.0, 2, 81, 1]) ** power
    chances /= chances.sum()
    ids, logarithms = layer.table.sample(20_000, power, generator=torch.manual_seed(0))
    values, places, counts = ids.cpu().unique(return_inverse=True, return_counts=True)
    assert values.tolist() == [-6, 5, 7, 9]
    assert_close(counts / 20_000, chances, atol=0.01, rtol=0)
    assert_close(logarithms.cpu(), chances.log()[places])


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda table: table.topk(torch.ones(3), 1), ValueError),
        (lambda table: table.topk(torch.ones(2), 0), ValueError),
        (lambda table: table.topk(torch.ones(2).long(), 1), TypeError),
        (lambda table: table.topk(torch.ones(2), 1, field=1), IndexError),
        (lambda table: table.sample(1), ValueError),
        (lambda table: table.sample(1, power=-1), ValueError),
    ],
)
def test_bad_input_raises(call, error):
    with pytest.raises(error):
        call(mh.nn.DynamicEmbedding(2).table)


def test_stats_count_lookups_hits_and_the_rows_that_came_and_went(device):
    settings = {"entry": mh.CountFilterEntry(2), "padding_id": 0, "fields": 2, "device": device}
    layer = mh.nn.DynamicEmbedding(2, **settings)
    ids = torch.tensor([[1, 1], [1, 0], [2, 3]], device=device)
    layer(ids)
    assert layer.table.stats() == {"lookups": 5, "hits": 0, "admitted": 1, "evicted": 0}
    layer(ids)
    layer.table.remove(1)
    with torch.no_grad():
        layer(ids)
    assert layer.table.stats() == {"lookups": 15, "hits": 5, "admitted": 4, "evicted": 1}
    layer.load_state_dict(layer.state_dict())
    assert not any(layer.table.stats().values())
