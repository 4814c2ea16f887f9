"""A base plus its deltas equals the table."""

import copy

import pytest
import safetensors.torch
import torch
from table.support import assert_identical, batch, small_model, train

import manyhot as mh
from manyhot.table import deltas

SETTINGS = {"entry": mh.CountFilterEntry(2), "max_rows": 25}


def chain(model, steps_between, count):
    optimizer, found = mh.optim.Adam(model.parameters()), []
    for _ in range(count):
        since = model[0].table.step
        train(model, optimizer, range(since, since + steps_between))
        found.append(model[0].table.changes(since=since))
    return found


@pytest.mark.parametrize("log_length", [3, 1000])
def test_deltas_follow_evictions_readmissions_and_edits(log_length, monkeypatch, default_device):
    monkeypatch.setattr(deltas, "_FEWEST_LOGGED", log_length)
    model, replica = small_model(**SETTINGS), small_model(seed=1, **SETTINGS)
    table, optimizer, wholes = model[0].table, mh.optim.Adam(model.parameters()), []
    for round_ in range(4):
        since = table.step
        table.remove(range(round_, 50, 7))
        for step in range(since, since + 2):
            optimizer.zero_grad()
            model(batch(step).to(table.device)).sum().backward()
            optimizer.step()
        table.set([100 + round_, round_], torch.randn(2, 4))
        table.evict(idle_steps=1 if round_ == 2 else 9)
        delta = safetensors.torch.load(safetensors.torch.save(table.changes(since=since)))
        replica[0].table.apply(delta)
        assert_identical(replica[0].state_dict(), model[0].state_dict())
        wholes.append(bool(delta["whole"]))
    assert any(wholes) == (log_length == 3)


def test_a_delta_holds_only_what_changed_also_after_a_restart(tmp_path):
    layer = mh.nn.DynamicEmbedding(4)
    layer(torch.arange(1000)).sum().backward()
    layer.table.remove([0])
    mh.optim.SGD(layer.parameters()).step()
    mh.save(tmp_path, layer)
    layer, replica = mh.nn.DynamicEmbedding(4), mh.nn.DynamicEmbedding(4)
    for target in (layer, replica):
        mh.load(tmp_path, target)
    layer(torch.tensor([5, 2000])).sum().backward()
    mh.optim.SGD(layer.parameters()).step()
    layer.table.remove([7, -1])
    delta = layer.table.changes(since=1)
    assert (delta["ids"].tolist(), delta["removed_ids"].tolist()) == ([5, 2000], [7])
    replica.table.apply(delta)
    assert_identical(replica.state_dict(), layer.state_dict())


def test_rows_that_change_without_a_training_lookup_are_in_the_delta():
    layer = mh.nn.DynamicEmbedding(4)
    optimizer = mh.optim.SGD(layer.parameters(), lr=1)
    layer(torch.tensor([1, 2, 3]))
    optimizer.step()
    layer(torch.tensor([1])).sum().backward()
    optimizer.step()
    replica = copy.deepcopy(layer)
    layer.eval()(torch.tensor([2])).sum().backward()
    optimizer.step()
    replica.table.apply(layer.table.changes(since=2))
    assert_identical(replica.state_dict(), layer.state_dict())


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("skipped", "from step 2 to 3"),
        ("repeated", "once"),
        ("other seed", "another table"),
        ("other IDs", "another table"),
        ("other width", "shape"),
        ("cut", "no delta"),
    ],
)
def test_a_delta_out_of_turn_or_of_another_table_changes_nothing(fault, message):
    model, replica = small_model(), small_model()
    first, second, third = chain(model, 1, 3)
    replica[0].table.apply(first)
    if fault == "other IDs":
        replica[0].table.set([999], torch.ones(1, 4))
    before = replica.state_dict()
    wrong = {
        "skipped": third,
        "repeated": first,
        "other seed": chain(small_model(seed=1), 1, 2)[1],
        "other IDs": second,
        "other width": second | {"weight": second["weight"][:, 1:]},
        "cut": model[0].table.state_dict(),
    }
    with pytest.raises(ValueError, match=message):
        replica[0].table.apply(wrong[fault])
    assert_identical(replica.state_dict(), before)


def test_deltas_within_one_step_keep_their_order():
    table, replica = (mh.nn.DynamicEmbedding(1).table for _ in range(2))
    made = []
    for value in (1.0, 2.0):
        table.set([7], [[value]])
        made.append(table.changes(since=0))
    replica.apply(made[1])
    with pytest.raises(ValueError, match="in the order"):
        replica.apply(made[0])
    with pytest.raises(ValueError, match="since must be from 0 to 0"):
        table.changes(since=1)


def take_steps(layer, batches, lr=0.1, **options):
    optimizer = mh.optim.SGD(layer.parameters(), lr=lr)
    for ids in batches:
        optimizer.zero_grad()
        layer(ids.to(layer.table.device), **options).sum().backward()
        optimizer.step()


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("differs", ["nothing", "batches", "rate"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_delta_after_a_rollback_is_refused_unless_the_steps_came_out_alike(differs, dtype, seed):
    torch.manual_seed(seed)
    lost, other, later = torch.randint(500, (3, seed + 1, 20))
    checkpoint = mh.nn.DynamicEmbedding(4)
    take_steps(checkpoint, [torch.arange(500)])
    first, second = copy.deepcopy(checkpoint), copy.deepcopy(checkpoint)
    served = checkpoint.to(dtype).table
    take_steps(first, lost)
    served.apply(first.table.changes(since=served.step))
    take_steps(second, other if differs == "batches" else lost, 0.2 if differs == "rate" else 0.1)
    take_steps(second, later)
    delta, expected = second.table.changes(since=served.step), second.to(dtype).table.state_dict()
    if differs == "nothing":
        served.apply(delta)
    else:
        expected = served.state_dict()
        with pytest.raises(ValueError, match="another history"):
            served.apply(delta)
    assert_identical(served.state_dict(), expected)


def test_a_delta_of_format_version_2_applies():
    model, replica = small_model(), small_model()
    for delta in chain(model, 1, 2):
        newer = ("history", "compared_")
        replica[0].table.apply({key: x for key, x in delta.items() if not key.startswith(newer)})
    assert_identical(replica[0].state_dict(), model[0].state_dict())


def test_uncounted_lookups_reach_a_delta_but_keep_no_id_alive(device, tmp_path):
    layer = mh.nn.DynamicEmbedding(2, device=device)
    take_steps(layer, [torch.arange(100)])
    base = layer.state_dict()
    take_steps(layer, [torch.tensor([3, 4, 3, 200])] * 3, count=False)
    mh.save(tmp_path, layer)
    delta = layer.table.changes(since=1)
    assert {3, 4, 200} <= set(delta["ids"].tolist()) and len(delta["ids"]) < 10
    assert len(layer.table.changes(since=4)["ids"]) == 0
    mh.load(tmp_path, layer)
    for made in (delta, layer.table.changes(since=1)):
        target = mh.nn.DynamicEmbedding(2, device=device)
        target.load_state_dict(base)
        target.table.apply(made)
        assert_identical(target.state_dict(), layer.state_dict())
    assert layer.table.counts([3, 200, 201]).tolist() == [1, 0, 0]
    assert layer.table.evict(idle_steps=3) == 100 and layer.table.ids().tolist() == [200]
