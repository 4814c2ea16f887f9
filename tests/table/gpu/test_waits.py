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


@pytest.mark.parametrize(("ragged", "training"), [(0, 1), (1, 1), (0, 0), (1, 0)])
def test_a_table_waits_once_to_train_and_once_to_check_offsets(
    ragged, training, device, count_waits
):
    settings = {"entry": mh.CountFilterEntry(2), "padding_id": 0, "max_rows": 1000}
    bag = mh.nn.DynamicEmbeddingBag(4, "mean", fields=2, device=device, **settings).train(
        bool(training)
    )
    dense = torch.nn.Linear(4, 1, device=device)
    optimizer = mh.optim.Adam([bag.weight, *dense.parameters()])
    ids, offsets = torch.arange(12, device=device) // 2, torch.arange(5, device=device) * 3

    def step():
        ids.add_(3)
        with torch.set_grad_enabled(bool(training)):
            out = bag(mh.Ragged(ids, offsets, (2, 2)) if ragged else ids.view(2, 2, 3))
        dense(out).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    assert count_waits(step) == ragged + training


@pytest.mark.backends("mock")
def test_known_ids_are_gathered_before_the_wait(device, monkeypatch):
    from kernels.gpu.mock_device import waits

    from manyhot.kernels.gpu import embedding

    gather = embedding.gather
    monkeypatch.setattr(embedding, "gather", lambda *x: gather(*x) or waits.append("gather"))
    layer, ids = mh.nn.DynamicEmbedding(4, device=device), torch.arange(5, device=device)
    orders = []
    for shift in (0, 0, 0, 1):
        waits.clear()
        rows = layer(ids + shift)
        orders.append(" ".join(waits))
    assert orders == ["event gather", "event gather", "gather event", "gather event gather"]
    assert torch.equal(rows, layer.table.get(ids + 1))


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
    assert counts == dict(zip(calls, (2, 2, 4, 2, 0, 2, 0), strict=True))
