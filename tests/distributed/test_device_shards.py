"""Sharded tables of the GPU's kind. Triton's interpreter runs their kernels, and gloo the rest."""

import os

import pytest
import torch
from distributed.launch import on_ranks
from distributed.models import assert_alike, batch, build, contents, joined, loss_of, train

import manyhot as mh
from manyhot.table.cpu.table import Table

pytest.importorskip("triton")


def training(folder, backend):
    os.environ |= {"MANYHOT_BACKEND": backend, "TRITON_INTERPRET": "1"}
    model, optimizer = build(entry=mh.CountFilterEntry(2), max_rows=40)
    table = model.tags.table
    assert isinstance(table.store.core, Table) == (backend == "numba")
    table.set([1, 2, 3], torch.eye(3, 4))
    table.remove(2)
    train(model, optimizer, [0])
    mh.save(folder, model, optimizer)
    mh.load(folder, model, optimizer)
    optimizer.zero_grad()
    # Only rank 0 has anything to look up.
    items, tags = (x[: 5 * (table.store.ranks.rank == 0)] for x in batch(1))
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
