"""Named features give what a bag for each would."""

import copy
import pickle
from types import SimpleNamespace

import pytest
import torch
from table.support import assert_identical, threads

import manyhot as mh
from manyhot.nn.table import field_of

FEATURES = {"user": 4, "item": 8, "history": "item", "tags": 8, "city": 4, "pair": "city"}


def features(step=0, size=6, device="cpu"):
    generator = torch.Generator().manual_seed(step)

    def ids(*shape):
        return torch.randint(9, shape, generator=generator).to(device)

    def ragged():
        lengths = torch.randint(4, (size,), generator=generator).to(device)
        return mh.Ragged.from_padded(ids(size, 3), lengths)

    singles = {name: ids(size) for name in ("user", "item", "city")}
    return singles | {"history": ragged(), "tags": ragged(), "pair": ids(size, 2)}


def loss_of(rows):
    return sum((number + 1) * x.sin().sum() for number, x in enumerate(rows.values()))


def keyed_jagged(ids, weights=None):
    """What a collection uses of TorchRec's KeyedJaggedTensor."""
    lengths = torch.cat([x.lengths() for x in ids.values()])
    offsets = torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int()
    size = len(lengths) // len(ids)
    return SimpleNamespace(
        keys=lambda: list(ids),
        values=lambda: torch.cat([x.values for x in ids.values()]),
        offsets=lambda: offsets,
        offset_per_key=lambda: offsets[::size].tolist(),
        stride=lambda: size,
        variable_stride_per_key=lambda: False,
        weights_or_none=lambda: weights,
    )


@pytest.mark.parametrize("mode", ["mean", "last"])
def test_it_trains_as_a_bag_for_each_feature_would(mode, device):
    settings = {"entry": mh.CountFilterEntry(2), "padding_id": 0, "init_std": 0, "device": device}
    collection = mh.nn.EmbeddingCollection(FEATURES, mode, **settings)
    bags = torch.nn.ModuleDict()
    for name, width in FEATURES.items():
        is_shared = isinstance(width, str)
        bags[name] = (
            bags[width] if is_shared else mh.nn.DynamicEmbeddingBag(width, mode, **settings)
        )
        rows = torch.randn(9, bags[name].table.dim, device="cpu")
        for table in (bags[name].table, collection.tables[name]):
            table.set(range(9), rows)
    optimizer = mh.optim.Adagrad([*collection.parameters(), *bags.parameters()], lr=0.1, eps=0.1)
    for step in range(2):
        given = features(step, device=device)
        weights = {}
        if mode == "mean":
            weights["tags"] = torch.rand(len(given["tags"].values)).to(device).requires_grad_()
        actual = collection(given, weights)
        as_bags = {
            name: x if isinstance(x, mh.Ragged) else x.view(6, -1) for name, x in given.items()
        }
        expected = {name: bags[name](as_bags[name], None, weights.get(name)) for name in FEATURES}
        assert list(actual) == list(FEATURES)
        torch.testing.assert_close(actual, expected)
        optimizer.zero_grad()
        grads = []
        for rows in (actual, expected):
            loss_of(rows).backward()
            grads.append([x.grad.clone() for x in weights.values()])
        torch.testing.assert_close([2 * x for x in grads[0]], grads[1])
        optimizer.step()
    for name, table in collection.tables.items():
        torch.testing.assert_close(table.get(range(9)), bags[name].table.get(range(9)))
        assert table.stats() == bags[name].table.stats()
    with torch.no_grad():
        expected = {name: bags[name](as_bags[name]) for name in FEATURES}
        torch.testing.assert_close(collection(given), expected)
    assert [layer.table.store.core.lookups for layer in collection.widths.values()] == [2, 2]


def test_features_that_share_rows_share_counts_and_others_do_not(device):
    layer = mh.nn.EmbeddingCollection(FEATURES, entry=mh.CountFilterEntry(2), device=device)
    seven = torch.tensor([7], device=device)
    layer(dict.fromkeys(["item", "history", "tags"], seven), partial=True)
    assert layer.tables["history"] is layer.tables["item"]
    sizes = [(len(layer.tables[x]), layer.tables[x].waiting) for x in ("item", "tags", "user")]
    assert sizes == [(1, 0), (0, 1), (0, 0)]
    assert layer.tables["tags"].evict(min_count=5) == 0
    assert layer.tables["item"].ids().tolist() == [7]


def test_new_rows_depend_on_no_order_no_other_feature_and_no_threads():
    given = features(size=5000)
    whole = mh.nn.EmbeddingCollection(FEATURES, seed=3)
    part = mh.nn.EmbeddingCollection({"tags": 8, "history": "item", "item": 8}, seed=3)
    with threads(1):
        expected = part({name: given[name] for name in part.tables})
    with threads(2):
        assert_identical({name: whole(given)[name] for name in expected}, expected)


def test_the_field_of_a_name_never_changes():
    assert field_of("user") == 1134483076


@pytest.mark.parametrize("weighted", [False, True])
def test_a_keyed_jagged_tensor_gives_what_a_dict_does(weighted, device):
    layer = mh.nn.EmbeddingCollection({"tags": 4, "history": 2, "more": "tags"}, device=device)
    given = features(device=device)
    even = mh.Ragged(given["pair"].flatten(), torch.arange(7, device=device) * 2)
    ids = {"history": given["history"], "more": even, "tags": given["tags"]}
    weights = {name: x.values + 0.5 for name, x in ids.items()} if weighted else None
    joined = torch.cat(list(weights.values())) if weighted else None
    assert_identical(layer(keyed_jagged(ids, joined)), layer(ids, weights))


def test_copies_and_deltas_of_single_features():
    layer = mh.nn.EmbeddingCollection(FEATURES)
    optimizer = mh.optim.SGD(layer.parameters(), lr=1)
    layer(features(size=1))
    replicas = copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))
    loss_of(layer(features(1))).backward()
    optimizer.step()
    for replica in replicas:
        with pytest.raises(ValueError, match="field"):
            replica.tables["city"].apply(layer.tables["user"].changes(since=0))
        for name in ("user", "item", "tags", "city"):
            replica.tables[name].apply(layer.tables[name].changes(since=0))
        assert_identical(replica.eval()(features(1)), layer.eval()(features(1)))
    other = mh.nn.EmbeddingCollection({"shop": 4, "city": 4, "item": 8, "tags": 8})
    with pytest.raises(RuntimeError, match="field that the table lacks"):
        other.load_state_dict(layer.state_dict())


@pytest.mark.parametrize(
    "declared", [FEATURES, {"history": "item", "item": 8}, FEATURES | {"shop": 8}]
)
def test_each_feature_of_a_copy_catches_up_from_its_own_step(declared, tmp_path):
    layer = mh.nn.EmbeddingCollection(FEATURES)
    optimizer = mh.optim.SGD(layer.parameters(), lr=1)
    served = mh.nn.EmbeddingCollection(declared)
    for step in range(3):
        optimizer.zero_grad()
        loss_of(layer(features(step))).backward()
        optimizer.step()
        if step == 0:
            mh.save(tmp_path, layer)
            mh.load(tmp_path, served, strict=False)
            continue
        for name in sorted(declared.keys() & FEATURES.keys()):
            source, table = layer.tables[name], served.tables[name]
            table.apply(source.changes(since=table.step))
            assert table.step == source.step
            assert torch.equal(table.get(torch.arange(9)), source.get(torch.arange(9)))


def test_an_empty_batch_gives_empty_rows(device):
    rows = mh.nn.EmbeddingCollection(FEATURES, device=device)(features(size=0, device=device))
    loss_of(rows).backward()
    assert rows["history"].shape == (0, 8)


def falling():
    ragged = mh.Ragged(torch.arange(6), torch.arange(7))
    ragged.offsets[2] = 5
    return ragged


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"shop": torch.arange(6)}, ValueError, r"unknown features \['shop'\]"),
        ({"tags": None}, ValueError, r"\['tags'\] are missing"),
        ({"tags": torch.arange(5)}, ValueError, "one batch size"),
        ({"tags": torch.ones(6)}, TypeError, "'tags': IDs must be integers"),
        ({"tags": ["a"] * 6}, TypeError, "'tags'.*tensor"),
        ({"tags": falling()}, ValueError, "never fall"),
    ],
)
def test_bad_input_raises_before_any_table_changes(change, error, message):
    layer = mh.nn.EmbeddingCollection(FEATURES)
    with pytest.raises(error, match=message):
        layer({name: x for name, x in (features() | change).items() if x is not None})
    assert not any(map(len, layer.tables.values()))


@pytest.mark.parametrize("declared", [{}, {"a": 0}, {"a": "b"}, {"a": 4, "b": "a", "c": "b"}])
def test_a_bad_declaration_is_refused(declared):
    with pytest.raises(ValueError):
        mh.nn.EmbeddingCollection(declared)


def test_each_feature_has_a_mode_of_its_own_or_none(device):
    modes = {"history": None, "tags": "max", "user": None, "pair": None}
    layer = mh.nn.EmbeddingCollection(FEATURES, modes, init_std=1, padding_id=0, device=device)
    given = features(device=device)
    given["pair"] = given["pair"].view(6, 1, 2)
    rows = layer(given)
    for name in ("user", "pair", "item"):
        assert_identical(rows[name], layer.tables[name].get(given[name]))
    history = given["history"]
    assert_identical(rows["history"].offsets, history.offsets)
    assert_identical(rows["history"].values, layer.tables["item"].get(history.values))
    twin = mh.nn.DynamicEmbeddingBag(8, "max", padding_id=0, device=device)
    twin.table.set(range(9), layer.tables["tags"].get(range(9)))
    assert_identical(rows["tags"], twin(given["tags"]))
    frozen = mh.freeze(layer)(given)
    assert_identical(frozen.pop("history").values, rows["history"].values)
    assert_identical(frozen, {name: rows[name] for name in frozen})

    before = layer.tables["item"].get(range(1, 9))
    (rows["history"].values.sum() + rows["item"].sum()).backward()
    mh.optim.SGD(layer.parameters(), lr=1).step()
    counts = layer.tables["item"].counts(range(1, 9))
    torch.testing.assert_close(layer.tables["item"].get(range(1, 9)), before - counts[:, None])


def test_an_unpooled_feature_of_a_keyed_jagged_tensor_is_always_a_ragged():
    layer = mh.nn.EmbeddingCollection({"a": 2, "b": "a"}, {"b": None})
    even = mh.Ragged.from_lists([[1, 2], [3, 4]])
    rows = layer(keyed_jagged({"a": even, "b": even}, torch.full((8,), 2.0)))
    torch.testing.assert_close(rows["a"], 2 * rows["b"].to_padded().sum(1))
    with pytest.raises(ValueError, match="not pooled"):
        layer({"a": even, "b": even}, {"b": torch.ones(4)})
    with pytest.raises(ValueError, match=r"mode names \['c'\]"):
        mh.nn.EmbeddingCollection({"a": 2}, {"c": None})


@pytest.mark.parametrize("optimizer", [mh.optim.AdamW, mh.optim.Adagrad])
def test_one_feature_can_be_frozen_and_another_learn_at_its_own_rate(optimizer, device):
    def trained(lr, prepare):
        layer = mh.nn.EmbeddingCollection(dict.fromkeys("abc", 2), seed=0, device=device)
        layer.tables["a"].set([1], torch.ones(1, 2))
        prepare(layer.tables)
        if device.type == "cpu":
            layer = pickle.loads(pickle.dumps(layer))
        stepper = optimizer(layer.parameters(), lr=lr)
        weights = torch.ones(2, device=device, requires_grad=True)
        for _ in range(2):
            stepper.zero_grad()
            given = dict.fromkeys("abc", torch.tensor([1, 2], device=device))
            loss_of(layer(given, {"a": weights})).backward()
            stepper.step()
        assert weights.grad[0] != 0
        return {name: table.get([1, 2]) for name, table in layer.tables.items()}

    def prepare(tables):
        tables["a"].requires_grad_(False)
        tables["b"].lr_scale = 0.25

    rows = trained(0.4, prepare)
    assert rows["a"].tolist() == [[1, 1], [0, 0]]
    torch.testing.assert_close(rows["b"], trained(0.1, len)["b"])
    torch.testing.assert_close(rows["c"], trained(0.4, len)["c"])


def test_a_feature_that_others_could_evict_cannot_be_frozen():
    with pytest.raises(ValueError, match="max_rows"):
        mh.nn.EmbeddingCollection({"a": 2, "b": 2}, max_rows=9).tables["a"].requires_grad_(False)


def test_a_feature_of_a_frozen_collection_does_not_pretend_to_train():
    layer = mh.nn.EmbeddingCollection({"a": 2, "b": 2})
    for own in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), layer):
        torch.nn.Sequential(own).requires_grad_(False)
        assert not own.tables["a"].requires_grad
        with pytest.raises(ValueError, match="whole collection is frozen"):
            own.tables["a"].requires_grad_(True)
        assert own.requires_grad_(True).tables["a"].requires_grad


def test_a_plain_layer_refuses_an_lr_scale_that_it_would_ignore():
    with pytest.raises(AttributeError, match="parameter group"):
        mh.nn.DynamicEmbedding(2).table.lr_scale = 0.1
