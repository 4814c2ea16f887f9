import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from ops import reference, support
from ops.support import assert_close, random

import manyhot as mh

STATE = ("var", "accum", "linear")


@support.recorded("ftrl")
def test_recorded_runs(case, device):
    inputs, outputs = (support.tensors(case[side], device) for side in ("inputs", "outputs"))
    state = [inputs[name] for name in STATE]
    for grad, indices in zip(inputs["grad"], inputs["indices"], strict=True):
        mh.sparse_apply_ftrl(*state, grad, indices, **case["params"])
    for name, actual in zip(STATE, state, strict=True):
        assert_close(actual, outputs.get(f"{name}_float64", outputs[name]))


@pytest.mark.parametrize(
    ("dtype", "expected"), [(torch.float32, 0.291479), (torch.float16, 0.29150390625)]
)
def test_all_ones(dtype, expected, device):
    *state, grad = torch.ones(4, 3, 3, 3, dtype=dtype, device=device)
    indices = torch.tensor([0, 2], device=device)
    returned = mh.sparse_apply_ftrl(*state, grad[:2], indices, lr=0.001)
    assert all(new is old for new, old in zip(returned, state, strict=True))
    assert state[0][indices].unique().tolist() == pytest.approx([expected], abs=1e-6)
    assert all((x[1] == 1).all() for x in state)


@pytest.mark.parametrize(
    ("trailing", "dtype", "strided", "options"),
    [
        ((), torch.float32, True, {}),
        ((), torch.float16, False, {}),
        ((3,), torch.bfloat16, False, {}),
        ((37,), torch.float32, False, {"lr_power": -0.3, "l2_shrinkage": 0.2}),
        ((2, 1, 3), torch.float64, True, {"lr_power": 0}),
        ((0,), torch.float32, False, {}),
    ],
)
@given(
    indices=st.lists(st.integers(0, 49), max_size=40).filter(lambda x: len(set(x)) != 1),
    index_type=support.index_types,
    l1=st.sampled_from([0, 0.7]),
    l2=st.sampled_from([0, 1]),
    beta=st.sampled_from([0, 0.5]),
)
def test_matches_the_reference(
    trailing, dtype, strided, options, indices, index_type, l1, l2, beta, device
):
    var, accum, linear = (random((50, *trailing), dtype, device, strided) for _ in STATE)
    given = var, accum.abs_().add_(0.1), linear, random((len(indices), *trailing), dtype, device)
    indices = torch.tensor(indices, dtype=index_type, device=device)
    options = {"lr": 0.3, "l1": l1, "l2": l2, "beta": beta, **options}
    expected = reference.sparse_apply_ftrl(*(x.double() for x in given), indices, **options)
    for pair in zip(mh.sparse_apply_ftrl(*given, indices, **options), expected, strict=True):
        assert_close(*pair)


@pytest.mark.parametrize("rows", [2, 100_000])
def test_repeats_of_one_index_are_summed(rows, device):
    state = torch.zeros(3, rows, device=device)
    grad, indices = torch.ones(3, device=device), torch.ones(3, dtype=torch.int64, device=device)
    mh.sparse_apply_ftrl(*state, grad, indices, lr=1)
    assert state[:, :2].tolist() == [[0, -1], [0, 9], [0, 3]]


def test_float32_state_does_not_stall_beside_half_weights(device):
    var, grad = torch.ones(2, 2, dtype=torch.float16, device=device)
    accum, linear = torch.full((2, 2), 2048.0, device=device)
    mh.sparse_apply_ftrl(var, accum, linear, grad, torch.arange(2, device=device), lr=1)
    assert accum.tolist() == [2049, 2049]


def test_a_nan_gradient_shows_in_the_weight(device):
    state, grad = torch.ones(3, 2, device=device), torch.tensor([torch.nan, 0], device=device)
    mh.sparse_apply_ftrl(*state, grad, torch.arange(2, device=device), lr=1, l1=5)
    assert state[0].isnan().tolist() == [True, False]


def test_autograd_notices_the_update(device):
    var, accum, linear = (torch.ones(2, device=device) for _ in STATE)
    loss = var.requires_grad_().square().sum()
    arguments = var, accum, linear, torch.ones(2, device=device), torch.arange(2, device=device)
    with pytest.raises(ValueError, match="no_grad"):
        mh.sparse_apply_ftrl(*arguments, lr=1)
    with torch.no_grad():
        mh.sparse_apply_ftrl(*arguments, lr=1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    ("error", "changes"),
    [
        (IndexError, {"indices": torch.tensor([0, 3])}),
        (IndexError, {"indices": torch.tensor([0, -1])}),
        (TypeError, {"indices": torch.tensor([0.0, 1.0])}),
        (TypeError, {"indices": [0, 1]}),
        (ValueError, {"indices": torch.tensor([[0, 1]])}),
        (ValueError, {"grad": torch.ones(2, 1)}),
        (ValueError, {"grad": torch.ones(3, 2)}),
        (TypeError, {"grad": torch.ones(2, 2).double()}),
        (ValueError, {"linear": torch.ones(2, 2)}),
        (TypeError, {"accum": torch.ones(3, 2).half()}),
        (TypeError, {"lr": "0.1"}),
        (TypeError, {"l1": True}),
        *((ValueError, {"lr": value}) for value in (0, -1, torch.nan, torch.inf)),
        *((ValueError, {name: -1}) for name in ("l1", "l2", "l2_shrinkage", "beta")),
        (ValueError, {"lr_power": 0.5}),
    ],
)
def test_bad_input_writes_nothing(error, changes, device):
    given = {name: torch.ones(3, 2) for name in STATE}
    given |= {"grad": torch.ones(2, 2), "indices": torch.tensor([0, 1]), "lr": 0.1, **changes}
    given = support.moved(given, device)
    with pytest.raises(error):
        mh.sparse_apply_ftrl(**given)
    assert all((given[name] == 1).all() for name in STATE)


def test_state_that_shares_memory_is_refused(device):
    x, y, grad = torch.ones(3, 4, device=device)
    indices = torch.arange(2, device=device)
    for state in ((x, x, y), (x[:3], x[1:], y[:3]), (x, y, grad[3].expand(4))):
        with pytest.raises(ValueError, match=r"share memory|overlaps"):
            mh.sparse_apply_ftrl(*state, grad[:2], indices, lr=1)
