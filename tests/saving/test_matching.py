"""`mh.load(strict=False)`: a model whose features have changed keeps all that it still has."""

import copy

import pytest
import torch
from distributed.launch import on_ranks
from table.support import assert_identical, batch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import manyhot as mh

BEFORE = {"user": 4, "item": 4, "city": 4, "shop": 8, "page": 2}
AFTER = {"tags": 3, "item": 4, "brand": 4, "shop": 4, "history": "item", "user": 4}


def build(features, library=mh.optim, seed=0):
    torch.manual_seed(seed)
    model = nn.ModuleDict()
    model.features = mh.nn.EmbeddingCollection(features, entry=mh.CountFilterEntry(2))
    model.head = nn.Linear(len(features), 1)
    model.scales = nn.ParameterDict([(name, nn.Parameter(torch.ones(2))) for name in features])
    if torch.distributed.is_initialized():
        mh.distributed.shard(model, dense=False)
    tables, dense = mh.split_parameters(model)
    return model, mh.optim.Adam(tables, lr=0.01), library.Adagrad(dense, lr=0.1)


def train(model, *optimizers, steps):
    """Each feature has a loss of its own, so that the others do not change its course."""
    for step in steps:
        rows = model.features({name: batch(step) for name in model.features.tables})
        rows.pop("history", None)
        loss = sum((len(x) * model.scales[x].sum() * y - 1).square().sum() for x, y in rows.items())
        model.zero_grad()
        (loss + model.head.weight.sum() + model.head.bias.square().sum()).backward()
        for optimizer in optimizers:
            optimizer.step()


def kept(model):
    names = "user", "item"
    rows = [model.features.tables[name].get(range(50)) for name in names]
    return rows, [model.scales[name].detach() for name in names], model.head.bias.detach()


def changed_and_trained(folder, library=mh.optim):
    changed = build({x: y for x, y in AFTER.items() if x != "history"} | {"extra": 2}, library, 1)
    changed[0].features.tables["brand"].set(5, torch.ones(4))
    unmatched = mh.load(folder, *changed, strict=False)
    sizes = changed[0].features.tables["brand"].get(5), changed[0].features.tables["shop"].get(5)
    train(*changed, steps=range(2, 4))
    return unmatched, sizes, kept(changed[0])


@pytest.mark.parametrize(
    ("library", "ranks"), [(mh.optim, 2), (torch.optim, 1)], ids=["mh", "torch"]
)
def test_features_come_go_and_move_while_the_others_train_on(library, ranks, tmp_path):
    original = build(BEFORE, library)
    train(*original, steps=range(2))
    original[2].param_groups[0]["lr"] = 0.05
    mh.save(tmp_path, *original)
    train(*original, steps=range(2, 4))

    unmatched, rows, actual = changed_and_trained(tmp_path, library)
    assert_identical(actual, kept(original[0]))
    assert [row.tolist() for row in rows] == [[1] * 4, [0] * 4]
    assert unmatched.missing_keys == [
        *(f"features.tables.{name}" for name in ("brand", "extra", "shop", "tags")),
        "head.weight",
        *(f"scales.{name}" for name in ("brand", "extra", "tags")),
    ]
    assert unmatched.unexpected_keys == [
        *(f"features.tables.{name}" for name in ("city", "page", "shop")),
        "head.weight",
        *(f"scales.{name}" for name in ("city", "page")),
    ]
    if ranks > 1:
        first, second = on_ranks(loaded_sizes, ranks, tmp_path)
        assert [x + y for x, y in zip(first, second, strict=True)] == loaded_sizes(tmp_path)


def loaded_sizes(folder):
    changed = build(AFTER)
    mh.load(folder, *changed, strict=False)
    table = changed[0].features.widths["4"].table
    assert len(table) == sum(len(changed[0].features.tables[x]) for x in ("user", "item")) > 0
    return [len(table), table.waiting]


def test_a_strict_load_takes_another_order_but_no_other_feature(tmp_path):
    original = build(BEFORE)
    train(*original, steps=range(2))
    mh.save(tmp_path, *original)
    moved = build(dict(reversed(BEFORE.items())), seed=1)
    assert mh.load(tmp_path, *moved) == ([], [])
    for run in (original, moved):
        train(*run, steps=[2])
    assert_identical(kept(moved[0]), kept(original[0]))

    mh.save(tmp_path, original[0].features)
    renamed = {name.replace("city", "town"): width for name, width in BEFORE.items()}
    with pytest.raises(ValueError, match=r"tables\.city, tables\.town.*strict=False"):
        mh.load(tmp_path, mh.nn.EmbeddingCollection(renamed))


def test_a_layer_of_another_shape_stays_as_it_is(tmp_path):
    def layers(fields):
        pair = nn.ModuleList([mh.nn.DynamicEmbedding(2), mh.nn.DynamicEmbedding(2, fields=fields)])
        for layer in pair:
            layer.table.set(fields, torch.ones(2))
        return pair

    mh.save(tmp_path, layers(2))
    assert mh.load(tmp_path, model := layers(3), strict=False) == (["1.table"], ["1.table"])
    assert [layer.table.ids().tolist() for layer in model] == [[2], [3]]


class Wrapper(nn.Module):
    """It names what it wraps as DDP does."""

    def __init__(self, module):
        super().__init__()
        self.module = module


def two_parts(item="item", seed=0):
    torch.manual_seed(seed)
    features = mh.nn.EmbeddingCollection({item: 4, "item_tags": 4})
    return features, nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))


def step_parts(features, head, optimizer):
    optimizer.zero_grad()
    rows = features(dict.fromkeys(features.tables, torch.arange(5)))
    head(sum(rows.values())).sin().sum().backward()
    optimizer.step()
    return [table.get(range(5)) for table in features.tables.values()], [*head.parameters()]


ARRANGEMENTS = {
    "plain": lambda features, head: nn.ModuleDict({"a": features, "b": head}),
    "whole": lambda *parts: Wrapper(ARRANGEMENTS["plain"](*parts)),
    "parts": lambda a, b: ARRANGEMENTS["plain"](Wrapper(a), checkpoint_wrapper(b)),
    "renamed": lambda a, b: nn.ModuleDict({"x": nn.ModuleDict({"y": a}), "b": Wrapper(b)}),
}


@pytest.mark.parametrize("saved_as", ["plain", "whole", "parts"])
@pytest.mark.parametrize("loaded_as", ARRANGEMENTS)
def test_a_run_resumes_across_wrappers_and_new_names(saved_as, loaded_as, tmp_path):
    parts = two_parts()
    model = ARRANGEMENTS[saved_as](*parts)
    optimizer = mh.optim.Adam(model.parameters(), lr=0.1)
    step_parts(*parts, optimizer)
    values = {"epoch": 3, "best": float("inf"), "rng": torch.get_rng_state(), "seen": ("a", None)}
    mh.save(tmp_path, model, optimizer, **values)

    rename = {"a.": "x.y.", "a.tables.item": "x.y.tables.product"} if loaded_as == "renamed" else {}
    others = two_parts("product" if rename else "item", seed=1)
    other = ARRANGEMENTS[loaded_as](*others)
    others_optimizer = mh.optim.Adam(other.parameters())
    loaded = mh.load(tmp_path, other, others_optimizer, rename=rename)
    assert loaded == ([], []) and torch.equal(loaded.values.pop("rng"), values.pop("rng"))
    assert loaded.values == values
    assert_identical(step_parts(*others, others_optimizer), step_parts(*parts, optimizer))


@pytest.mark.parametrize(
    ("name", "rename", "message"),
    [
        ("other", None, "none of its names is in the model"),
        ("a", {"c.": "a."}, "starts with 'c.'"),
        ("a", {"a.weight": "a.bias"}, "would become a.bias"),
    ],
)
def test_a_load_that_would_do_nothing_or_the_wrong_thing_raises(name, rename, message, tmp_path):
    mh.save(tmp_path, nn.ModuleDict({"a": nn.Linear(1, 1)}))
    with pytest.raises(ValueError, match=message):
        mh.load(tmp_path, nn.ModuleDict({name: nn.Linear(1, 1)}), strict=False, rename=rename)


@pytest.mark.parametrize("old_end", ["", "."])
@pytest.mark.parametrize("new_end", ["", "."])
@pytest.mark.parametrize(("old", "new"), [("a", "b"), ("", "b"), ("a", ""), ("a.b", "b")])
def test_a_start_is_renamed_with_or_without_its_dot(old, new, old_end, new_end, tmp_path):
    def nested(start, seed):
        model = inner = ARRANGEMENTS["plain"](*two_parts(seed=seed))
        inner["a"].tables["item"].set(seed, torch.ones(4))
        for name in filter(None, reversed(start.split("."))):
            model = nn.ModuleDict({name: model})
        return model, inner

    (saved, expected), (loaded, actual) = nested(old, 0), nested(new, 1)
    mh.save(tmp_path, saved)
    mh.load(tmp_path, loaded, rename={old + old_end: new + new_end})
    assert_identical(actual.state_dict(), expected.state_dict())


def test_a_pickled_model_is_refused_with_its_cause(tmp_path):
    torch.save(nn.Linear(1, 1), tmp_path / "model.pt")
    with pytest.raises(ValueError, match="holds pickled objects"):
        mh.load(tmp_path / "model.pt", nn.Linear(1, 1))


@pytest.mark.parametrize("misfit", ["table", "dense", "optimizer"])
def test_a_file_of_lightning_that_does_not_fit_changes_nothing(misfit, tmp_path):
    def trained(ids, other=None):
        table = mh.nn.DynamicEmbedding(3 if other == "table" else 2)
        model = torch.nn.ModuleList([table, torch.nn.Linear(2, 3 if other == "dense" else 2)])
        groups = [{"params": part.parameters()} for part in model]
        optimizer = mh.optim.Adam(groups if other == "optimizer" else model.parameters())
        model[1](table(torch.tensor(ids))[:, :2]).sum().backward()
        optimizer.step()
        return model, optimizer

    model, optimizer = trained([1, 2], misfit)
    saved = {"state_dict": model.state_dict(), "optimizer_states": [optimizer.state_dict()]}
    torch.save(saved | {"pytorch-lightning_version": "2.6"}, tmp_path / "last.ckpt")
    model, optimizer = trained([7, 8, 9])
    before = copy.deepcopy((model.state_dict(), optimizer.state_dict()["state"]))
    with pytest.raises(ValueError, match="does not fit"):
        mh.load(tmp_path / "last.ckpt", model, optimizer)
    torch.testing.assert_close((model.state_dict(), optimizer.state_dict()["state"]), before)
