"""Strategies, recorded cases and comparisons that the operators' tests share."""

import json
from pathlib import Path

import pytest
import torch
from hypothesis import strategies as st

TOLERANCES = {torch.float16: 2e-3, torch.bfloat16: 2e-2, torch.float32: 2e-5, torch.float64: 1e-12}

too_large_to_interpret = pytest.mark.backends("numba", "cuda")

float_types = st.sampled_from(list(TOLERANCES))
index_types = st.sampled_from([torch.int32, torch.int64])
# Around the lengths of one and two vectors.
row_lengths = st.lists(st.sampled_from([0, 1, 2, 3, 15, 16, 17, 32, 33, 64, 70]), max_size=6)


def offsets_of(lengths, device, dtype=torch.int64):
    return torch.tensor([0, *lengths], device=device).cumsum(0).to(dtype)


def random(shape, dtype, device, strided=False):
    """With `strided`, a view with gaps and its axes in reverse order."""
    if not strided:
        return torch.randn(shape, device=device).to(dtype)
    stored = torch.randn(*shape[::-1], 2, device=device).to(dtype)[..., 1]
    return stored.permute(*reversed(range(len(shape))))


def assert_close(actual, expected, dtype=None):
    """To the precision of `dtype`, on the scale of the largest number."""
    tolerance = TOLERANCES[dtype or actual.dtype]
    scale = max([1.0, *expected[expected.isfinite()].abs().tolist()])
    torch.testing.assert_close(
        actual.double(), expected.double(), rtol=0, atol=tolerance * scale, equal_nan=True
    )


def assert_agree(ours, reference, *inputs):
    """Hold a function's result and gradients to a reference that runs in float64."""
    narrow = [x.detach().requires_grad_() for x in inputs]
    wide = [x.detach().double().requires_grad_() for x in inputs]
    actual, expected = ours(*narrow), reference(*wide)
    assert actual.dtype == inputs[0].dtype
    assert_close(actual, expected)
    grad = torch.randn_like(actual)
    expected_grads = torch.autograd.grad(expected, wide, grad.double(), materialize_grads=True)
    for pair in zip(torch.autograd.grad(actual, narrow, grad), expected_grads, strict=True):
        assert_close(*pair)


def recorded(name):
    """Parametrise a test by the runs of the original operators in tests/vectors."""
    cases = json.loads((Path(__file__).parents[1] / "vectors" / f"{name}.json").read_text())[
        "cases"
    ]
    return pytest.mark.parametrize("case", cases, ids=[case["name"] for case in cases])


def tensors(arrays, device):
    loaded = {}
    for name, array in arrays.items():
        data = [float(x) if isinstance(x, str) else x for x in array["data"]]
        flat = torch.tensor(data, dtype=getattr(torch, array["dtype"]), device=device)
        loaded[name] = flat.reshape(array["shape"])
    return loaded


def moved(arguments, device):
    return {name: x.to(device) if hasattr(x, "to") else x for name, x in arguments.items()}
