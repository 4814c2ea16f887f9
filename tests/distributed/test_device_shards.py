"""Sharded tables of the GPU's kind. Triton's interpreter runs their kernels, and gloo the rest."""

import os

import numpy as np
import pytest
import torch
from distributed.launch import on_ranks
from distributed.models import assert_alike, batch, build, contents, joined, loss_of, train

import manyhot as mh
from manyhot.ranks import Ranks
from manyhot.table.cpu.table import Table

pytest.importorskip("triton")


def training(folder, backend):
    os.environ |= {"MANYHOT_BACKEND": backend, "TRITON_INTERPRET": "1"}
    model, optimizer = build(entry=mh.CountFilterEntry(2), max_rows=40)
    table = model.tags.table
    assert isinstance(table.core, Table) == (backend == "numba")
    table.set([1, 2, 3], torch.eye(3, 4))
    table.remove(2)
    train(model, optimizer, [0])
    mh.save(folder, model, optimizer)
    mh.load(folder, model, optimizer)
    optimizer.zero_grad()
    # Only rank 0 has anything to look up.
    items, tags = (x[: 5 * (table.placement.ranks.rank == 0)] for x in batch(1))
    loss_of(model, items, tags).backward()
    norm = mh.distributed.clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()
    held = contents(model)
    held["dense"] += [norm, table.contains(torch.arange(30))]
    return held


def test_shards_on_a_device_train_as_those_on_the_cpu(tmp_path):
    expected, found = (on_ranks(training, 2, tmp_path, x) for x in ("numba", "triton"))
    assert_alike(found, expected)
    assert 0 < len(joined(found)["items"]) <= 80


def test_a_device_finds_the_owners_that_the_cpu_finds():
    from manyhot.distributed.device_lookup import owners_of

    ranks, random = Ranks(), np.random.default_rng(0)
    fields = random.integers(2**24, size=1000, dtype=np.int32)
    ids = random.integers(-(2**63), 2**63 - 1, 1000)
    for ranks.size in (1, 3, 64, 1000):
        found = owners_of(torch.from_numpy(fields), torch.from_numpy(ids), ranks.size)
        assert found.tolist() == ranks.owners(fields, ids).tolist()
