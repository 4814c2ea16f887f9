"""Each optimizer on tables, sparse gradients and dense parameters."""

import copy
import gc

import pytest
import torch
from table.support import OPTIMIZERS, assert_identical, batch, loss_of, small_model, train
from torch import nn
from torch.testing import assert_close

import manyhot as mh

every_optimizer = pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)


def table_with(rows):
    layer = mh.nn.DynamicEmbedding(rows.shape[1], dtype=rows.dtype)
    layer.table.set(torch.arange(len(rows)), rows)
    return layer


def descend(layer, optimizer, ids, grad):
    optimizer.zero_grad()
    layer(torch.as_tensor(ids)).backward(grad)
    optimizer.step()


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("SGD", {}),
        ("SGD", {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
        ("SGD", {"momentum": 0.9, "nesterov": True, "maximize": True}),
        ("Adagrad", {}),
        ("Adagrad", {"lr_decay": 0.1, "weight_decay": 0.1, "initial_accumulator_value": 2}),
        ("Adam", {}),
        ("Adam", {"lr": 0.1, "betas": (0.0, 0.5), "amsgrad": True, "weight_decay": 0.1}),
    ],
)
def test_rules_and_defaults_match_torch_row_by_row(name, settings, default_device):
    """Lazy updates are torch's on a model that has each row as a parameter of its own."""
    torch.manual_seed(0)
    layer = table_with(torch.randn(6, 131, dtype=torch.float64))
    rows = [nn.Parameter(row) for row in layer.table.get(range(6))]
    dense = [torch.randn(shape, dtype=torch.float64) for shape in ((), (17,), (3, 2, 9), (0, 4))]
    dense, dense_twins = ([nn.Parameter(x.clone()) for x in dense] for _ in range(2))
    ours = getattr(mh.optim, name)([layer.weight, *dense], **settings)
    theirs = getattr(torch.optim, name)([*rows, *dense_twins], **settings)
    for _ in range(8):
        ids, grad = torch.randint(6, (4,)), torch.randn(4, 131, dtype=torch.float64)
        for optimizer in (ours, theirs):
            optimizer.zero_grad()
        layer(ids).backward(grad)
        torch.stack([rows[i] for i in ids]).backward(grad)
        for parameter, twin in zip(dense, dense_twins, strict=True):
            parameter.grad = twin.grad = torch.randn_like(twin)
        ours.step()
        theirs.step()
    assert_close(layer.table.get(range(6)), torch.stack(rows), rtol=1e-10, atol=1e-12)
    assert_close(dense, dense_twins, rtol=1e-10, atol=1e-12)


@every_optimizer
def test_tables_sparse_embeddings_and_the_torch_path_agree(make):
    torch.manual_seed(0)
    rows = torch.randn(6, 4)
    layer = table_with(rows)
    # A transposed parameter has no kernel, and takes the path that other devices take.
    sparse = [
        nn.Embedding.from_pretrained(start, freeze=False, sparse=True)
        for start in (rows.clone(), rows.T.contiguous().T)
    ]
    pairs = [(module, make(module.parameters())) for module in (layer, *sparse)]
    for _ in range(6):
        ids, grad = torch.randint(6, (4,)), torch.randn(4, 4)
        for module, optimizer in pairs:
            descend(module, optimizer, ids, grad)
    for module in sparse:
        assert_close(layer.table.get(range(6)), module.weight)
    assert not torch.equal(sparse[0].weight, rows)


@pytest.mark.parametrize("dim", [4, 131])
def test_rowwise_adagrad_follows_its_equation(dim):
    expected, total = torch.randn(3, dim), 0
    layer, dense = table_with(expected), nn.Parameter(expected.clone())
    optimizer = mh.optim.RowwiseAdagrad([layer.weight, dense], lr=0.5)
    for _ in range(3):
        dense.grad = grad = torch.randn(3, dim)
        layer.zero_grad()
        layer(torch.arange(3)).backward(grad)
        optimizer.step()
        total = total + grad.square().mean(1, keepdim=True)
        expected = expected - 0.5 * grad / total.sqrt()
    assert_close([layer.table.get(range(3)), dense.detach()], [expected, expected])
    assert_close(optimizer.state_dict()["state"][0]["sum"], total)


@pytest.mark.parametrize(
    ("l1", "l2", "beta", "lr_power", "shrinkage"), [(0, 0, 0, -0.5, 0), (0.7, 0.2, 1, -0.3, 0.1)]
)
def test_ftrl_from_zero_is_the_textbook_rule(l1, l2, beta, lr_power, shrinkage):
    torch.manual_seed(0)
    w, n, z = torch.zeros(3, 8, 4, dtype=torch.float64)
    layer, lr, q = table_with(w), 0.3, -lr_power
    optimizer = mh.optim.FTRL(
        layer.parameters(), lr, l1=l1, l2=l2, beta=beta, lr_power=lr_power, l2_shrinkage=shrinkage
    )
    zeros_seen = 0
    for _ in range(100):
        g = torch.randn_like(w)
        descend(layer, optimizer, range(8), g)
        z = z + g + 2 * shrinkage * w - ((n + g * g) ** q - n**q) * w / lr
        n = n + g * g
        w = (z.clamp(-l1, l1) - z) / ((n**q + beta) / lr + 2 * l2)
        assert_close(layer.table.get(range(8)), w, rtol=0, atol=1e-12)
        zeros_seen += int((layer.table.get(range(8)) == 0).sum())
    assert (zeros_seen > 0) == (l1 > 0)


@every_optimizer
def test_a_zero_gradient_or_rate_keeps_initial_and_loaded_rows(make):
    layer = table_with(torch.randn(2, 4))
    before, optimizer = layer(torch.arange(4)).detach(), make(layer.parameters())
    descend(layer, optimizer, range(4), torch.zeros(4, 4))
    assert_identical(layer.table.get(range(4)), before)
    optimizer.param_groups[0]["lr"] = torch.tensor(0.0)
    descend(layer, optimizer, range(4), torch.ones(4, 4))
    assert_identical(layer.table.get(range(4)), before)


@every_optimizer
def test_a_late_or_returning_id_takes_the_first_step_of_an_early_one(make):
    layer = mh.nn.DynamicEmbedding(4, init_std=0)
    optimizer, grad = make(layer.parameters()), torch.randn(1, 4)
    descend(layer, optimizer, [1], grad)
    first_step = layer.table.get(1)
    for _ in range(300):
        descend(layer, optimizer, [1], grad)
    layer.table.store.core.step += 10_000
    layer.table.remove(1)
    for id_ in (2, 1):
        descend(layer, optimizer, [id_], grad)
        assert_identical(layer.table.get(id_), first_step)


def test_each_optimizer_has_its_own_state_which_goes_with_it():
    layer = mh.nn.DynamicEmbedding(4, init_std=0)
    ids, grad = torch.arange(1000), torch.ones(1000, 4)
    first, second = (mh.optim.Adagrad(layer.parameters(), lr=1) for _ in range(2))
    for optimizer in (first, second, first):
        descend(layer, optimizer, ids, grad)
    assert_close(layer.table.get(ids), grad * -(2 + 0.5**0.5))
    with_both = layer.table.nbytes
    del first, second, optimizer
    gc.collect()
    descend(layer, mh.optim.SGD(layer.parameters(), lr=1), ids, grad)
    assert_close(layer.table.get(ids), grad * -(3 + 0.5**0.5))
    assert with_both - layer.table.nbytes >= 2 * grad.nbytes


def test_a_schedule_of_rate_and_momentum_reaches_the_table():
    rows = torch.randn(3, 4)
    layer, dense = table_with(rows), nn.Embedding.from_pretrained(rows.clone(), freeze=False)
    for module, library in ((layer, mh.optim), (dense, torch.optim)):
        optimizer = library.Adam(module.parameters())
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=8)
        for step in range(8):
            descend(module, optimizer, range(3), rows.sin() + step)
            schedule.step()
    assert_close(layer.table.get(range(3)), dense.weight)


def test_half_parameters_keep_their_state_in_float32():
    weight = nn.Parameter(torch.zeros(3, dtype=torch.float16))
    weight.grad = torch.full_like(weight, 300)
    optimizer = mh.optim.Adagrad([weight], lr=1)
    optimizer.step()
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert weight.tolist() == [-1] * 3
    assert_identical(optimizer.state[weight]["sum"], torch.full((3,), 90_000.0))


def test_autograd_notices_a_dense_step():
    model = small_model()
    optimizer = mh.optim.SGD(model.parameters())
    loss = loss_of(model, batch(0))
    loss.backward(retain_graph=True)
    optimizer.step()
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_a_sparse_gradient_out_of_range_is_refused():
    weight = nn.Parameter(torch.zeros(3, 4))
    weight.grad = torch.sparse_coo_tensor([[7]], torch.ones(1, 4), (3, 4), check_invariants=False)
    with pytest.raises(IndexError):
        mh.optim.SGD([weight]).step()


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("SGD", {"lr": -1}),
        ("SGD", {"nesterov": True}),
        ("Adagrad", {"eps": float("nan")}),
        ("RowwiseAdagrad", {"initial_accumulator_value": -1}),
        ("Adam", {"betas": (0.9, 1)}),
        ("FTRL", {"l1": -1}),
        ("FTRL", {"lr_power": 0.5}),
    ],
)
def test_bad_settings_are_named_in_groups_too(name, settings):
    kind, parameters = getattr(mh.optim, name), list(small_model().parameters())
    with pytest.raises(ValueError, match=next(iter(settings))):
        kind(parameters, **settings)
    with pytest.raises(ValueError, match=next(iter(settings))):
        kind([{"params": parameters, **settings}])


@pytest.mark.parametrize(
    ("name", "setting"),
    [("SGD", "decoupled_weight_decay"), ("FTRL", "weight_decay"), ("Adam", "weight_decy")],
)
def test_an_unknown_setting_raises_but_labels_and_schedulers_pass(name, setting):
    kind, parameters = getattr(mh.optim, name), list(small_model().parameters())
    optimizer = kind([{"params": parameters[:1], "name": "table", "initial_lr": 0.1}])
    with pytest.raises(ValueError, match=f"no setting '{setting}'"):
        optimizer.add_param_group({"params": parameters[1:], setting: 1})


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("Adam", {"amsgrad": True}),
        ("Adam", {"weight_decay": 0.3, "decoupled_weight_decay": True}),
        ("AdamW", {"weight_decay": 0.3}),
        ("Adagrad", {}),
        ("Adagrad", {"lr_decay": 0.1}),
        ("SGD", {"momentum": 0.9, "dampening": 0.2}),
    ],
)
def test_training_goes_on_from_the_state_of_torchs_optimizer(name, settings):
    def build(model, library):
        return model, getattr(library, name)([{"params": model.parameters(), **settings}], lr=0.1)

    def go_on(model, optimizer):
        for _ in range(3):
            optimizer.zero_grad()
            loss_of(model, torch.arange(5)).backward()
            optimizer.step()

    dense = build(nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 1)), torch.optim)
    go_on(*dense)
    layer = mh.nn.DynamicEmbedding.from_pretrained(dense[0][0].weight)
    ours = build(nn.Sequential(layer, copy.deepcopy(dense[0][1])), mh.optim)
    ours[1].load_state_dict(dense[1].state_dict())
    layer.table.set([77], torch.ones(1, 4))
    with pytest.raises(ValueError, match="Embedding of 5 rows"):
        ours[1].load_state_dict(dense[1].state_dict())
    for pair in (dense, ours):
        go_on(*pair)
    assert_close(layer.table.get(range(5)), dense[0][0].weight)
    assert_close(ours[0][1].state_dict(), dense[0][1].state_dict())


@pytest.mark.parametrize("name", ["Adam", "AdamW"])
def test_a_state_from_before_the_switch_for_decoupled_decay_keeps_its_kind_of_decay(name):
    weights = [nn.Parameter(torch.ones(2)) for _ in range(2)]
    theirs = getattr(torch.optim, name)(weights[:1], lr=0.1, weight_decay=0.5)
    ours = getattr(mh.optim, name)(weights[1:])
    saved = theirs.state_dict()
    del saved["param_groups"][0]["decoupled_weight_decay"]
    ours.load_state_dict(saved)
    for weight, optimizer in zip(weights, (theirs, ours), strict=True):
        weight.grad = torch.ones(2)
        optimizer.step()
    assert_close(*weights)


def forgets_its_state(weight, grad):
    weight -= grad


def rebinds_the_weight(weight, grad, total):
    weight = weight - grad


def overfills_its_state(weight, grad, total):
    total += grad
    weight -= total


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (forgets_its_state, "no argument named total"),
        (rebinds_the_weight, "assign to"),
        (overfills_its_state, "one number per row"),
    ],
)
def test_mistakes_in_a_users_rule_are_explained(rule, message):
    class Mistaken(mh.optim.Optimizer):
        def states(self, group):
            return {"total": mh.optim.State(per_row=True)}

    Mistaken.rule, model = staticmethod(rule), small_model()
    with pytest.raises(TypeError, match=message):
        train(model, Mistaken(model.parameters(), {}), [0])
