"""Sharded tables of the GPU's kind. Triton's interpreter runs their kernels, and gloo the rest."""

import os
import threading

import pytest
import torch
import torch.distributed as dist
from distributed.launch import on_ranks
from distributed.models import assert_alike, batch, build, contents, joined, loss_of, train

import manyhot as mh
from manyhot.distributed.ranks import GlooRanks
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


def exchanges_of_a_mixed_model():
    os.environ["TRITON_INTERPRET"] = "1"
    from kernels.gpu import mock_device

    device = mock_device.make()
    threads = set()
    exchange = GlooRanks.all_to_all_tensors

    def through_the_host(ranks, values, *counts):
        threads.add(threading.get_ident())
        return exchange(ranks, values.cpu(), *counts).to(values.device)

    GlooRanks.all_to_all_tensors = through_the_host
    model = torch.nn.ModuleList(mh.nn.DynamicEmbedding(2, device=x) for x in ("cpu", device))
    mh.distributed.shard(model)
    ids = torch.arange(9)
    (model[0](ids).sum() + model[1](ids.to(device)).cpu().sum()).backward()
    return len(threads), [layer.weight.grad.sum().item() for layer in model]


def test_tables_on_two_devices_exchange_from_one_thread():
    results = on_ranks(exchanges_of_a_mixed_model, 2)
    assert [threads for threads, _ in results] == [1, 1]
    assert torch.tensor([sums for _, sums in results]).sum(0).tolist() == [18, 18]


def broadcasts_beside_a_group_that_refuses_the_cpu():
    def as_nccl(group, *arguments):
        assert group is not dist.group.WORLD, "NCCL takes no tensors on the CPU"
        return broadcast(group, *arguments)

    rank = dist.get_rank()
    model = torch.nn.ModuleList([mh.nn.DynamicEmbedding(2), torch.nn.BatchNorm1d(1, affine=False)])
    model[1].running_mean.fill_(rank + 1)
    broadcast = dist.ProcessGroup.broadcast
    dist.ProcessGroup.broadcast = as_nccl
    mh.distributed.shard(model)
    batches = mh.distributed.in_lockstep([torch.ones(2, 3)] * rank)
    return model[1].running_mean.item(), [tuple(batch.shape) for batch in batches]


def test_objects_and_cpu_buffers_travel_by_gloo():
    results = on_ranks(broadcasts_beside_a_group_that_refuses_the_cpu, 2)
    assert results == [(1, [(0, 3)]), (1, [(2, 3)])]
