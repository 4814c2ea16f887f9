"""`topk` and `sample`."""

import functools
from unittest import mock

import pytest
import torch
from table.support import assert_identical
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import manyhot as mh
from manyhot.nn import retrieval
from manyhot.table.cpu import search


@pytest.mark.parametrize("fields", [1, 2])
@pytest.mark.parametrize("k", [1, 10, 5000])
def test_topk_matches_torch_on_a_dense_copy(k, fields, device, monkeypatch):
    monkeypatch.setattr(search, "_NUMBERS_PER_BLOCK", 1)
    monkeypatch.setattr("manyhot.table.gpu.backend._NUMBERS_PER_BLOCK", 1)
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


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("limited", [False, True])
def test_topk_leaves_out_and_keeps_to_ids_as_a_mask_would(limited, seed, device):
    torch.manual_seed(seed)
    ids = torch.cat([torch.arange(1, 60) << 40, torch.tensor([2**63 - 1])])
    weight, queries = torch.randn(60, 4), torch.randn(2, 3, 4)
    layer = mh.nn.DynamicEmbedding.from_pretrained(weight, ids, device=device, padding_id=-7)
    known_or_not = torch.cat([ids, torch.arange(5)])
    lengths = torch.tensor([[0, 3, 300], [40, 1, 20]])
    without = mh.Ragged.from_padded(known_or_not[torch.randint(65, (2, 3, 300))], lengths)
    among = known_or_not[torch.randint(65, (20,))] if limited else None
    is_among = torch.isin(ids, among) if limited else torch.ones(60, dtype=torch.bool)
    is_out = (without.to_padded(-1)[..., None] == ids).any(2)
    scores = (queries @ weight.T).masked_fill(is_out, -torch.inf)[..., is_among]
    best, places = scores.topk(10)
    expected = best, ids[is_among][places].masked_fill(best.isinf(), -7)
    for table in (layer.table, mh.freeze(layer).table):
        for form in (without, without.to_padded(-1)):
            found = table.topk(queries.to(device), 10, without=form.to(device), among=among)
            assert_close(found, expected, check_device=False)
        assert table.topk(queries.to(device), 10, among=[ids[0].item(), 3])[1].shape == (2, 3, 1)


def test_counts_are_those_of_training_for_waiting_ids_too(device):
    layer = mh.nn.DynamicEmbedding(2, fields=2, entry=mh.CountFilterEntry(3), device=device)
    ids = torch.randint(12, (40, 2)).to(device)
    layer(ids)
    layer.table.set([0], torch.ones(1, 2), field=1)
    layer.eval()(ids)
    for field in (0, 1):
        expected = ids[:, field].cpu().bincount(minlength=14).view(2, 7)
        assert_identical(layer.table.counts(torch.arange(14).view(2, 7), field).cpu(), expected)


@pytest.mark.parametrize("max_rows", [None, 240])
def test_negatives_follow_a_catalogue_that_turns_over(max_rows):
    torch.manual_seed(0)
    items = mh.nn.DynamicEmbedding(2, max_rows=max_rows)
    optimizer = mh.optim.SGD(items.parameters())
    for step in range(300):
        liked = items(torch.randint(200, (64,)) + (1000 if step >= 100 else 0))
        drawn, _ = items.table.sample(64)
        assert items.table.contains(drawn).all()
        optimizer.zero_grad()
        (liked.sum() - items(drawn, count=False).sum()).backward()
        optimizer.step()
    assert (items.table.sample(5000)[0] >= 1000).float().mean() > 0.9
    items.table.evict(idle_steps=100)
    assert items.table.ids().tolist() == list(range(1000, 1200))


@pytest.mark.parametrize("is_frozen", [True, False], ids=["frozen", "left out"])
def test_a_resting_features_negatives_keep_their_chances_while_others_train(is_frozen):
    layer = mh.nn.EmbeddingCollection({"user": 2, "item": 2})
    optimizer = mh.optim.SGD(layer.parameters())
    counts = torch.tensor([1, 10, 1000])
    batch = dict.fromkeys(layer.tables, torch.repeat_interleave(counts))
    layer(batch)
    items = layer.tables["item"].requires_grad_(not is_frozen)
    for _ in range(10):
        layer(batch if is_frozen else {"user": batch["user"]}, partial=True)
        optimizer.step()
        drawn, logarithms = items.sample(100, power=1)
        assert_close(logarithms.exp(), (counts / counts.sum())[drawn])


def test_a_large_table_is_listed_seldom_and_its_chances_stay_exact(monkeypatch):
    layer = mh.nn.DynamicEmbedding(1)
    optimizer = mh.optim.SGD(layer.parameters())
    layer(torch.arange(50_000))
    listings = mock.Mock(wraps=retrieval.Chances)
    monkeypatch.setattr(retrieval, "Chances", listings)
    for _ in range(60):
        drawn, logarithms = layer.table.sample(1000, power=1)
        layer(torch.zeros(100, dtype=torch.int64))
        optimizer.step()
        if listings.call_count == 1:
            assert_close(logarithms.exp(), torch.full((1000,), 1 / 50_000))
    assert listings.call_count == 2 and (drawn == 0).any()
    layer.table.remove([0])
    assert (layer.table.sample(1000)[0] != 0).all()


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_draws_the_same_negatives_again(reentrant, device):
    def gradients(call):
        torch.manual_seed(0)
        items = mh.nn.DynamicEmbedding(4, init_std=1, device=device)

        def loss(queries, ids):
            liked = (queries * items(ids)).sum()
            drawn, logarithms = items.table.sample(8)
            return (queries @ items(drawn, count=False).T - logarithms).logsumexp(1).sum() - liked

        queries = torch.randn(3, 6, 4).to(device).requires_grad_()
        ids = torch.randint(30, (3, 6)).to(device)
        sum(call(loss, *pair) for pair in zip(queries, ids, strict=True)).backward()
        mh.optim.SGD(items.parameters(), lr=1).step()
        return queries.grad, items.table.get(range(30))

    expected = gradients(lambda loss, *inputs: loss(*inputs))
    assert_close(gradients(functools.partial(checkpoint, use_reentrant=reentrant)), expected)
