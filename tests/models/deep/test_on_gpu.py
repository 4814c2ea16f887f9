"""The deep models need nothing but `to(device)`."""

import pytest
import torch

import manyhot as mh
from manyhot.table.cpu.backend import CpuBackend

pytestmark = pytest.mark.backends("mock", "cuda")


@pytest.mark.parametrize(("name", "hashed_weights"), [("DIN", None), ("DCN", 500)])
def test_a_model_trains_as_on_the_cpu(name, hashed_weights, agree):
    def run(device):
        own = {"history": 2, "item": 0} if name == "DIN" else {}
        model = getattr(mh.deep, name)(3, hashed_weights=hashed_weights, init_std=0.1, **own)
        optimizer = mh.optim.SGD(model.to(device).parameters(), lr=0.1)
        lists = [[[7, 99], [1], [8, 7, 9]], [[8], [1], []], [[], [], [9]]]
        ids, values = mh.Ragged.from_lists(lists).to(device), torch.rand(9).to(device)
        for _ in range(2):
            model(ids, values).sigmoid().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        return model.state_dict()

    agree(run)


@pytest.mark.backends("cuda")
def test_the_command_trains_as_on_the_cpu(device, tmp_path):
    from logs import as_json, click_rows, write

    log, losses = write(tmp_path / "log.csv", click_rows()), []
    for name in ("cuda", "cpu"):
        options = "--model", "deepfm", "--device", name, "--out", tmp_path / name
        as_json("train", log, "--label", "click", *options)
        losses.append(as_json("eval", tmp_path / name, log)["log_loss"])
    assert losses[0] == pytest.approx(losses[1], abs=0.01)


@pytest.mark.backends("cuda")
@pytest.mark.parametrize("model", ["deepfm", "dcn"])
def test_captured_steps_learn_what_plain_ones_do(model, device, monkeypatch):
    from manyhot.models.deep import captured

    numbers = torch.randint(300, (3000, 3), generator=torch.Generator().manual_seed(0)).tolist()
    rows = [
        {"user": f"u{a}", "item": f"i{b}" if c % 3 else None, "x": c / 7} for a, b, c in numbers
    ]
    labels, replays, found = [(a + b) % 2 for a, b, _ in numbers], [], []
    learn = captured.CapturedStep.learn
    monkeypatch.setattr(captured.CapturedStep, "learn", lambda *x: replays.append(learn(*x)))
    for wait in (10**9, 2):
        assert not replays
        monkeypatch.setattr(captured, "_STEPS_BEFORE_CAPTURE", wait)
        classifier = mh.Classifier(model=model, device="cuda", epochs=2).fit(rows, labels)
        found.append(classifier.predict_proba(rows))
    assert replays
    assert found[0] == pytest.approx(found[1], abs=1e-4)


def test_partial_fit_leaves_the_tables_on_their_device(monkeypatch):
    copies = []
    on_host = CpuBackend.on_host
    monkeypatch.setattr(CpuBackend, "on_host", lambda x: copies.append(x) or on_host(x))
    rows = [{"user": "a"}, {"user": "b"}]
    model = mh.Classifier(model="fm")
    for _ in range(2):
        model.partial_fit(rows, [0, 1])
    assert not copies
    model.predict(rows)
    model.predict(rows)
    assert len(copies) == 2
