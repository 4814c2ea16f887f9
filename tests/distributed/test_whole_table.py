"""Searches, samples and deltas of a sharded table cover all ranks."""

import os

import pytest
import torch
from distributed.launch import on_ranks
from distributed.models import assert_alike, build, contents, place, train
from table.support import assert_identical

import manyhot as mh

SETTINGS = {"entry": mh.CountFilterEntry(2), "max_rows": 60}


def queries(rank):
    return torch.randn(3 * rank, 4, generator=torch.Generator().manual_seed(rank))


def ask(folder):
    rank = place()[0]
    model, optimizer = train(*build(**SETTINGS), range(2))
    mh.save(folder, model)
    replica, _ = build(**SETTINGS)
    mh.load(folder, replica)
    train(model, optimizer, range(2, 5))
    table = model.items.table
    delta = table.changes(since=2)
    replica.items.table.apply(delta)
    copied = contents(replica)["items"]
    assert_identical(copied, {key: row[:6] for key, row in contents(model)["items"].items()})
    found = [table.topk(queries(rank), k + rank, field=1) for k in (3, 100)]
    return delta, found, table.sample(2000 + rank, field=1)


def test_each_rank_gets_the_answers_of_one_process(tmp_path):
    answers = on_ranks(ask, 3, tmp_path)
    table = train(*build(**SETTINGS), range(5))[0].items.table
    ids, logarithms = table.sample(20_000, field=1)
    expected_chances = dict(zip(ids.tolist(), logarithms, strict=True))
    for rank, (delta, found, (ids, logarithms)) in enumerate(answers):
        replica, _ = build(**SETTINGS)
        mh.load(tmp_path, replica)
        replica.items.table.apply(delta)
        assert_alike(replica.items.table.state_dict(), table.state_dict())
        assert_alike(found, [table.topk(queries(rank), k + rank, field=1) for k in (3, 100)])
        assert len(ids) == 2000 + rank
        assert_alike(dict(zip(ids.tolist(), logarithms, strict=True)), expected_chances)


def half_collection(backend=None):
    """Its gradients are small integers, so that their sums over ranks are exact."""
    if backend:
        os.environ |= {"MANYHOT_BACKEND": backend, "TRITON_INTERPRET": "1"}
    rank, size = place()
    features = {"user": 7, "item": 7, "history": "item"}
    layer = mh.nn.EmbeddingCollection(features, dtype=torch.bfloat16, seed=0)
    if size > 1:
        mh.distributed.shard(layer)
    optimizer = mh.optim.SGD(layer.parameters(), lr=0.001 * size)
    ids = torch.arange(8) // 2
    history = mh.Ragged.from_padded(ids[:, None] + torch.arange(3), ids)
    for _ in range(2):
        batch = {"user": ids, "item": ids + 1, "history": history}
        rows = layer({name: x[rank::size] for name, x in batch.items()})
        optimizer.zero_grad()
        sum(x.sum() for x in rows.values()).backward()
        optimizer.step()
    tables = layer.tables.values()
    return [x.get(range(7)) for x in tables], torch.tensor([[*x.stats().values()] for x in tables])


@pytest.mark.parametrize("kernels", ["numba", "triton"])
def test_a_collection_of_half_rows_rounds_and_counts_as_in_one_process(kernels):
    rows, stats = half_collection()
    first, second = on_ranks(half_collection, 2, kernels)
    assert_identical([first[0], second[0], first[1] + second[1]], [rows, rows, stats])
