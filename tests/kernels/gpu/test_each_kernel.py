"""Each kernel once, against the CPU. `make test-gpu` starts here, to find the worst faults soon."""

import re
from pathlib import Path

import pytest
import torch

import manyhot as mh

pytestmark = pytest.mark.backends("mock", "cuda")
# The last row is long enough to be cut into pieces.
OFFSETS = torch.tensor([0, 3, *[3] * 60, 4, 200])
ROWS, ENTRIES = len(OFFSETS) - 1, 200


def leaf(device, *shape):
    return torch.randn(shape).to(device).requires_grad_()


def with_gradients(out, *inputs):
    return out, torch.autograd.grad(out, inputs, torch.randn(out.shape).to(out.device))


def softmax(device):
    x = leaf(device, ENTRIES, 2)
    return with_gradients(mh.csr_softmax(mh.Ragged(x, OFFSETS.to(device))).values, x)


def attention(device):
    q, k, v = (leaf(device, ROWS, 2, 4) for _ in range(3))
    pattern = mh.Ragged(torch.randint(ROWS, (ENTRIES,)), OFFSETS).to(device)
    return with_gradients(mh.csr_attention(q, k, v, pattern), q, k, v)


def pooling(device):
    x, weights = leaf(device, ENTRIES, 4), leaf(device, ENTRIES)
    rows = mh.Ragged(x, OFFSETS.to(device))
    pooled = mh.pool(rows, "sqrtn", weights=weights) + mh.pool(rows, "max")
    return with_gradients(pooled, x, weights)


def fun_hash(device):
    inputs = values, weight, alpha = leaf(device, 9), leaf(device, 11), leaf(device, 2)
    keys, segments = torch.randint(4, (2, 9)).to(device)
    return with_gradients(
        mh.fun_hash(values, keys, segments, weight, alpha, num_outputs=4), *inputs
    )


def ftrl(device):
    state, indices = torch.rand(4, 5, 4).to(device), torch.tensor([4, 0, 4, 1, 2]).to(device)
    return mh.sparse_apply_ftrl(*state, indices, lr=0.1, l1=0.01)


def table(device):
    bag = mh.nn.DynamicEmbeddingBag(8, "mean", fields=2, max_rows=150, device=device)
    optimizer = mh.optim.RowwiseAdagrad(bag.parameters(), lr=0.1)
    batches = torch.randint(2**40, (2, 20, 2, 3)).to(device)
    for ids in batches:
        bag(ids).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    # One ID fills most of a long bag, and its gradient is added up before the step.
    ids = mh.Ragged((torch.arange(ENTRIES) // 150), torch.tensor([0, 1, ENTRIES]), (1, 2))
    for is_read in (False, True):
        bag(ids.to(device)).square().sum().backward()
        assert not is_read or bag.weight.grad.shape == (3, 8)
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        return bag.eval()(batches[0]), bag.state_dict()


def routing(device):
    from manyhot.kernels.cpu import routing as on_cpu
    from manyhot.kernels.gpu import routing as on_gpu

    fields, ids = torch.randint(3, (50,)).int(), torch.randint(2**62, (50,))
    if device.type != "cpu":
        return on_gpu.find_owners(fields.to(device), ids.to(device), 5)
    owners = torch.empty_like(fields)
    on_cpu.find_owners(fields.numpy(), ids.numpy(), 5, owners.numpy())
    return owners.long()


RUNS = softmax, attention, pooling, fun_hash, ftrl, table, routing


@pytest.mark.parametrize("run", RUNS)
def test_the_device_agrees_with_the_cpu(run, agree):
    agree(run)


@pytest.mark.backends("mock")
def test_these_runs_launch_every_kernel(device, monkeypatch):
    from triton.runtime.interpreter import InterpretedFunction

    launched = set()
    launch = InterpretedFunction.run

    def note_and_launch(kernel, *arguments, **options):
        launched.add(kernel.fn.__name__)
        return launch(kernel, *arguments, **options)

    monkeypatch.setattr(InterpretedFunction, "run", note_and_launch)
    for run in RUNS:
        run(device)
    source = "".join(x.read_text() for x in Path(mh.__file__).parent.glob("kernels/gpu/*.py"))
    # `loop` is the kernel that fusion prints.
    assert launched == {"loop", *re.findall(r"^@kernel.*\ndef (\w+)", source, re.MULTILINE)}
