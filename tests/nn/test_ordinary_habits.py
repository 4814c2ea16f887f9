"""What PyTorch users do without thinking gives the right result, or raises."""

import copy

import pytest
import torch
from table.support import assert_identical, batch, loss_of, small_model, train
from torch.utils.checkpoint import checkpoint

import manyhot as mh


def step(layer, ids, *optimizers, **options):
    layer(torch.as_tensor(ids, device=layer.table.device), **options).sum().backward()
    for optimizer in optimizers:
        optimizer.step()
    layer.zero_grad()


def nested(function, *inputs):
    return checkpoint(
        lambda *x: checkpoint(function, *x, use_reentrant=True), *inputs, use_reentrant=True
    )


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize(
    "wrap",
    [
        lambda function, *inputs: function(*inputs),
        lambda *call: checkpoint(*call, use_reentrant=False),
        lambda *call: checkpoint(*call, use_reentrant=True),
        nested,
    ],
)
def test_validation_under_no_grad_changes_nothing_and_training_still_admits(wrap):
    model = small_model(max_rows=60)
    train(model, mh.optim.SGD(model.parameters()), [0])
    before, scale = model.state_dict(), torch.ones((), requires_grad=True)
    with torch.no_grad():
        wrap(lambda x, ids: x * model(ids), scale, torch.arange(1000))
    assert_identical(model.state_dict(), before)
    wrap(lambda x, ids: x * model(ids), scale, torch.tensor([777])).sum().backward()
    assert model[0].table.contains(777)


def test_training_in_eval_raises_if_it_passes_over_an_id(device):
    layer = mh.nn.DynamicEmbedding(4, init_std=0, padding_id=0, device=device)
    optimizer = mh.optim.SGD(layer.parameters(), lr=1)
    step(layer, [1, 2], optimizer)
    step(layer.eval(), [1, 0], optimizer)
    assert layer.table.evict(idle_steps=1) == 1
    for set_to_none in (True, False):
        with pytest.raises(RuntimeError, match=r"eval\(\).*train\(\)"):
            step(layer, [1, 3], optimizer)
        optimizer.zero_grad(set_to_none)
        optimizer.step()
    assert layer.table.get([1, 3])[:, 0].tolist() == [-2, 0]


def test_one_off_ids_do_not_evict_trained_ones_but_a_lasting_change_does():
    layer = mh.nn.DynamicEmbedding(2, max_rows=1000)
    optimizer = mh.optim.SGD(layer.parameters())
    for _ in range(200):
        step(layer, range(100), optimizer)
    for burst in range(1, 6):
        step(layer, range(2000 * burst, 2000 * burst + 2000), optimizer)
    assert layer.table.contains(range(100)).all()
    for _ in range(120):
        step(layer, range(-1000, 0), optimizer)
    assert not layer.table.contains(range(100)).any()


def test_rows_that_were_set_outlast_min_count_and_one_off_ids(device):
    layer = mh.nn.DynamicEmbedding.from_pretrained(torch.ones(5, 2), max_rows=20, device=device)
    step(layer, [0, 0, 1, *range(100, 130)], mh.optim.SGD(layer.parameters()))
    assert layer.table.evict(min_count=10**12) == 13
    assert layer.table.ids().tolist() == [0, 1, 2, 3, 4]
    assert layer.table.evict(idle_steps=0) == 5


@pytest.mark.parametrize("entry", [None, "count_filter_entry:1", "count_filter_entry:2"])
@pytest.mark.parametrize("how", ["switch", "keyword"])
def test_an_uncounted_lookup_trains_and_admits_ids_that_need_no_count(how, entry, device):
    layer = mh.nn.DynamicEmbedding(2, entry=entry, init_std=0, device=device)
    optimizer = mh.optim.SGD(layer.parameters(), lr=1)
    step(layer, [1, 1], optimizer)
    layer.table.counting = how != "switch"
    step(layer, [1, 2, 2], optimizer, count=how != "keyword")
    waits = entry == "count_filter_entry:2"
    assert layer.table.get([1, 2])[:, 0].tolist() == [-3, 0 if waits else -2]
    assert layer.state_dict()["table.counts"].tolist() == ([2] if waits else [2, 0])
    assert layer.table.waiting == layer.table.evict(min_count=1) == 0


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "export",
    [
        torch.jit.trace,
        lambda model, ids: torch.jit.trace(lambda x: model[0].table.get(x), ids),
        lambda model, ids: torch.onnx.export(model, (ids,), "model.onnx", dynamo=False),
        lambda model, ids: torch.export.export(model, (ids,)),
    ],
)
def test_tracing_raises_and_names_freeze(export, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(RuntimeError, match=r"mh\.freeze"):
        export(small_model().eval(), batch(0))


@pytest.mark.parametrize("averages_integers", [True, False])
@pytest.mark.parametrize("use", [lambda x: x.state_dict(), lambda x: x.eval()(batch(0))])
def test_averaging_state_dicts_in_place_raises(use, averages_integers):
    model = small_model()
    model(batch(0))
    average = copy.deepcopy(model)
    for kept, new in zip(average.state_dict().values(), model.state_dict().values(), strict=True):
        is_averaged = averages_integers or new.is_floating_point()
        kept.copy_(0.9 * kept + 0.1 * new if is_averaged else new)
    with pytest.raises(RuntimeError, match="cannot be averaged"):
        use(average)


@pytest.mark.parametrize(
    "average", [lambda x: (x + 0.0) / 1, lambda x: x.double().to(x.dtype), lambda x: x * 4 // 4]
)
def test_a_state_dict_that_went_through_arithmetic_is_refused(average):
    model = small_model()
    model(batch(0) + 2**55)
    state = model.state_dict()
    with pytest.raises(RuntimeError, match="cannot be averaged"):
        model.load_state_dict({name: average(x) for name, x in state.items()})
    # Filling a state dict in place and then loading it is how torch's own checkpoints load.
    for value in state.values():
        value.copy_(value.clone())
    model.load_state_dict(state)
    assert len(model[0](batch(0))) == 32


def test_two_optimizers_move_the_clock_once():
    layer = mh.nn.DynamicEmbedding(2)
    first, second = mh.optim.SGD(layer.parameters()), mh.optim.Adagrad(layer.parameters())
    for id_ in range(3):
        step(layer, [id_], first, second)
    assert layer.state_dict()["table.steps"].tolist() == [0, 1, 2]
    for optimizer in (first, second, first, second):
        optimizer.step()
    assert layer.table.step == 5
    for optimizer in (first, second):
        step(layer, [0], optimizer)
    assert layer.table.step == 7


def test_a_row_that_an_old_gradient_changes_is_not_idle():
    model = small_model()
    optimizer = mh.optim.SGD(model.parameters())
    for id_ in range(4):
        loss_of(model, torch.tensor([id_])).backward()
        optimizer.step()
    assert model[0].table.evict(idle_steps=1) == 0


def test_a_layer_comes_from_an_embedding_and_goes_back():
    weight = torch.randn(3, 4, dtype=torch.float64)
    layer = mh.nn.DynamicEmbeddingBag.from_pretrained(weight, [9, -1, 2**62], mode="mean")
    embedding, ids = layer.to_embedding()
    assert ids.tolist() == [-1, 9, 2**62] and embedding.weight.requires_grad
    assert_identical(embedding.weight.detach(), weight[[1, 0, 2]])
    for ids, message in (([1, 1, 2], "twice"), ([1, 2], "shape")):
        with pytest.raises(ValueError, match=message):
            mh.nn.DynamicEmbedding.from_pretrained(weight, ids)


@pytest.mark.parametrize(
    "setting", [{"padding_id": 0}, {"entry": "count_filter_entry:5"}, {"max_rows": 9}]
)
def test_sharing_a_weight_drops_no_setting(setting):
    history = mh.nn.DynamicEmbeddingBag(2, **setting)
    with pytest.raises(ValueError, match=f"this layer has {next(iter(setting))}="):
        history.weight = mh.nn.DynamicEmbedding(2).weight
    items = mh.nn.DynamicEmbedding(2, **setting)
    for layer in (history, mh.nn.DynamicEmbeddingBag(2)):
        layer.weight = items.weight
        assert layer.table is items.table


@pytest.mark.parametrize("left", [False, True])
@pytest.mark.parametrize("padding_id", [0, ""])
def test_the_default_padding_of_hashed_ids_is_padding(padding_id, left, device):
    padding_id = mh.hash_ids("") if padding_id == "" else padding_id
    bag = mh.nn.DynamicEmbeddingBag(2, "mean", padding_id=padding_id, device=device)
    ids = mh.hash_ids([["a", "b", "c"], [], ["b"]]).to(device)
    torch.testing.assert_close(bag(ids.to_padded(left=left)), bag(ids))
    assert len(bag.table) == 3
