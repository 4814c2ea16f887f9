"""The ordinary training loop, against the same model around `nn.Embedding`."""

import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from table.support import assert_identical, batch, loss_of, small_model, train
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import manyhot as mh

ALL_IDS = torch.arange(50)


def twins():
    """Our model, still empty, and a dense one that starts from the rows it will draw."""
    model = small_model()
    rows = small_model()[0](ALL_IDS).detach()
    dense = nn.Sequential(nn.Embedding.from_pretrained(rows, freeze=False), copy.deepcopy(model[1]))
    return model, dense


def assert_twins(model, dense):
    assert_close(model[0](ALL_IDS), dense[0].weight)
    assert_close(model[1].state_dict(), dense[1].state_dict())


def plain(model, optimizer):
    train(model, optimizer, range(4))


def accumulating(model, optimizer):
    for step in range(12):
        loss_of(model, batch(step, size=3000 if step == 5 else 8)).backward()
        if step % 4 == 3:
            optimizer.step()
            model.zero_grad()


def never_cleared(model, optimizer):
    for step in range(3):
        loss_of(model, batch(step, size=8)).backward()
        optimizer.step()


def several_lookups(model, optimizer):
    for step in range(3):
        optimizer.zero_grad(set_to_none=False)
        (model(batch(step)) * model(batch(step + 9)).relu_()).sum().backward()
        optimizer.step()


def backward_twice(model, optimizer):
    loss = loss_of(model, batch(0))
    loss.backward(retain_graph=True)
    loss.backward()
    optimizer.step()
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


def clipping(model, optimizer):
    for step in range(4):
        model.zero_grad(set_to_none=False)
        (loss_of(model, batch(step)) + loss_of(model, batch(step + 1))).backward()
        if step % 2:
            assert nn.utils.clip_grad_norm_(model.parameters(), 0.1) > 0.1
        else:
            nn.utils.clip_grad_value_(model.parameters(), 0.01)
        optimizer.step()


def editing_gradients(model, optimizer):
    loss_of(model, batch(0)).backward()
    for parameter in model.parameters():
        parameter.grad = parameter.grad.tanh()
        parameter.grad /= 2
    loss_of(model, batch(1)).backward()
    optimizer.step()


def scaling(model, optimizer):
    scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    for step in range(4):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16):
            loss = loss_of(model, batch(step))
        if step == 1:
            loss = loss + model[0](batch(0)).sum() * torch.inf
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 512


def scheduled(model, optimizer):
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 2)
    for step in range(4):
        train(model, optimizer, [step])
        scheduler.step()


def with_closure(model, optimizer):
    def closure():
        optimizer.zero_grad()
        loss = loss_of(model, batch(0))
        loss.backward()
        return loss

    assert optimizer.step(closure) > optimizer.step(closure)


def freezing(model, optimizer):
    model(ALL_IDS)
    for step in range(4):
        model[0].requires_grad_(step % 2 == 0)
        train(model, optimizer, [step])


def other_gradients(model, optimizer):
    loss_of(model, batch(0)).backward(inputs=list(model[1].parameters()))
    loss_of(model, batch(1)).backward(inputs=list(model[0].parameters()))
    rows = model[0](batch(2))
    (slope,) = torch.autograd.grad(model[1](rows).square().sum(), rows, create_graph=True)
    slope.square().sum().backward()
    optimizer.step()


def changing_type(model, optimizer):
    loss_of(model, batch(0)).backward()
    model.double()
    loss_of(model, batch(1)).backward()
    optimizer.step()
    model.float()


@pytest.mark.parametrize(
    "loop",
    [
        *(plain, accumulating, never_cleared, several_lookups, backward_twice, clipping),
        *(editing_gradients, scaling, scheduled, with_closure, freezing, other_gradients),
        changing_type,
    ],
)
def test_loops_match_nn_embedding(loop):
    model, dense = twins()
    for net, library in ((model, mh.optim), (dense, torch.optim)):
        groups = [{"params": net[0].parameters(), "lr": 0.3}, {"params": net[1].parameters()}]
        loop(net, library.SGD(groups, lr=0.05))
    assert_twins(model, dense)


def test_a_torch_optimizer_may_take_the_dense_part():
    model, dense = twins()
    tables, rest = mh.split_parameters(model)
    pairs = [
        (model, mh.optim.Adagrad(tables), torch.optim.AdamW(rest)),
        (
            dense,
            torch.optim.Adagrad(dense[0].parameters()),
            torch.optim.AdamW(dense[1].parameters()),
        ),
    ]
    for net, *optimizers in pairs:
        for step in range(3):
            net.zero_grad()
            loss_of(net, batch(step)).backward()
            for optimizer in reversed(optimizers):
                optimizer.step()
    assert_twins(model, dense)


def test_rows_change_in_step_and_small_batches_add_up_to_a_large_one():
    small, large = small_model(), small_model()
    ids = batch(0)
    before = small[0](ids).detach()
    for piece in ids.chunk(4):
        (loss_of(small, piece) / 4).backward()
    assert_identical(small[0].table.get(ids), before)
    assert small[0].weight.grad.shape == (len(ids.unique()), 4)
    loss_of(large, ids).backward()
    mh.optim.Adam([*small.parameters(), *large.parameters()]).step()
    assert_close(small[0].table.get(ids), large[0].table.get(ids))


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("owner", ["model", "optimizer"])
def test_zero_grad_clears_the_pending_ids(owner, set_to_none):
    model = small_model()
    optimizer = mh.optim.Adam(model.parameters())
    loss_of(model, torch.tensor([1])).backward()
    optimizer.step()
    before = model[0].table.get(1)
    for ids in ([], [2]):
        (model if owner == "model" else optimizer).zero_grad(set_to_none)
        if ids:
            loss_of(model, torch.tensor(ids)).backward()
        optimizer.step()
        assert_identical(model[0].table.get(1), before)
    assert len(model[0].weight.grad) == 1


@pytest.mark.parametrize("how", ["eval", "inference_mode", "frozen"])
def test_evaluation_changes_nothing(how):
    model = small_model(entry=mh.CountFilterEntry(2))
    train(model, mh.optim.SGD(model.parameters()), [0])
    before, expected = model.state_dict(), model[0].table.get(ALL_IDS)
    model.train(how != "eval").requires_grad_(how != "frozen")
    with torch.inference_mode(how == "inference_mode"):
        for _ in range(2):
            assert_identical(model[0](ALL_IDS.clone()), expected)
    assert_identical(model.state_dict(), before)


def test_a_gradient_for_the_weights_alone_leaves_the_table_out():
    bag, weights = mh.nn.DynamicEmbeddingBag(4), torch.ones(1, 2, requires_grad=True)
    (grad,) = torch.autograd.grad(bag(torch.tensor([[1, 2]]), None, weights).sum(), weights)
    assert_close(grad[0], bag.table.get([1, 2]).sum(1))
    assert bag.weight.grad is None


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("entry", [None, mh.CountFilterEntry(2), mh.ProbabilityEntry(0.5)])
def test_activation_checkpointing_changes_nothing(reentrant, entry):
    def run(wrap):
        model = small_model(entry=entry)
        optimizer = mh.optim.Adagrad(model.parameters())
        for step in range(3):
            total = torch.ones(32, 1, requires_grad=True)
            # The later lookups admit IDs that the first one read as zeros.
            for ids in (batch(step), batch(step + 9), batch(step)):
                total = wrap(lambda x, ids: (x * model(ids)).tanh(), total, ids)
            total.sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        return model.state_dict()

    expected = run(lambda function, *inputs: function(*inputs))
    assert_close(run(lambda *call: checkpoint(*call, use_reentrant=reentrant)), expected)


def test_compiled_equals_eager_while_the_table_grows():
    eager, model = small_model(), small_model()
    compiled = torch.compile(model, backend="aot_eager")
    optimizers = [mh.optim.Adagrad(net.parameters()) for net in (eager, compiled)]
    for step in range(4):
        for net, optimizer in zip((eager, compiled), optimizers, strict=True):
            optimizer.zero_grad()
            loss_of(net, batch(step, size=500, ids=10**9)).backward()
            optimizer.step()
    assert len(model[0].table) == 2000
    assert_close(model.state_dict(), eager.state_dict())


def test_a_whole_step_compiles_though_it_reads_the_table():
    def step(model, optimizer, ids):
        layer = model[0]
        rows = layer(ids.to(layer.weight.device)).view(-1, layer.embedding_dim)
        (model[1](rows + layer.table.get(ids)).square().sum() / len(layer.table)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()

    models = small_model(), small_model()
    for model, run in zip(models, (step, torch.compile(step, backend="aot_eager")), strict=True):
        optimizer = mh.optim.SGD(model.parameters(), lr=0.5)
        for number in range(3):
            run(model, optimizer, batch(number))
    assert_close(*(model.state_dict() for model in models))


def through_torch_save(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), **options)


@pytest.mark.parametrize(
    "duplicate",
    [
        copy.deepcopy,
        lambda value: pickle.loads(pickle.dumps(value)),
        lambda value: through_torch_save(value, weights_only=False),
    ],
)
def test_copies_are_independent_and_train(duplicate):
    model = small_model(entry=mh.CountFilterEntry(2), max_rows=30, padding_id=3)
    optimizer = mh.optim.Adam(model.parameters())
    train(model, optimizer, range(2))
    before = copy.deepcopy(model.state_dict())
    twin, twins_optimizer = duplicate((model, optimizer))
    train(twin, twins_optimizer, range(2, 5))
    assert_identical(model.state_dict(), before)
    train(model, optimizer, range(2, 5))
    assert_identical(twin.state_dict(), model.state_dict())


def test_tied_layers_share_one_table():
    layer, bag = mh.nn.DynamicEmbedding(4), mh.nn.DynamicEmbeddingBag(4)
    bag.weight = layer.weight
    layer, bag = copy.deepcopy(nn.ModuleList([layer, bag]))
    (layer(torch.tensor([1])) + bag(torch.tensor([[1, 2]]))).sum().backward()
    assert sorted(layer.weight.grad[:, 0].tolist()) == [1, 2]


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_loader_workers_look_rows_up(start_method):
    # This is the one type that NumPy lacks.
    layer = mh.nn.DynamicEmbedding(4, dtype=torch.bfloat16)
    rows = layer(torch.arange(20_001)).detach()
    items = torch.utils.data.DataLoader(
        [torch.arange(20_000), torch.arange(20_000) + 1],
        batch_size=None,
        collate_fn=layer.requires_grad_(False),
        num_workers=1,
        multiprocessing_context=start_method,
        timeout=120,
    )
    assert_identical(list(items), [rows[:-1], rows[1:]])


def test_threads_may_look_up_while_the_table_grows():
    layer, alone = (mh.nn.DynamicEmbedding(4, seed=0) for _ in range(2))
    batches = [batch(step, size=5000, ids=10**6) for step in range(40)]
    with ThreadPoolExecutor(4) as pool:
        assert_identical(list(pool.map(layer, batches)), list(map(alone, batches)))


def test_growth_may_come_between_forward_and_backward_but_removal_may_not():
    layer = mh.nn.DynamicEmbedding(4, init_std=0)
    first, second = layer(torch.tensor([1, 2, 3])), layer(torch.tensor([2]))
    layer(torch.arange(100_000))
    first.backward(torch.tensor([[1.0], [2.0], [3.0]]).expand(3, 4))
    layer.table.remove([1, *range(4, 100_000)])
    with pytest.raises(RuntimeError, match="removed"):
        second.sum().backward()
    # The gradient that was already there follows its IDs to their new rows.
    mh.optim.SGD(layer.parameters(), lr=1).step()
    assert layer.table.get([0, 1, 2, 3])[:, 0].tolist() == [0, 0, -2, -3]


def test_the_weights_gradient_refuses_rows_that_changed():
    bag = mh.nn.DynamicEmbeddingBag(4)
    out = bag(torch.tensor([[1]]), None, torch.ones(1, 1, requires_grad=True))
    bag.table.set(1, torch.ones(4))
    with pytest.raises(RuntimeError, match="rows changed"):
        out.sum().backward()


@pytest.mark.parametrize(
    "misuse",
    [
        lambda model: nn.init.normal_(model[0].weight),
        lambda model: nn.init.xavier_uniform_(model[0].weight),
        lambda model: nn.init.orthogonal_(model[0].weight),
        lambda model: nn.init.zeros_(model[0].weight),
        lambda model: model[0].weight.data.uniform_(),
        lambda model: setattr(model[0].weight, "data", torch.ones(3, 4)),
        lambda model: setattr(model[0], "weight", nn.Parameter(torch.ones(3, 4))),
        lambda model: model[0].weight[0],
        lambda model: torch.ones(4) @ model[0].weight.T,
        lambda model: sum(p.square().sum() for p in model.parameters()),
        lambda model: nn.utils.parameters_to_vector(model.parameters()),
        lambda model: torch.optim.swa_utils.AveragedModel(model).update_parameters(model),
        lambda model: torch.autograd.grad(model(ALL_IDS).sum(), list(model.parameters())),
    ],
)
def test_using_the_parameters_values_raises_with_a_remedy(misuse):
    with pytest.raises((RuntimeError, TypeError), match=r"layer\.table\.set"):
        misuse(small_model())


@pytest.mark.parametrize(
    "make_optimizer",
    [
        lambda model: torch.optim.SGD(model.parameters()),
        lambda model: torch.optim.Adagrad(model.parameters()),
        lambda model: torch.optim.Adam(model.parameters(), fused=True),
        lambda model: torch.optim.Adam(model[1].parameters()),
        lambda model: mh.optim.Adam(model[1].parameters()),
    ],
)
def test_a_table_that_would_go_untrained_raises_by_the_first_step(make_optimizer):
    model = small_model()
    with pytest.raises(RuntimeError, match=r"mh\.optim"):
        train(model, make_optimizer(model), [0])


def test_frozen_tables_and_those_of_earlier_models_are_no_fault():
    earlier = small_model()
    loss_of(earlier, batch(0)).backward()
    model = small_model()
    model[0].requires_grad_(False)
    before = model[1].bias.item()
    train(model, torch.optim.Adam(model.parameters()), range(2))
    assert model[1].bias.item() != before


def test_a_table_left_out_raises_when_the_closure_runs_backward():
    model = small_model()
    optimizer = torch.optim.SGD(model[1].parameters())
    with pytest.raises(RuntimeError, match=r"mh\.optim"):
        optimizer.step(lambda: loss_of(model, batch(0)).backward())


@pytest.mark.filterwarnings("ignore")
def test_lightnings_trainer_fits_and_resumes(tmp_path):
    lightning = pytest.importorskip("lightning")

    class Task(lightning.LightningModule):
        def __init__(self, model, library):
            super().__init__()
            self.model, self.library = model, library

        def training_step(self, ids):
            return loss_of(self.model, ids)

        def validation_step(self, ids):
            self.log("loss", loss_of(self.model, ids))

        def configure_optimizers(self):
            optimizer = self.library.Adagrad(self.parameters(), lr=0.1)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]

    def fit(model, library, epochs, resume=None):
        trainer = lightning.Trainer(
            accelerator="cpu",
            max_epochs=epochs,
            accumulate_grad_batches=2,
            gradient_clip_val=0.5,
            default_root_dir=tmp_path,
            logger=False,
            enable_progress_bar=False,
        )
        loader = torch.utils.data.DataLoader([batch(step) for step in range(4)], batch_size=None)
        trainer.fit(Task(model, library), loader, loader, ckpt_path=resume)
        return trainer.checkpoint_callback.best_model_path

    model, dense = twins()
    fit(dense, torch.optim, 2)
    resumed = small_model(seed=9)
    fit(resumed, mh.optim, 2, resume=fit(model, mh.optim, 1))
    assert_twins(resumed, dense)
