"""A captured step does what the same calls do outside a graph."""

import pytest
import torch
from table.support import assert_identical

import manyhot as mh

pytestmark = pytest.mark.backends("mock", "cuda")


@pytest.fixture
def capture(device):
    """Run a function once, by way of a graph. Returns what replays it, and its result."""

    def run(function):
        if device.type != "cuda":
            from kernels.gpu.mock_device import Graph

            with Graph() as graph:
                return graph.replay, function()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            result = function()
        graph.replay()
        return graph.replay, result

    return run


def stepper(model, optimizer, loss):
    def step():
        loss(model).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def run_steps(step, ids, batches, capture):
    """Two steps as they stand, then replays, and one more step between those."""
    replay = None
    for number, batch in enumerate(batches):
        ids.copy_(batch)
        if number in (0, 1, 4) or capture is None:
            step()
        elif replay is None:
            replay, _ = capture(step)
        else:
            replay()


def batches_of(*shape):
    torch.manual_seed(0)
    return [torch.randint(12, shape) + 5 * number for number in range(6)]


@pytest.mark.parametrize(
    "settings",
    [
        {"entry": mh.CountFilterEntry(2), "padding_id": 11},
        {"entry": mh.ProbabilityEntry(0.5), "dtype": torch.bfloat16},
    ],
    ids=["counted", "drawn"],
)
def test_replays_admit_count_age_and_train(settings, device, capture):
    def run(capture):
        bag = mh.nn.DynamicEmbeddingBag(4, "mean", fields=2, seed=1, device=device, **settings)
        bag.table.reserve(200)
        ids = torch.zeros(3, 2, 3, dtype=torch.int64, device=device)
        scale = torch.nn.Parameter(torch.ones(4, device=device))
        optimizer = mh.optim.Adam([bag.weight, scale], lr=0.1, capturable=True)
        step = stepper(bag, optimizer, lambda bag: (bag(ids) * scale).sin().sum())
        run_steps(step, ids, batches_of(3, 2, 3), capture)
        return bag.state_dict(), optimizer.state_dict()["state"], bag.table.stats()

    assert_identical(run(capture), run(None))


def test_a_collection_with_two_lookups_and_clipping(device, capture):
    def run(capture):
        layer = mh.nn.EmbeddingCollection({"item": 4, "past": "item"}, seed=1, device=device)
        layer.tables["item"].reserve(200)
        ids, offsets = torch.zeros(6, dtype=torch.int64).to(device), torch.tensor([0, 1, 6])
        features = {"item": ids[:2], "past": mh.Ragged(ids, offsets.to(device))}
        optimizer = mh.optim.Adagrad(layer.parameters(), lr=0.1, eps=0.1, capturable=True)

        def step():
            (layer(features)["past"].cos() * layer(features)["item"].exp()).sum().backward()
            torch.nn.utils.clip_grad_norm_(layer.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()

        run_steps(step, ids, batches_of(6), capture)
        return layer.state_dict()

    torch.testing.assert_close(run(capture), run(None))


def test_a_replay_reads_a_rate_that_is_a_tensor(device, capture):
    layer, ids = mh.nn.DynamicEmbedding(1, init_std=0, device=device), torch.arange(2).to(device)
    bias = torch.nn.Parameter(torch.zeros(1, device=device))
    rate = torch.ones((), device=device)
    optimizer = mh.optim.SGD([layer.weight, bias], lr=rate, capturable=True)
    step = stepper(layer, optimizer, lambda layer: (layer(ids).sum() + bias).sum())
    step()
    replay, _ = capture(step)
    rate.fill_(0.25)
    replay()
    assert layer.table.get(0).item() == bias.item() == -2.25


def test_bags_in_a_graph_may_end_before_their_ids(device, capture):
    bag = mh.nn.DynamicEmbeddingBag(2, "mean", device=device)
    ids = mh.Ragged(torch.arange(6).to(device), torch.tensor([0, 2, 6]).to(device))
    bag(ids)
    replay, out = capture(lambda: bag(ids))
    ids.values.add_(10)
    ids.offsets.copy_(torch.tensor([0, 1, 2]))
    replay()
    assert bag.table.ids().tolist() == [*range(6), 10, 11]
    assert torch.equal(out, bag.table.get([10, 11]))


@pytest.mark.parametrize("entry", [None, mh.CountFilterEntry(2)])
def test_a_replay_without_room_makes_the_next_call_raise(entry, device, capture, monkeypatch):
    monkeypatch.setattr("manyhot.table.gpu.storage._PAGE_BYTES", 256)
    layer = mh.nn.DynamicEmbedding(4, entry=entry, seed=1, device=device)
    ids = (torch.arange(120) // 2).to(device)
    layer(ids)
    replay, out = capture(lambda: layer(ids))
    for _ in range(3):
        ids.add_(60)
        replay()
    with pytest.raises(RuntimeError, match="no room"):
        layer(ids)
    assert not out.any()
    assert len(layer.table.ids()) == len(layer.table) < 240

    layer.table.reserve(400)
    layer.table.remove(range(20))
    replay()
    assert torch.equal(out, mh.nn.DynamicEmbedding(4, seed=1, device=device)(ids))
    assert layer.table.contains(ids).all()


@pytest.mark.parametrize("change", ["load", "state"])
def test_a_stale_graph_changes_nothing_and_is_reported(change, device, capture):
    layer, ids = mh.nn.DynamicEmbedding(4, device=device), torch.arange(5).to(device)
    step = stepper(layer, mh.optim.SGD(layer.parameters(), capturable=True), lambda x: x(ids).sum())
    step()
    replay, _ = capture(step)
    if change == "load":
        layer.load_state_dict(layer.state_dict())
    else:
        stepper(layer, mh.optim.Adam(layer.parameters()), lambda x: x(ids).sum())()
    before = layer.state_dict()
    replay()
    with pytest.raises(RuntimeError, match="capture it again"):
        len(layer.table)
    assert_identical(layer.state_dict(), before)


@pytest.mark.parametrize("message", ["capturable", "take a step", "zero_grad", "its step too"])
def test_a_step_that_cannot_be_captured_says_why(message, device, capture):
    layer, ids = mh.nn.DynamicEmbedding(4, device=device), torch.arange(5).to(device)
    optimizer = mh.optim.Adagrad(layer.parameters(), capturable=message != "capturable")
    step = stepper(layer, optimizer, lambda layer: layer(ids).sum())
    layer(ids).sum().backward()
    if message != "zero_grad":
        optimizer.zero_grad()
    if message == "its step too":
        capture(lambda: layer(ids).sum().backward())
    with pytest.raises(RuntimeError, match=message):
        optimizer.step() if message == "its step too" else capture(step)


def test_deltas_shrink_again_after_resuming_from_captured_uncounted_lookups(device, capture):
    layer = mh.nn.DynamicEmbedding(4, device=device)
    layer.table.reserve(100)
    ids = torch.arange(10).to(device)
    optimizer = mh.optim.SGD(layer.parameters(), capturable=True)
    step = stepper(layer, optimizer, lambda x: x(ids, count=False).sum())
    step()
    capture(step)
    resumed = mh.nn.DynamicEmbedding(4)
    resumed.load_state_dict(layer.state_dict())
    step = stepper(resumed, mh.optim.SGD(resumed.parameters()), lambda x: x(torch.tensor(3)).sum())
    step()
    since = resumed.table.step
    step()
    assert resumed.table.changes(since)["ids"].tolist() == [3]
