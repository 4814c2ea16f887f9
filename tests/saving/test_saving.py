"""`state_dict`, `mh.save` and `mh.load`."""

import copy
import os

import pytest
import torch
from table.support import OPTIMIZERS, assert_identical, batch, run_python, small_model, train
from torch import nn

import manyhot as mh

ENTRIES = {"count": mh.CountFilterEntry(3), "chance": mh.ProbabilityEntry(0.3)}


def trained(steps=3, name="adam", seed=0, **settings):
    model = small_model(seed, **settings)
    optimizer = OPTIMIZERS[name](model.parameters())
    train(model, optimizer, range(steps))
    return model, optimizer


def everything(model, optimizer):
    return copy.deepcopy((model.state_dict(), optimizer.state_dict()["state"]))


def test_resuming_in_a_new_process_is_exact_for_every_optimizer(tmp_path):
    expected = {}
    for name in OPTIMIZERS:
        for kind, entry in ENTRIES.items():
            model, optimizer = trained(5, name, entry=entry, max_rows=25)
            optimizer.param_groups[0]["lr"] /= 3
            mh.save(tmp_path / f"{name}-{kind}", model, optimizer)
            torch.save((model.state_dict(), optimizer.state_dict()), tmp_path / f"{name}-{kind}.pt")
            train(model, optimizer, range(5, 10))
            expected[f"{name}-{kind}"] = [everything(model, optimizer)] * 2
    run_python(
        """
        import torch, manyhot as mh
        from saving.test_saving import ENTRIES, OPTIMIZERS, everything, train, trained

        results = {}
        for name in OPTIMIZERS:
            for kind, entry in ENTRIES.items():
                pairs = [trained(0, name, seed=7, entry=entry, max_rows=25) for _ in range(2)]
                mh.load(f"{sys.argv[1]}/{name}-{kind}", *pairs[0])
                states = torch.load(f"{sys.argv[1]}/{name}-{kind}.pt", weights_only=True)
                for target, state in zip(pairs[1], states):
                    target.load_state_dict(state)
                for pair in pairs:
                    train(*pair, range(5, 10))
                results[f"{name}-{kind}"] = [everything(*pair) for pair in pairs]
        torch.save(results, f"{sys.argv[1]}/results.pt")
        """,
        tmp_path,
    )
    assert_identical(torch.load(tmp_path / "results.pt"), expected)


@pytest.mark.parametrize("steps_before", [0, 6])
@pytest.mark.parametrize("optimizer_first", [True, False])
def test_state_dicts_load_in_either_order(optimizer_first, steps_before):
    source, target = trained(), trained(steps_before, seed=1)
    for ours, theirs in list(zip(target, source, strict=True))[:: -1 if optimizer_first else 1]:
        ours.load_state_dict(theirs.state_dict())
    for pair in (source, target):
        train(*pair, range(3, 5))
    assert_identical(everything(*target), everything(*source))


@pytest.mark.parametrize("route", ["state_dict", "checkpoint"])
def test_loading_weights_alone_keeps_the_state_of_ids_that_stay(route, tmp_path):
    model, optimizer = trained(name="adagrad")
    twin, twins_optimizer = copy.deepcopy((model, optimizer))
    saved = copy.deepcopy(model)
    for layer in (saved[0], twin[0]):
        layer.table.remove(range(10))
        layer.table.set([50, 51], torch.ones(2, 4))
    if route == "checkpoint":
        mh.save(tmp_path, saved)
        mh.load(tmp_path, model)
    else:
        model.load_state_dict(saved.state_dict())
    for pair in ((model, optimizer), (twin, twins_optimizer)):
        train(*pair, [4])
    assert_identical(everything(model, optimizer), everything(twin, twins_optimizer))


@pytest.mark.parametrize("route", ["state_dict", "weights", "resume", "deepcopy"])
def test_set_rows_stay_marked_and_only_the_same_run_keeps_counting_off(route, tmp_path):
    model, loaded = small_model(), small_model()
    model[0].table.set([7], torch.ones(1, 4))
    model(torch.tensor([7, 8]))
    model[0].table.counting = False
    mh.save(tmp_path, model, mh.optim.SGD(model.parameters()))
    if route == "weights":
        mh.load(tmp_path, loaded)
    elif route == "resume":
        mh.load(tmp_path, loaded, mh.optim.SGD(loaded.parameters()))
    elif route == "state_dict":
        loaded.load_state_dict(model.state_dict())
    else:
        loaded = copy.deepcopy(model)
    assert loaded[0].table.counting == (route in ("state_dict", "weights"))
    loaded[0].table.evict(min_count=2)
    assert loaded[0].table.ids().tolist() == [7]


def test_counters_and_ages_survive(tmp_path):
    model, _ = trained(entry=mh.CountFilterEntry(2))
    mh.save(tmp_path, model)
    loaded = small_model(seed=1, entry=mh.CountFilterEntry(2))
    mh.load(tmp_path, loaded)
    assert loaded[0].table.waiting == model[0].table.waiting > 0
    assert loaded[0].table.evict(idle_steps=1) == model[0].table.evict(idle_steps=1) > 0
    assert_identical(loaded[0](batch(9)), model[0](batch(9)))


@pytest.mark.parametrize(
    ("key", "change"),
    [
        ("weight", lambda x: x[1:]),
        ("weight", lambda x: x[:, 1:]),
        ("weight", lambda x: x.long()),
        ("ids", lambda x: x.double()),
        ("ids", lambda x: x * 0),
        ("ids", lambda x: x[0]),
        ("ids", lambda x: x.tolist()),
        ("fields", lambda x: x + 1),
        ("fields", lambda x: x - 1),
        ("counts", lambda x: -x),
        ("steps", lambda x: x + 99),
        ("waiting_ids", lambda x: x[1:]),
        ("waiting_ids", lambda x: torch.arange(len(x))),
        ("num_fields", lambda x: x + 1),
        ("step", lambda x: x + 2**32),
        ("seed", lambda x: x.expand(2)),
        ("counts", None),
    ],
)
def test_a_models_arrays_that_disagree_are_refused(key, change):
    model, optimizer = trained(entry=mh.CountFilterEntry(2))
    before, state = everything(model, optimizer), model.state_dict()
    value = state.pop(f"0.table.{key}")
    if change:
        state[f"0.table.{key}"] = change(value)
    with pytest.raises(RuntimeError, match=r"cannot load 0\.table"):
        model.load_state_dict(state, strict=False)
    assert_identical(everything(model, optimizer), before)


def test_missing_and_unexpected_keys_are_reported():
    layer = mh.nn.DynamicEmbedding(4)
    assert "weight" not in layer.state_dict()
    report = layer.load_state_dict(nn.Embedding(3, 4).state_dict(), strict=False)
    assert report.unexpected_keys == ["weight"]
    assert set(report.missing_keys) == set(layer.state_dict())


@pytest.mark.parametrize(
    "damage",
    [
        lambda state: state[0].update(exp_avg=state[0]["exp_avg"][1:]),
        lambda state: state[0].update(step=state[0]["exp_avg"]),
        lambda state: state[0].pop("exp_avg_sq"),
        lambda state: state[0]["row_ids"].add_(1000),
        lambda state: state[0]["row_ids"].fill_(int(state[0]["row_ids"][0])),
        lambda state: state[0]["row_fields"].sub_(1),
        lambda state: state[1].update(exp_avg=torch.zeros(2)),
    ],
)
def test_an_optimizers_arrays_that_disagree_are_refused(damage):
    model, optimizer = trained()
    before, state = everything(model, optimizer), copy.deepcopy(optimizer.state_dict())
    damage(state["state"])
    with pytest.raises(ValueError):
        optimizer.load_state_dict(state)
    assert_identical(everything(model, optimizer), before)


def test_state_without_its_weights_or_of_another_rule_is_refused():
    model, optimizer = trained(0)
    with pytest.raises(ValueError, match="another kind"):
        optimizer.load_state_dict(trained(name="adagrad")[1].state_dict())
    optimizer.load_state_dict(trained()[1].state_dict())
    with pytest.raises(ValueError, match="load the model's"):
        train(model, optimizer, [0])


def test_a_checkpoint_holds_everything_and_no_pickle(tmp_path):
    def build(seed):
        model = small_model(seed)
        model.append(nn.BatchNorm1d(1))
        model.register_buffer("halves", torch.randn(2, 3).bfloat16().T)
        model.register_buffer("scalar", torch.randn(()).bfloat16())
        model.register_buffer("graph", torch.randn(3, 3).relu().to_sparse().coalesce())
        tables, dense = mh.split_parameters(model)
        first, second = mh.optim.FTRL(tables), torch.optim.Adam(dense)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(second)
        return model, first, second, torch.optim.lr_scheduler.MultiStepLR(first, [2, 4]), plateau

    def go_on(model, first, second, scheduler, _):
        for step in range(3):
            model.zero_grad()
            model(batch(step)).sin().sum().backward()
            for stepper in (first, second, scheduler):
                stepper.step()

    source, target = build(0), build(1)
    go_on(*source)
    mh.save(tmp_path, torch.compile(source[0], backend="eager"), *source[1:])
    mh.load(str(tmp_path), *target)
    assert {path.suffix for path in tmp_path.iterdir()} == {".json", ".safetensors"}
    for parts in (source, target):
        go_on(*parts)
    assert_identical(target[0].state_dict(), source[0].state_dict())
    assert [x.state_dict() for x in target[3:]] == [x.state_dict() for x in source[3:]]


def test_a_failed_save_leaves_the_earlier_checkpoint(tmp_path, monkeypatch):
    model, optimizer = trained()
    mh.save(tmp_path, model, optimizer)
    expected, files = everything(model, optimizer), set(tmp_path.iterdir())
    train(model, optimizer, [5])

    def full_disk(_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(ValueError, match="No space"):
        patch.setattr(os, "fsync", full_disk)
        mh.save(tmp_path, model, optimizer)
    mh.load(tmp_path, model, optimizer)
    assert_identical(everything(model, optimizer), expected)
    mh.save(tmp_path, model, optimizer)
    assert len(list(tmp_path.iterdir())) == len(files)


@pytest.mark.parametrize("fault", ["damage", "width", "fields", "dense", "keys", "optimizer"])
def test_a_failed_load_changes_nothing(fault, tmp_path):
    source = small_model(fields=2 if fault == "fields" else None)
    if fault == "width":
        source[0] = mh.nn.DynamicEmbedding(5)
    elif fault == "dense":
        source[1] = nn.Linear(4, 2)
    elif fault == "keys":
        source.append(nn.Linear(1, 1))
    name = "sgd" if fault == "optimizer" else "adam"
    mh.save(tmp_path, source, OPTIMIZERS[name](source.parameters()))
    if fault == "damage":
        max(tmp_path.glob("*.safetensors")).write_bytes(b"torn")
    model, optimizer = trained()
    before = everything(model, optimizer)
    with pytest.raises(ValueError, match="damaged" if fault == "damage" else "does not fit"):
        mh.load(tmp_path, model, optimizer)
    assert_identical(everything(model, optimizer), before)


def test_what_cannot_be_saved_whole_is_refused(tmp_path):
    model, optimizer = trained()
    with pytest.raises(ValueError, match="not in the model"):
        mh.save(tmp_path, model[1], optimizer)
    optimizer.param_groups[0]["callback"] = print
    with pytest.raises(TypeError, match=r"callback.*pickle"):
        mh.save(tmp_path, model, optimizer)
    assert not list(tmp_path.iterdir())
