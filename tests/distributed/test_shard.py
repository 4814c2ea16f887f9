"""A sharded model against the same model in one process."""

import contextlib
import copy
import os
import signal

import numpy as np
import pytest
import torch
import torch.distributed as dist
from distributed.launch import Job, on_ranks
from distributed.models import (
    Model,
    assert_alike,
    batch,
    build,
    contents,
    joined,
    loss_of,
    place,
    train,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

import manyhot as mh
from manyhot.distributed.ranks import all_ranks
from manyhot.ranks import Ranks
from manyhot.table.cpu.table import Table


def plain():
    return contents(train(*build(), range(4))[0])


def counted():
    return contents(train(*build("Adam", entry=mh.CountFilterEntry(3), mode="max"), range(4))[0])


def by_chance():
    return contents(train(*build("SGD", entry=mh.ProbabilityEntry(0.2)), range(4))[0])


def within_a_budget():
    model, optimizer = build(entry=mh.CountFilterEntry(2), max_rows=20)
    return contents(train(model, optimizer, range(6))[0])


def accumulating():
    model, optimizer = build()
    for step in range(6):
        last = step % 3 == 2
        with contextlib.nullcontext() if last or not dist.is_initialized() else model.no_sync():
            loss_of(model, *batch(step)).backward()
        if last:
            optimizer.step()
            model.zero_grad(set_to_none=False)
    return contents(model)


def clipping():
    model, optimizer = build("SGD")
    clip = (mh.distributed if dist.is_initialized() else nn.utils).clip_grad_norm_
    norms = []
    for step, order in enumerate([2, 1, torch.inf]):
        optimizer.zero_grad()
        loss_of(model, *batch(step)).backward()
        norms.append(clip(model.parameters(), 0.05, order))
        nn.utils.clip_grad_value_(model.parameters(), 0.01)
        optimizer.step()
    assert min(norms) > 0.05
    held = contents(model)
    held["dense"] += norms
    return held


def overflowing():
    model, optimizer = build("SGD")
    scaler = (mh.distributed if dist.is_initialized() else torch.amp).GradScaler("cpu", 1024)
    for step in range(3):
        optimizer.zero_grad()
        loss = loss_of(model, *batch(step))
        if step == 1:
            # Only the owner of this one ID sees the overflow.
            loss = loss + model.tags(torch.tensor([[5]])[place()[0] :]).sum() * torch.inf
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 512
    return contents(model)


def recomputing():
    model, optimizer = build(entry=mh.CountFilterEntry(3))
    items = model.items.forward
    model.items.forward = lambda ids: checkpoint(lambda x: items(x).sin(), ids, use_reentrant=False)
    return contents(train(model, optimizer, range(3))[0])


def evaluating_and_evicting():
    model, optimizer = train(*build(), range(2))
    with torch.inference_mode():
        model.eval()(*batch(7))
    model.train().items.table.evict(idle_steps=1)
    return contents(train(model, optimizer, [2])[0])


def from_rank_zeros_weights():
    torch.manual_seed(place()[0])
    model = Model(entry=mh.CountFilterEntry(2))
    model.tags(torch.arange(40).view(2, 20) // (1 + 2 * place()[0]) % 25)
    model.tags.table.set([3, 99], torch.full((2, 4), 1.0 + place()[0]))
    if dist.is_initialized():
        mh.distributed.shard(model)
    return contents(train(model, mh.optim.SGD(model.parameters(), lr=0.1), range(2))[0])


LOOPS = [plain, counted, by_chance, within_a_budget, accumulating, clipping, overflowing]
LOOPS += [recomputing, evaluating_and_evicting, from_rank_zeros_weights]


def run_loops():
    return {loop.__name__: loop() for loop in LOOPS}


@pytest.fixture(scope="module")
def sharded_results():
    return {size: on_ranks(run_loops, size) for size in (1, 2, 3)}


@pytest.mark.parametrize("loop", LOOPS)
def test_the_same_global_batches_give_the_same_model_on_any_number_of_ranks(loop, sharded_results):
    expected = loop()
    assert expected["items"] and expected["tags"]
    for results in sharded_results.values():
        assert_alike(joined([result[loop.__name__] for result in results]), expected)


def one_id():
    layer = mh.distributed.shard(mh.nn.DynamicEmbedding(4, entry=mh.CountFilterEntry(3), seed=0))
    optimizer = mh.optim.SGD(layer.parameters(), lr=3)
    rows = layer(torch.tensor([[7, 7], [7], []][dist.get_rank()], dtype=torch.int64))
    rows.sum().backward()
    norm = mh.distributed.clip_grad_norm_(layer.parameters(), 9, torch.inf)
    optimizer.step()
    return len(layer.table), rows.detach(), norm.item(), layer.table.get(7)


def test_occurrences_add_up_across_ranks_and_ranks_with_no_id_or_batch_finish():
    row = mh.nn.DynamicEmbedding(4, seed=0)(torch.tensor(7)).detach()
    lengths, rows, norms, updated = zip(*on_ranks(one_id, 3), strict=True)
    assert sorted(lengths) == [0, 0, 1] and norms == (1, 1, 1)
    assert_alike(torch.cat(rows), row.expand(3, 4))
    assert_alike(updated, [row - 3] * 3)


def uneven(counts):
    model, optimizer = build(mode="max")
    rank, size = place()
    steps = [range(count) for count in counts]
    if dist.is_initialized():
        batches = [whole_batch(10 * rank + step) for step in steps[rank]]
        passes = [[one] for one in mh.distributed.in_lockstep(batches)]
    else:
        passes = [
            [whole_batch(10 * rank + step) for rank in range(3) if step in steps[rank]]
            for step in range(max(counts))
        ]
    for batches in passes:
        optimizer.zero_grad()
        for items, tags in batches:
            (model(items, tags).square().sum() * size / 30).backward()
        optimizer.step()
    return contents(model)


def whole_batch(seed):
    items = torch.randint(30, (5, 3), generator=torch.Generator().manual_seed(seed))
    return items, mh.Ragged(items.flatten(), torch.tensor([0, 0, 4, 5, 9, 15]))


def test_uneven_numbers_of_batches_finish_in_lockstep():
    assert_alike(joined(on_ranks(uneven, 3, [0, 4, 2])), uneven([0, 4, 2]))


def table_methods():
    layer = mh.distributed.shard(mh.nn.DynamicEmbedding(2, fields=2))
    table, rank, everything = layer.table, dist.get_rank(), torch.arange(-1, 21)
    own = torch.arange(10) + 10 * rank
    table.set(own, own[:, None].expand(10, 2), field=1)
    removed = table.remove([5, 6] if rank else [], field=1)
    assert not table.contains(everything).any()
    return table.get(everything, 1), table.contains(everything, 1), table.ids(1), removed


def test_table_methods_reach_ids_on_any_rank():
    rows, found, ids, removed = zip(*on_ranks(table_methods, 2), strict=True)
    kept = torch.tensor([x for x in range(20) if x not in (5, 6)])
    present = torch.isin(torch.arange(-1, 21), kept)
    assert_alike(found, [present] * 2)
    assert_alike(rows, [(torch.arange(-1.0, 21) * present)[:, None].expand(-1, 2)] * 2)
    assert torch.cat(ids).sort().values.equal(kept) and sum(removed) == 2


def compiled():
    model, optimizer = build()
    train(torch.compile(model, backend="aot_eager"), optimizer, range(4))
    return contents(model)


def test_a_sharded_model_compiles():
    assert_alike(joined(on_ranks(compiled, 2)), plain())


def misuses():
    model, optimizer = train(*build(), range(1))
    scaler = torch.amp.GradScaler("cpu")
    for local in (
        lambda: nn.utils.clip_grad_norm_(model.parameters(), 1),
        lambda: nn.utils.clip_grad_norm_(model.parameters(), 1, foreach=False),
        lambda: model.tags.weight.grad.data.detach().norm(),
        lambda: (scaler.scale(torch.ones(())), scaler.step(optimizer)),
    ):
        with pytest.raises(RuntimeError, match=r"mh\.distributed\.clip_grad_norm_"):
            local()
    for partial in (model.state_dict, optimizer.state_dict, lambda: copy.deepcopy(model.tags)):
        with pytest.raises(RuntimeError, match=r"mh\.save"):
            partial()
    with pytest.raises(RuntimeError, match=r"mh\.distributed\.shard"):
        nn.parallel.DistributedDataParallel(Model())
    with pytest.raises(RuntimeError, match="already sharded"):
        mh.distributed.shard(model)
    with pytest.raises(ValueError, match=r"max_rows=5.*rank 1.*max_rows=6"):
        mh.distributed.shard(Model(max_rows=5 + dist.get_rank()))
    local = Model()
    train(local, late := mh.optim.Adagrad(local.parameters()), range(dist.get_rank()))
    with pytest.raises(RuntimeError, match="shard the model first"):
        mh.distributed.shard(local)
    del late

    model.head(model.items(batch(0)[0])).sum().backward()
    with pytest.raises(RuntimeError, match="not averaged"):
        optimizer.step()
    with pytest.raises(RuntimeError, match=r"out of step.*a lookup in tags.*in_lockstep"):
        model.tags.train(dist.get_rank() == 0)(torch.tensor([[1]]))


def test_what_would_let_the_ranks_drift_apart_raises():
    on_ranks(misuses, 2)


def test_without_a_process_group_only_shard_raises():
    with pytest.raises(RuntimeError, match="init_process_group"):
        mh.distributed.shard(Model())
    assert list(mh.distributed.in_lockstep([1, 2])) == [1, 2]
    model, optimizer = build()
    scaler = mh.distributed.GradScaler("cpu")
    scaler.scale(loss_of(model, *batch(0))).backward()
    scaler.unscale_(optimizer)
    expected = nn.utils.get_total_norm([parameter.grad for parameter in model.parameters()])
    assert_alike(mh.distributed.clip_grad_norm_(model.parameters(), 1), expected)


def dying(moment):
    model, optimizer = train(*build(max_rows=1000), range(1))

    def die(*_):
        if dist.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)

    if moment == "lookup":
        Table.look_up = lambda *call, look_up=Table.look_up, **x: die() or look_up(*call, **x)
    elif moment == "backward":
        model.head.weight.register_hook(die)
    else:
        optimizer.register_step_pre_hook(die)
    train(model, optimizer, range(1, 4))


@pytest.mark.parametrize("moment", ["lookup", "backward", "step"])
def test_a_rank_killed_mid_step_ends_the_job_with_an_error(moment):
    with Job(dying, 3, moment) as job:
        first, killed, last = job.wait()
        assert [process.exitcode for process in job.processes] == [1, -signal.SIGKILL, 1]
    assert killed is None and "RuntimeError" in first and "RuntimeError" in last


def ranking():
    extremes = np.array([-(2**63), 2**63 - 1, 0, 0, -1])
    values = [extremes, extremes[:0], extremes // 3][dist.get_rank()]
    kinds = (np.int64, np.uint64)
    return [[all_ranks().nth_least(values.astype(x), n + 1) for n in range(10)] for x in kinds]


def test_ranks_agree_on_the_nth_least_of_any_64_bits():
    extremes = np.array([-(2**63), 2**63 - 1, 0, 0, -1])
    values = np.append(extremes, extremes // 3)
    expected = [sorted(values.astype(kind).tolist()) for kind in (np.int64, np.uint64)]
    assert on_ranks(ranking, 3) == [expected] * 3


@pytest.mark.parametrize("step", [1, 8, 2**32, 2**47])
@pytest.mark.parametrize("size", [2, 3, 8])
def test_patterned_ids_spread_over_ranks_and_over_each_ranks_slots(step, size):
    ranks, fields, ids = Ranks(), np.zeros(60_000, np.int32), np.arange(60_000) * step
    ranks.size = size
    owners = ranks.owners(fields, ids)
    assert np.abs(np.bincount(owners) * size / len(ids) - 1).max() < 0.05
    table = Table({"weight": 1})
    table.insert(fields[owners == 0], ids[owners == 0])
    used = table._slots["tag"] != 0
    assert all(abs(piece.mean() - used.mean()) < 0.05 for piece in np.array_split(used, 4))
