"""Searches, samples and deltas of a sharded table cover all ranks."""

import os
import time
import warnings
from unittest import mock

import pytest
import torch
from distributed.launch import on_ranks
from distributed.models import assert_alike, build, contents, place, train
from table.support import assert_identical

import manyhot as mh
from manyhot.saving import members

SETTINGS = {"entry": mh.CountFilterEntry(2), "max_rows": 60}


def queries(rank):
    return torch.randn(3 * rank, 4, generator=torch.Generator().manual_seed(rank))


def searches(table, rank):
    found = [table.topk(queries(rank), k + rank, field=1) for k in (3, 100)]
    best = found[1][1]
    without = best[:, ::2].repeat(1, 1 + 9 * (rank == 2))
    among = best[:1, 1:9].flatten()
    found += [table.topk(queries(rank), 3, 1, without=without, among=x) for x in (None, among)]
    return found, table.counts(best, field=1)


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
    return delta, searches(table, rank), table.sample(2000 + rank, field=1)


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
        assert_alike(found, searches(table, rank))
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


def save_late_and_rename(folder):
    rank = place()[0]
    layers = [mh.nn.EmbeddingCollection({name: 2}, init_std=1) for name in ("old", "new")]
    old, new = map(mh.distributed.shard, layers)
    rows = old({"old": torch.arange(20)})["old"].detach()
    with (
        mock.patch.object(members, "_SECONDS_OF_PATIENCE", 0.01),
        warnings.catch_warnings(record=True) as heard,
    ):
        warnings.simplefilter("always")
        time.sleep(rank)
        mh.save(folder, old)
    mh.load(folder, new, rename={"tables.old": "tables.new"})
    assert_identical(new.tables["new"].get(range(20)), rows)
    return [str(warning.message) for warning in heard]


def test_a_save_says_whom_it_waits_for_and_a_renamed_feature_finds_its_new_owners(tmp_path):
    (early,), late = on_ranks(save_late_and_rename, 2, tmp_path)
    assert "in mh.save for the ranks [1]" in early and not late
