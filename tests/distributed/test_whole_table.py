"""Searches, samples and deltas of a sharded table cover all ranks."""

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
