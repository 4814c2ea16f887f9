"""A frozen model gives what the model gives in `eval()`, in eager mode and in every graph."""

import io
from pathlib import Path

import onnxruntime
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from table.support import assert_identical
from torch import nn
from torch.export import Dim

import manyhot as mh
from manyhot.bags import MODES, WEIGHTED_MODES
from manyhot.frozen.index import perfect_hash

SCATTER = 0x2545F4914F6CDD1D
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


def ids(*shape, below=60):
    return torch.randint(below, shape) * SCATTER


def ragged(*shape, below=60):
    return mh.Ragged.from_padded(ids(*shape, 4, below=below), torch.randint(5, shape))


class Ranker(nn.Module):
    def __init__(self):
        super().__init__()
        settings = {"init_std": 1, "padding_id": 0}
        widths = {"user": 4, "item": 8, "history": "item"}
        self.features = mh.nn.EmbeddingCollection(widths, "mean", **settings)
        self.fields = mh.nn.DynamicEmbedding(4, fields=2, **settings)
        self.bags = nn.ModuleList(mh.nn.DynamicEmbeddingBag(4, x) for x in ("max", "first"))
        for bag in self.bags:
            bag.weight = self.fields.weight
        self.head = nn.Sequential(nn.Dropout(), nn.Linear(36, 8))

    def forward(self, features, pairs, tags):
        rows = [*self.features(features).values(), self.fields(pairs).flatten(1)]
        rows += [bag(tags).sum(1) for bag in self.bags]
        queries = self.head(torch.cat(rows, 1))
        return queries, *self.features.tables["item"].topk(queries, 3)


def inputs(size, below=60):
    features = {name: ids(size, below=below) for name in ("user", "item")}
    features["history"] = ragged(size, below=below)
    return features, ids(size, 2, below=below), ragged(size, 2, below=below)


def dynamic_shapes():
    batch, entries = Dim("batch"), {0: Dim.DYNAMIC}
    features = {"user": {0: batch}, "item": {0: batch}, "history": [entries, {0: batch + 1}]}
    return features, {0: batch}, [entries, {0: 2 * batch + 1}]


@pytest.fixture
def model():
    torch.manual_seed(0)
    ranker = Ranker()
    ranker(*inputs(50, below=40))
    return ranker


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("padding_id", [None, 0])
def test_bags_pool_as_in_eval(mode, padding_id):
    torch.manual_seed(0)
    bag = mh.nn.DynamicEmbeddingBag(4, mode, padding_id=padding_id, init_std=1)
    bag(ids(9, 3, below=3))
    frozen, uneven = mh.freeze(bag), ragged(30, below=5)
    calls = [(uneven,), (uneven.values, uneven.offsets[:-1]), (ids(30, 2, below=5),), (ids(2, 0),)]
    if mode in WEIGHTED_MODES:
        calls.append((uneven, None, uneven.with_values(torch.rand(len(uneven.values)))))
    for call in calls:
        torch.testing.assert_close(frozen(*call), bag.eval()(*call))


@given(st.lists(st.integers(-(2**63), 2**63 - 1) | st.integers(-9, 9).map(lambda x: 105 * x)))
def test_it_finds_exactly_the_ids_that_have_a_row(values):
    layer = mh.nn.DynamicEmbedding(2, fields=3, init_std=1)
    wanted = torch.tensor(values, dtype=torch.int64)
    layer.table.set(wanted[::2], torch.randn(len(wanted[::2]), 2), field=0)
    layer.table.set(wanted[1::3], torch.randn(len(wanted[1::3]), 2), field=2)
    frozen, asked = mh.freeze(layer), wanted[:, None].expand(-1, 3)
    assert_identical(frozen(asked), layer.eval()(asked))
    for field in range(3):
        assert_identical(frozen.table.ids(field), layer.table.ids(field))
        assert_identical(frozen.table.contains(asked, field), layer.table.contains(asked, field))
        assert_identical(frozen.table.get(asked, field), layer.table.get(asked, field))


def test_the_copy_keeps_hooks_and_sharing_and_leaves_the_model_alone(model, device):
    model.to(device).fields.register_forward_hook(lambda _, __, rows: 2 * rows)
    frozen, (features, *others) = mh.freeze(model), inputs(7)
    call = {name: x.to(device) for name, x in features.items()}, *(x.to(device) for x in others)
    assert model.training and all(x.requires_grad for x in model.parameters())
    assert frozen.bags[0].table is frozen.fields.table
    assert not mh.split_parameters(frozen)[0]
    with torch.no_grad():
        expected = model.eval()(*call)
    model.fields.table.evict(min_count=100)
    torch.testing.assert_close(frozen(*call), expected)


def exported(frozen):
    program = torch.export.export(frozen, inputs(5), dynamic_shapes=dynamic_shapes())
    assert "manyhot" not in {getattr(x.target, "namespace", "") for x in program.graph.nodes}
    torch.export.save(program, file := io.BytesIO())
    return torch.export.load(io.BytesIO(file.getvalue())).module(check_guards=False)


def compiled(frozen):
    return torch.compile(frozen, fullgraph=True, dynamic=True, backend="eager")


def in_onnx_runtime(frozen):
    program = torch.onnx.export(frozen, inputs(5), dynamic_shapes=dynamic_shapes(), verbose=False)
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())

    def run(features, pairs, tags):
        user, item, history = features.values()
        tensors = user, item, history.values, history.offsets, pairs, tags.values, tags.offsets
        feed = {x.name: y.numpy() for x, y in zip(session.get_inputs(), tensors, strict=True)}
        return tuple(map(torch.from_numpy, session.run(None, feed)))

    return run


@pytest.mark.parametrize(
    ("graph_of", "dtype"), [(exported, None), (compiled, None), (in_onnx_runtime, torch.int8)]
)
def test_a_graph_takes_any_batch(graph_of, dtype, model):
    frozen = mh.freeze(model, dtype)
    graph = graph_of(frozen)
    # The compiler would start anew for a size of 1.
    for call in (inputs(33), inputs(9 if graph_of is compiled else 1)):
        torch.testing.assert_close(graph(*call), frozen(*call))


@pytest.mark.parametrize(("dtype", "error"), [(torch.int8, 1 / 253), (torch.bfloat16, 1 / 256)])
def test_narrow_rows_err_by_at_most_half_a_level(dtype, error):
    weight = torch.randn(50, 8) * torch.logspace(-20, 20, 50)[:, None]
    weight[0] = 0
    frozen = mh.freeze(mh.nn.DynamicEmbedding.from_pretrained(weight), dtype)
    rows = frozen(torch.arange(50))
    assert frozen.table.rows.dtype == dtype and rows.dtype == torch.float32
    assert ((rows - weight).abs() <= error * weight.abs().amax(1, keepdim=True)).all()


@pytest.mark.parametrize(
    ("network", "settings"),
    [(mh.deep.DeepFM, {}), (mh.deep.DCN, {}), (mh.deep.DIN, {"history": 2, "item": 1})],
)
def test_the_deep_networks_can_be_exported(network, settings):
    model = network(fields=3, **settings)
    model(ragged(200, 3))
    frozen = mh.freeze(model)
    program = torch.export.export(frozen, (ids(5, 3),), dynamic_shapes=[{0: Dim("batch")}])
    later = ids(9, 3)
    torch.testing.assert_close(program.module()(later), model.eval()(later))


@pytest.mark.parametrize("stored", [None, torch.int8])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_tables_change_their_type_with_the_rest_of_the_model(model, stored, dtype):
    frozen = mh.freeze(model.half(), stored)
    call = inputs(7)
    expected = frozen(*call)[0]
    queries = frozen.to(dtype)(*call)[0]
    torch.testing.assert_close(queries, expected.to(dtype), atol=0.05, rtol=0)


def test_what_a_copy_could_not_keep_is_refused():
    class Scaled(mh.nn.DynamicEmbedding):
        def forward(self, input):
            return 2 * super().forward(input)

    layer = mh.nn.DynamicEmbeddingBag.from_pretrained(torch.full((1, 2), 1e6))
    with pytest.raises(TypeError, match="forward of its own"):
        mh.freeze(nn.Sequential(Scaled(2)))
    with pytest.raises(TypeError, match="int8"):
        mh.freeze(layer, torch.int32)
    with pytest.raises(ValueError, match="beyond the range"):
        mh.freeze(layer, torch.float16)
    with pytest.raises(ValueError, match="never fall"):
        mh.freeze(layer)(torch.arange(3), torch.tensor([0, 2, 1]))


class Pools(nn.Module):
    def __init__(self):
        super().__init__()
        modes = {mode: mode for mode in MODES} | {"rows": None, "weighted": "sqrtn"}
        widths = dict.fromkeys(modes, "item") | {"item": 4}
        self.features = mh.nn.EmbeddingCollection(widths, modes, init_std=1, padding_id=0)

    def forward(self, bags, weights, among):
        given = dict.fromkeys(self.features.mode, bags) | {"rows": bags.last(3)}
        rows = self.features(given, {"weighted": weights}, partial=True)
        sequences = rows.pop("rows").to_padded(length=3, left=True)
        search = self.features.tables["item"].topk
        best = search(rows["sum"] + 1, 4, without=bags, among=among)
        return *rows.values(), sequences, *best, *search(rows["sum"] + 1, 2, without=bags)


def test_onnx_runtime_pools_and_searches_bags_of_any_lengths():
    def call(*lengths):
        bags = mh.Ragged.from_padded(ids(len(lengths), 500), torch.tensor(lengths))
        return bags, torch.rand(len(bags.values)), ids(len(lengths) + 3)

    torch.manual_seed(0)
    model = Pools()
    model.features({"item": ids(100, below=50)}, partial=True)
    free = {0: Dim.DYNAMIC}
    program = torch.onnx.export(
        mh.freeze(model), call(2, 4, 0), dynamic_shapes=([free, free], free, free), verbose=False
    )
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    for lengths in ([3] * 9, [0, 0], [1], [500, 0, 1, 2] + [0, 1] * 40, range(40)):
        bags, *others = given = call(*lengths)
        tensors = bags.values, bags.offsets, *others
        feed = {x.name: y.numpy() for x, y in zip(session.get_inputs(), tensors, strict=True)}
        expected = model.eval()(*given)
        for found in (map(torch.from_numpy, session.run(None, feed)), mh.freeze(model)(*given)):
            torch.testing.assert_close(tuple(found), expected, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("dtype", [None, torch.int8])
@pytest.mark.parametrize("route", ["state_dict", "checkpoint"])
def test_a_frozen_model_loads_the_state_of_another(model, dtype, route, tmp_path):
    frozen, fresh, call = mh.freeze(model, dtype), mh.freeze(Ranker(), dtype), inputs(7)
    if route == "checkpoint":
        mh.save(tmp_path, frozen)
        mh.load(tmp_path, fresh)
    else:
        fresh.load_state_dict(frozen.state_dict())
    assert_identical(fresh(*call), frozen(*call))
    with pytest.raises(ValueError, match="freeze with that dtype"):
        mh.freeze(Ranker(), None if dtype else torch.int8).load_state_dict(frozen.state_dict())


@pytest.mark.parametrize("size", [0, 1, 2, 7, 1000, 30_000])
@pytest.mark.parametrize("spacing", [1, 2**40, 30030, SCATTER, None])
def test_the_perfect_hash_gives_each_id_a_place_and_spares_none(size, spacing):
    keys = torch.arange(size) * spacing if spacing else torch.randint(-(2**63), 2**63 - 1, (size,))
    keys = keys.numpy()
    starts, moduli, places = perfect_hash(keys)
    buckets = keys % len(starts)
    assert (starts[buckets] + keys % moduli[buckets] == places).all()
    assert sorted(places) == list(range(size)) and len(starts) < 2 * size + 20


def test_a_model_that_format_version_2_froze_opens():
    folder = Path(__file__).parent
    frozen = torch.load(folder / "version-2.pt", weights_only=False)
    fresh = mh.freeze(mh.nn.DynamicEmbeddingBag(2, fields=2), torch.int8)
    fresh.load_state_dict(frozen["state_dict"])
    for layer in (frozen["layer"], fresh):
        torch.testing.assert_close(layer(frozen["ids"]), frozen["rows"])


def test_a_collection_that_format_version_2_froze_takes_newer_rows():
    frozen = torch.load(Path(__file__).with_name("version-2-collection.pt"), weights_only=False)
    assert frozen.tables["history"].get(5).tolist() == [1, 1]
    newer = mh.nn.EmbeddingCollection({"user": 2, "item": 2, "history": "item"})
    newer.tables["item"].set([6, 7], torch.ones(2, 2))
    frozen.load_state_dict(mh.freeze(newer).state_dict())
    assert frozen.tables["history"].ids().tolist() == [6, 7]


def test_a_frozen_search_ignores_autocast_and_checks_its_input_as_a_live_one_does():
    torch.manual_seed(0)
    layer = mh.nn.DynamicEmbedding.from_pretrained(torch.randn(2000, 8))
    table, queries = mh.freeze(layer).table, torch.randn(20, 8)
    with torch.autocast("cpu"):
        torch.testing.assert_close(table.topk(queries, 10), layer.table.topk(queries, 10))
    with pytest.raises(ValueError, match="one vector"):
        table.topk(queries[:2], 1, among=[[1], [2]])
    with pytest.raises(ValueError, match="axis of 8"):
        table.topk(torch.ones(2, 16), 1)
