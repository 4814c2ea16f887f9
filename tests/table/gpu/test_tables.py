"""A table on a device does what one on the CPU does."""

import copy
import io
import itertools
import math

import pytest
import torch
from table.support import OPTIMIZERS, assert_identical
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import manyhot as mh

pytestmark = pytest.mark.backends("mock", "cuda")
MODES = ("sum", "mean", "sqrtn", "max", "first", "last")
EDGES = torch.tensor([0, -1, -2, -(2**63), 2**63 - 1, 2**32, 2**53 + 1])
CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def small_pages(device, monkeypatch):
    monkeypatch.setattr("manyhot.table.gpu.storage._PAGE_BYTES", 8192)
    monkeypatch.setattr("manyhot.table.gpu.table._BYTES_PER_PIECE", 2**15)


def skewed(*shape, ids=300):
    return (torch.rand(shape) ** 3 * ids).long() * (2**40 + 1)


def step(layer, optimizer, *inputs):
    out = layer(*inputs)
    out.backward(torch.randn(out.shape, dtype=out.dtype).to(out.device))
    optimizer.step()
    optimizer.zero_grad()
    return out.detach()


def contents(layer, optimizer):
    return layer.state_dict(), optimizer.state_dict()["state"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("entry", [None, mh.CountFilterEntry(3), mh.ProbabilityEntry(0.3)])
def test_the_same_ids_enter_with_the_same_rows(entry, dtype, agree):
    def run(device):
        settings = {"entry": entry, "seed": 2**64 - 5, "init_std": 0.3, "padding_id": -2}
        layer = mh.nn.DynamicEmbedding(5, fields=2, dtype=dtype, device=device, **settings)
        batches = [skewed(n, 2) for n in (9, 400, 0, 150)] + [EDGES[:, None].repeat(4, 2)]
        rows = [layer(ids.to(device)) for ids in batches]
        assert rows[0].device == layer.weight.device == layer.table.ids().device == device
        return rows, layer.state_dict(), layer.table.waiting

    agree(run, exactly=True)


@pytest.mark.parametrize(
    ("mode", "weighted", "padding_id"),
    [(mode, False, 0) for mode in MODES]
    + [(mode, True, 0) for mode in MODES[:3]]
    + [("mean", False, None)],
)
def test_bags_and_their_gradients(mode, weighted, padding_id, agree):
    def run(device):
        settings = {"entry": mh.CountFilterEntry(2), "padding_id": padding_id, "init_std": 1}
        bag = mh.nn.DynamicEmbeddingBag(5, mode, fields=2, device=device, **settings)
        bag.table.set([7], [[torch.nan, torch.inf, 0, 0, 0]])
        lists = [skewed(n, ids=40).tolist() for n in (3, 0, 1, 150, 2, 5, *[1] * 40)]
        ids = mh.Ragged.from_lists([*lists, [0, 0], [0], [7, 7] * (mode == "max"), [9]])
        weights = (torch.rand(len(ids.values)) + 0.5).to(device).requires_grad_()
        inputs = ids.reshape(-1, 2).to(device), None, weights if weighted else None
        out = step(bag, mh.optim.SGD(bag.parameters(), lr=1), *inputs)
        with torch.no_grad():
            return out, weights.grad, bag.eval()(*inputs), bag.state_dict()

    agree(run)


def test_every_form_of_input(agree):
    def run(device):
        bag = mh.nn.DynamicEmbeddingBag(131, "mean", device=device)
        layer, ids = mh.nn.DynamicEmbedding(131, device=device), skewed(4, 3).to(device)
        offsets = torch.tensor([0, 0, 5, 12], dtype=torch.int32).to(device)
        results = [bag(ids.T), bag(ids.flatten(), offsets), bag(ids[:0]), bag(ids[:, :0])]
        results += [layer(ids.int()).relu_(), layer(ids.view(torch.uint64)), layer(ids[0, 0])]
        results.append(layer(mh.Ragged(ids.flatten(), offsets)).values)
        sum(x.square().sum() for x in results).backward()
        mh.optim.SGD([bag.weight, layer.weight], lr=1).step()
        return results, bag.state_dict(), layer.state_dict()

    agree(run)


@pytest.mark.parametrize("dim", [1, 16])
@pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_optimizers_with_eviction(make, dim, agree):
    def run(device):
        settings = {"entry": mh.CountFilterEntry(2), "max_rows": 30}
        layer = mh.nn.DynamicEmbedding(dim, fields=2, device=device, **settings)
        optimizer = make(layer.parameters())
        rows = [step(layer, optimizer, skewed(n, 2).to(device)) for n in (0, 2, 100, 100)]
        assert 27 <= len(layer.table) <= 30
        return rows, contents(layer, optimizer)

    agree(run)


@pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_dense_parameters(make, agree):
    def run(device):
        shapes = (), (2500,), (3, 2, 5), (0, 4)
        starts = [*map(torch.randn, shapes), torch.randn(5, 3).T, torch.ones(3).half()]
        parameters = [nn.Parameter(x.to(device)) for x in starts]
        optimizer = make(parameters)
        for _ in range(2):
            for x in parameters:
                x.grad = torch.randn(x.shape).to(device, x.dtype)
            optimizer.step()
        return parameters[:-1], parameters[-1].round(decimals=1), optimizer.state_dict()["state"]

    agree(run)


@pytest.mark.backends("triton", "cuda")
def test_sparse_gradients(agree):
    def run(device):
        layer = nn.Embedding.from_pretrained(torch.randn(9, 4), freeze=False, sparse=True)
        optimizer = mh.optim.Adam(layer.to(device).parameters(), lr=0.1)
        for size in (1, 6):
            step(layer, optimizer, torch.randint(9, (size,)).to(device))
        return contents(layer, optimizer)

    agree(run)


@pytest.mark.parametrize("dim", [3, 1030])
def test_sums_of_ids_that_occur_any_number_of_times(dim, device):
    """The counts lie on both sides of each length at which a sum is cut differently."""
    counts = torch.tensor([1, 8, 9, 127, 128, 129, 2, 255, 256, 257, 130, 130])[
        : 12 if dim < 9 else 6
    ]
    ids = torch.arange(len(counts)).repeat_interleave(counts)
    for order in (torch.arange(len(ids)), torch.randperm(len(ids))):
        layer = mh.nn.DynamicEmbedding(dim, init_std=0, padding_id=1, device=device)
        grad = torch.randint(-9, 9, (len(ids), dim)).float()
        layer(ids[order].to(device)).backward(grad.to(device))
        mh.optim.SGD(layer.parameters(), lr=1).step()
        expected = -torch.zeros(len(counts), dim).index_add_(0, ids[order], grad)
        expected[1] = 0
        assert torch.equal(layer.table.get(range(len(counts))).cpu(), expected)


@pytest.mark.parametrize("mode", MODES[:3])
def test_bags_too_long_for_one_thread(mode, agree, monkeypatch):
    monkeypatch.setattr("manyhot.kernels.gpu.embedding.LONGEST_BAG", 2)

    def run(device):
        bag = mh.nn.DynamicEmbeddingBag(3, mode, padding_id=0, init_std=1, device=device)
        optimizer, ids = mh.optim.SGD(bag.parameters(), lr=1), skewed(4, 5, ids=9).to(device)
        weights = (torch.rand(4, 5) + 0.5).to(device).requires_grad_()
        rows = step(bag, optimizer, ids), step(bag, optimizer, ids, None, weights)
        return rows, weights.grad, bag.state_dict()

    agree(run)


def test_a_gradient_that_changes_before_the_step_is_refused(device):
    layer, grad = mh.nn.DynamicEmbedding(2, device=device), torch.ones(7, 2, device=device)
    layer(EDGES.to(device)).backward(grad)
    grad.zero_()
    with pytest.raises(RuntimeError, match="changed in place"):
        mh.optim.SGD(layer.parameters()).step()


@pytest.mark.parametrize("launched", [0, 1, 2])
def test_an_interrupted_lookup_leaves_the_table_whole(launched, device, monkeypatch):
    from manyhot.kernels.gpu import index

    layer, twin = (mh.nn.DynamicEmbedding(2, seed=1, device=device) for _ in range(2))
    run, calls = index.run, itertools.count()

    def interrupted(*arguments, **options):
        number = next(calls)
        if (number, launched) != (0, 0):
            run(*arguments, **options)
        if number == max(launched - 1, 0):
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(index, "run", interrupted)
        layer(EDGES.to(device))
    assert len(layer.table) == (len(EDGES) if launched else 0)
    assert torch.equal(layer(EDGES.to(device)), twin(EDGES.to(device)))
    assert len(layer.table) == len(EDGES)


@pytest.mark.parametrize("seed", range(3))
def test_removals_in_place_leave_every_other_id_to_be_found(seed, device, backend):
    torch.manual_seed(seed)
    size = 300_000 if backend == "cuda" else 150
    table, ids = mh.nn.DynamicEmbedding(1, device=device).table, torch.randperm(size)
    table.reserve(1)
    # In small lots, the index fills up to its limit.
    for lot in ids.split(size // 5):
        table.set(lot, lot[:, None].float())
    slots = table.store.core._slots
    for gone in ids.split([size // 10, size // 2, size - size // 10 - size // 2]):
        ids = ids[len(gone) :]
        assert table.remove(torch.cat([gone, gone[:3]])) == len(gone)
        assert not table.contains(gone).any() and table.contains(ids).all()
        assert torch.equal(table.get(ids).cpu(), ids[:, None].float())
    assert table.store.core._slots is slots and not slots.any()


@pytest.mark.parametrize("deviations", [5, -1])
def test_eviction_is_exact_whatever_its_sample_says(deviations, agree, monkeypatch):
    monkeypatch.setattr("manyhot.table.gpu.eviction._SAMPLED_SLOTS", 300)
    monkeypatch.setattr("manyhot.table.gpu.eviction._DEVIATIONS", deviations)

    def run(device):
        layer = mh.nn.DynamicEmbedding(1, fields=2, max_rows=150, device=device)
        optimizer = mh.optim.SGD(layer.parameters(), lr=0)
        for _ in range(3):
            step(layer, optimizer, skewed(120, 2, ids=999).to(device))
        return layer.state_dict(), layer.table.stats()

    agree(run, exactly=True)


@pytest.mark.parametrize("device_rows", [0, 128])
def test_rows_in_the_hosts_memory_train_alike(device_rows, agree):
    def run(device):
        layer = mh.nn.DynamicEmbedding(8, max_rows=200, device_rows=device_rows, device=device)
        optimizer = mh.optim.Adagrad(layer.parameters())
        rows = [step(layer, optimizer, skewed(250, ids=999).to(device)) for _ in range(3)]
        if device != CPU:
            on_device = [x for x in layer.table.store.core.pages._blocks if not x.is_cpu]
            assert sum(map(len, on_device)) == device_rows
        return rows, contents(layer, optimizer)

    agree(run)


@pytest.mark.parametrize("event", ["evict", "load"])
def test_the_most_frequent_rows_move_to_the_device(event, device):
    layer = mh.nn.DynamicEmbedding(32, device_rows=64, device=device)
    ids = torch.arange(200).to(device)
    rows = layer(ids)
    layer(ids[136:])
    if event == "evict":
        layer.table.remove(0)
    else:
        layer.load_state_dict(layer.state_dict())
    numbers = layer.table.store.find(torch.zeros_like(ids, dtype=torch.int32), ids)
    assert numbers[136:].max() == 63
    assert torch.equal(layer.table.get(ids[1:]), rows[1:])


def test_the_tables_methods(agree):
    def run(device):
        layer = mh.nn.DynamicEmbedding(3, fields=2, entry=mh.CountFilterEntry(2), padding_id=5)
        table, optimizer = layer.to(device).table, mh.optim.Adagrad(layer.parameters(), lr=1)
        for _ in range(2):
            step(layer, optimizer, skewed(300, 2).to(device))
        table.counting = False
        step(layer, optimizer, skewed(50, 2).to(device))
        with torch.inference_mode():
            table.set(torch.arange(900) % 700, torch.randn(900, 3), field=1)
        table.set(EDGES.to(device), torch.randn(7, 3).to(device))
        gone = [table.remove(skewed(99), 1), table.remove([]), table.remove([77])]
        gone += [table.evict(idle_steps=2), table.evict(min_count=1), table.evict(min_count=0)]
        asked = skewed(2, 20)
        answers = table.get(asked.to(device), 1), table.contains(asked.numpy()), table.get(0)
        assert all(x.device == device for x in answers)
        before = contents(layer, optimizer), table.ids(1), table.nbytes
        table.evict(min_count=2**70)
        assert table.nbytes < before[2]
        return gone, answers, before[:2], len(table), table.waiting

    agree(run)


def test_accumulating_clipping_and_removing_before_a_step(agree):
    def run(device):
        model = nn.Sequential(mh.nn.DynamicEmbedding(4, fields=2), nn.Linear(4, 1)).to(device)
        optimizer, norms = mh.optim.Adam(model.parameters(), lr=0.1), []
        for _ in range(2):
            for _ in range(3):
                model(skewed(20, 2).to(device)).square().sum().backward()
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.01))
            model[0].table.remove([0])
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
        optimizer.step()
        return norms, contents(model, optimizer)

    agree(run)


@pytest.mark.parametrize("reentrant", [True, False])
def test_activation_checkpointing(reentrant, agree):
    def run(device):
        layer = mh.nn.DynamicEmbedding(4, entry=mh.CountFilterEntry(2), init_std=1, device=device)
        total, options = torch.ones(20, 4).to(device).requires_grad_(), {"use_reentrant": reentrant}
        for ids in skewed(3, 20, ids=50).to(device):
            total = checkpoint(
                lambda x, ids: x * layer(ids) + x, total, ids, preserve_rng_state=False, **options
            )
        total.sum().backward()
        mh.optim.SGD(layer.parameters(), lr=1).step()
        return layer.state_dict()

    agree(run)


def test_a_table_moves_with_its_state_and_its_gradient(device, on_cpu):
    def run(places):
        torch.manual_seed(0)
        layer = mh.nn.DynamicEmbedding(4, entry=mh.CountFilterEntry(2))
        # On the way to the mock device, torch replaces a dense parameter with a new one.
        model = layer if device.type == "mock" else nn.Sequential(layer, nn.Linear(4, 1))
        optimizer = mh.optim.Adagrad(model.parameters(), lr=0.1, initial_accumulator_value=2)
        for where, dtype in zip(places, itertools.cycle([torch.float64, torch.float32])):
            model(skewed(300).to(layer.weight.device)).square().mean().backward()
            move = on_cpu if where is None else lambda f, *x: f(*x)
            move(model.to, where or CPU, dtype)
            assert layer.weight.grad.device == layer.weight.device == (where or CPU)
            optimizer.step()
            optimizer.zero_grad()
        return contents(model, optimizer)

    expected = on_cpu(run, [None] * 4)
    assert_close(run([device, device, None, device]), expected, check_device=False)


@pytest.mark.parametrize("route", ["checkpoint", "state_dict"])
def test_saved_models_cross_devices(route, device, on_cpu, tmp_path):
    def build(where):
        layer = mh.nn.DynamicEmbedding(4, entry=mh.CountFilterEntry(2), device=where)
        return layer, mh.optim.Adam(layer.parameters())

    chain = [build(device), on_cpu(build, CPU), build(device)]
    for source, target in itertools.pairwise(chain):
        step(*source, skewed(400).to(source[0].weight.device))
        if route == "checkpoint":
            mh.save(tmp_path, *source)
            mh.load(tmp_path, *target)
        else:
            for new, old in zip(target, source, strict=True):
                new.load_state_dict(old.state_dict())
        assert_identical(contents(*target), contents(*source))
    assert chain[2][0].table.device == device


@pytest.mark.backends("triton", "cuda")
def test_copies_stay_on_the_device_unless_mapped(device):
    layer, ids, file = mh.nn.DynamicEmbedding(4, device=device), EDGES.to(device), io.BytesIO()
    rows = layer(ids)
    assert_identical(copy.deepcopy(layer).table.get(ids), rows)
    torch.save(layer, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), "cpu", weights_only=False)
    assert_identical(loaded.table.get(EDGES), rows.cpu())


def test_counts_stop_at_their_limit(agree):
    def run(device):
        layer = mh.nn.DynamicEmbedding(2, max_rows=2, device=device)
        layer(torch.arange(3).to(device))
        late = {"table.step": torch.tensor(2**31 + 5), "table.lookups": torch.tensor(2**40)}
        counts = {"table.counts": torch.tensor([2**32 - 2, 2**31, 9])}
        layer.load_state_dict(layer.state_dict() | late | counts)
        layer(torch.tensor([0, 0, 0, 1]).to(device))
        before = layer.state_dict()
        mh.optim.SGD(layer.parameters()).step()
        return before, layer.state_dict()

    agree(run, exactly=True)


@pytest.mark.parametrize("offsets", [[0, 4, 2], [0, 7], [1, 2], [0, 2**63 - 1, -(2**63) + 9]])
def test_bad_offsets_change_nothing(offsets, device):
    bag = mh.nn.DynamicEmbeddingBag(4, device=device)
    with pytest.raises(ValueError, match="offsets must start at 0"):
        bag(torch.arange(6).to(device), torch.tensor(offsets).to(device))
    assert len(bag.table) == 0


def test_input_on_another_device_is_refused(device):
    bag, ids = mh.nn.DynamicEmbeddingBag(4, device=device), torch.ones(1, 2).long()
    for inputs in [(ids,), (ids.to(device), None, ids / 2), (ids[0].to(device), ids[0] * 0)]:
        with pytest.raises(ValueError, match="are on cpu"):
            bag(*inputs)


def test_misuse_raises_as_on_the_cpu(device):
    model = nn.Sequential(mh.nn.DynamicEmbedding(4), nn.Linear(4, 1)).to(device)
    losses = [model(EDGES.to(device)).sum() for _ in range(2)]
    losses[0].backward()
    with pytest.raises(RuntimeError, match="no optimizer holds it"):
        torch.optim.SGD(model[1].parameters()).step()
    model.zero_grad()
    model[0].table.remove([0])
    with pytest.raises(RuntimeError, match="removed"):
        losses[1].backward()


def test_concurrent_inserts(device, backend, on_cpu):
    """New, repeated and patterned IDs race for slots, through growth and eviction.

    Only a GPU runs programs at the same time. The interpreter checks this test, on fewer IDs.
    """
    size, rounds = (400_000, 12) if backend == "cuda" else (400, 3)

    def run(where):
        torch.manual_seed(0)
        settings = {"entry": mh.CountFilterEntry(2), "max_rows": 2 * size, "seed": 1}
        layer = mh.nn.DynamicEmbedding(2, fields=2, device=where, **settings)
        optimizer, sums = mh.optim.SGD(layer.parameters(), lr=1), []
        for number in range(rounds):
            fresh = (torch.arange(size) + number * size // 2) << (0, 3, 32)[number % 3]
            ids = torch.cat([fresh, fresh[::2], skewed(size, ids=size), EDGES.repeat(size // 50)])
            rows = layer(ids[torch.randperm(len(ids)), None].expand(-1, 2).to(where))
            sums.append(rows.detach().view(torch.int32).sum().cpu())
            # Whole numbers add up alike in any order.
            rows.sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        return sums, layer.state_dict()

    assert_identical(run(device), on_cpu(run, CPU))


def test_training_repeats_bit_for_bit(device, backend, request):
    size = 9000 if backend == "cuda" else 5
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    torch.use_deterministic_algorithms(True)

    def run():
        torch.manual_seed(0)
        settings = {"entry": mh.ProbabilityEntry(0.5), "max_rows": 6 * size, "device": device}
        bag = mh.nn.DynamicEmbeddingBag(16, "mean", fields=2, **settings)
        optimizer = mh.optim.Adam(bag.parameters())
        for _ in range(2):
            for _ in range(2):
                bag(skewed(size, 2, 10, ids=100 * size).to(device)).sin().sum().backward()
            assert nn.utils.clip_grad_norm_(bag.parameters(), 1) < math.inf
            optimizer.step()
            optimizer.zero_grad()
        return contents(bag, optimizer)

    assert_identical(run(), run())


@pytest.mark.backends("mock")
def test_memory_that_is_dropped_outlasts_the_work_queued_on_it(device):
    from kernels.gpu.mock_device import recorded

    def addresses():
        return {x.data_ptr() for x in (core._slots, core.pages._page_places, *core.pages._blocks)}

    layer = mh.nn.DynamicEmbedding(4, device=device)
    layer(EDGES.to(device))
    core, optimizer = layer.table.store.core, mh.optim.Adagrad(layer.parameters())
    ids = torch.arange(900).to(device)
    grow, add_state = lambda: layer(ids).sum().backward(), optimizer.step
    for change in (grow, add_state, lambda: layer.table.remove(ids[9:])):
        before = addresses()
        recorded.clear()
        change()
        assert set() < before - addresses() <= set(recorded), change


@pytest.mark.backends("mock")
def test_rocm_is_refused(device, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    with pytest.raises(ValueError, match="ROCm"):
        mh.nn.DynamicEmbedding(4, device=device)
