"""How often each call makes the host wait for the device, as docs/gpu.md lists it."""

import warnings

import pytest
import torch

import manyhot as mh
from manyhot.table.backend import BaggedIds

pytestmark = pytest.mark.backends("mock", "cuda")


@mh.fuse
def scale(x, factor):
    x *= factor


@pytest.fixture
def count_waits(device, monkeypatch):
    def count(call):
        call()
        if device.type != "cuda":
            from kernels.gpu.mock_device import waits

            waits.clear()
            call()
            return len(waits)
        # Torch's debug mode does not report waits for an event.
        events, wait = [], torch.cuda.Event.synchronize
        with warnings.catch_warnings(record=True) as caught, monkeypatch.context() as patch:
            patch.setattr(torch.cuda.Event, "synchronize", lambda x: events.append(wait(x)))
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                call()
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return len(events) + sum("called a synchronizing" in str(x.message) for x in caught)

    return count


def make_step(device, mode, form, *, training=True):
    """A step on new IDs each time, with nothing in it but the table's own work."""
    settings = {"entry": mh.CountFilterEntry(2), "padding_id": 0, "max_rows": 1000}
    bag = mh.nn.DynamicEmbeddingBag(4, mode, fields=2, device=device, **settings).train(training)
    optimizer = mh.optim.Adam(bag.parameters())
    offsets, grad = torch.arange(5, device=device) * 40, torch.ones(2, 2, 4, device=device)
    batches = [torch.arange(160, device=device) // 9 + 3 * number for number in range(4)]
    inputs = iter([mh.Ragged(x, offsets, (2, 2)) if form else x.view(2, 2, 40) for x in batches])

    def step():
        with torch.set_grad_enabled(training):
            out = bag(next(inputs))
        if training:
            out.backward(grad)
            optimizer.step()
            optimizer.zero_grad()

    step()
    return step


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(("mode", "ragged"), [("sum", False), ("mean", True), ("max", False)])
def test_a_step_waits_for_nothing(mode, ragged, training, device, count_waits):
    assert count_waits(make_step(device, mode, ragged, training=training)) == 0


@pytest.mark.backends("mock")
@pytest.mark.parametrize(("training", "most"), [(True, 20), (False, 3)])
@pytest.mark.parametrize(("mode", "ragged"), [("sum", False), ("mean", True)])
def test_a_step_has_few_launches(mode, ragged, training, most, device):
    from kernels.gpu.mock_device import launches

    step = make_step(device, mode, ragged, training=training)
    step()
    launches.clear()
    step()
    assert len(launches) <= most, launches


def test_a_table_grows_without_waiting(device, count_waits, monkeypatch):
    monkeypatch.setattr("manyhot.table.gpu.storage._PAGE_BYTES", 256)
    layer = mh.nn.DynamicEmbedding(2, device=device)
    batches, sizes = iter(torch.arange(600, device=device).split(300)), []
    assert count_waits(lambda: (layer(next(batches)), sizes.append(layer.table.nbytes))) == 0
    assert sizes[1] > sizes[0] and len(layer.table) == 600


def test_offsets_are_checked_again_once_they_change(device):
    bag = mh.nn.DynamicEmbeddingBag(4, device=device)
    ids = mh.Ragged(torch.arange(4, device=device), torch.tensor([0, 1, 4]).to(device))
    bag(ids)
    with pytest.raises(ValueError, match="end at 3"):
        bag(mh.Ragged(ids.values[:3], ids.offsets))
    ids.offsets[1:2].add_(9)
    with pytest.raises(ValueError, match="fall"):
        bag(ids)


@pytest.mark.parametrize("mode", ["mean", "max"])
def test_offsets_that_change_unnoticed_lead_nowhere_out_of_bounds(mode, device):
    bag = mh.nn.DynamicEmbeddingBag(2, mode, device=device)
    offsets = (torch.arange(41) * 4).to(device)
    ids = mh.Ragged(torch.arange(160, device=device) % 3, offsets)
    bag(ids)
    torch.manual_seed(0)
    for most in (200, 2**62):
        offsets.data.copy_(torch.randint(-most, most, (41,)))
        out = bag(ids)
        out.sum().backward()
        assert out.isfinite().all() and len(bag.table) == 3


def test_sorting_ids_by_owner_waits_once(device, count_waits):
    backend = mh.nn.DynamicEmbedding(4, device=device).table.store.backend
    bagged = BaggedIds(torch.arange(12, device=device) // 2, (12,), 12, 1, length=1)
    assert count_waits(lambda: backend.start_lookup(bagged, 0).keys_by_owner(3)) == 1


def test_operators_wait_only_to_check_their_indices(device, count_waits):
    x = torch.ones(3, 1, 4, device=device, requires_grad=True)
    indices, offsets = torch.arange(3, device=device), torch.tensor([0, 1, 1, 3]).to(device)
    state, layer = torch.ones(4, 3, device=device), mh.nn.FunHashLinear(4, 9, device=device)
    calls = {
        "softmax": lambda: mh.csr_softmax(mh.Ragged(x, offsets)).values.sum().backward(),
        "pool": lambda: mh.pool(mh.Ragged(x, offsets), "mean").sum().backward(),
        "attention": lambda: (
            mh.csr_attention(x, x, x, mh.Ragged(indices, offsets)).sum().backward()
        ),
        "fun_hash": lambda: layer(mh.Ragged(indices, offsets)).sum().backward(),
        "dense fun_hash": lambda: layer(x).sum().backward(),
        "ftrl": lambda: mh.sparse_apply_ftrl(*state, indices, lr=1),
        "fuse": lambda: scale(state, 2),
    }
    counts = {name: count_waits(call) for name, call in calls.items()}
    assert counts == dict(zip(calls, (0, 0, 2, 0, 0, 2, 0), strict=True))
