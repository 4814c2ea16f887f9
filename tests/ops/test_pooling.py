import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from ops import reference, support
from ops.support import assert_agree, assert_close, offsets_of, random

import manyhot as mh

MODES = ["sum", "mean", "sqrtn", "max", "first", "last"]
VARIANTS = [(mode, False) for mode in MODES] + [(mode, True) for mode in MODES[:3]]


@support.recorded("pooling")
def test_recorded_runs(case, device):
    inputs, outputs = (support.tensors(case[side], device) for side in ("inputs", "outputs"))
    table = inputs["table"].requires_grad_()
    ragged = mh.Ragged(table[inputs["ids"]], inputs["offsets"])
    out = mh.pool(ragged, weights=inputs.get("weights"), **case["params"])
    out.backward(inputs["grad_output"])
    assert_close(out, outputs["output"])
    assert_close(table.grad, outputs["grad_table"])


@pytest.mark.parametrize(("mode", "weighted"), VARIANTS)
@settings(max_examples=25)
@given(
    lengths=support.row_lengths,
    kind=st.tuples(st.sampled_from([(3,), (2, 2)]), support.float_types)
    | st.tuples(st.sampled_from([(), (70,), (0,)]), st.just(torch.float32)),
    index_type=support.index_types,
    strided=st.booleans(),
)
def test_matches_the_reference(mode, weighted, lengths, kind, index_type, strided, device):
    (trailing, dtype), offsets = kind, offsets_of(lengths, device, index_type)
    values = random((sum(lengths), *trailing), dtype, device, strided)
    weights = [random((sum(lengths),), dtype, device).abs() + 0.5] * weighted
    assert_agree(
        lambda x, w=None: mh.pool(mh.Ragged(x, offsets), mode, weights=w, pad_value=-2),
        lambda x, w=None: reference.pool(x, offsets, mode, w, pad_value=-2),
        values,
        *weights,
    )


@pytest.mark.parametrize(("mode", "weighted"), VARIANTS)
def test_gradcheck(mode, weighted, device):
    offsets = offsets_of([3, 0, 1, 2], device)
    shapes = [(6, 3), (6,)][: 1 + weighted]
    inputs = [random(shape, torch.float64, device).requires_grad_() for shape in shapes]
    assert torch.autograd.gradcheck(
        lambda x, w=None: mh.pool(mh.Ragged(x, offsets), mode, weights=w), inputs
    )


def test_rows_keep_their_arrangement(device):
    ragged = mh.Ragged.from_lists([[[1.0, 2.0], []], [[3.0], [4.0]]]).to(device)
    assert mh.pool(ragged, "sum", weights=ragged).tolist() == [[5, 0], [9, 16]]


@pytest.mark.parametrize("width", [1, 2])
def test_the_first_of_a_tie_gets_the_gradient_in_a_long_row(width, device):
    values = torch.zeros(80, width, device=device)
    values[[35, 36, 70]] = 1
    mh.pool(mh.Ragged(values.requires_grad_(), offsets_of([80], device)), "max").sum().backward()
    assert values.grad.nonzero()[:, 0].tolist() == [35] * width


def test_max_passes_nan_and_minus_infinity(device):
    ragged = mh.Ragged.from_lists([[1, torch.nan, 2], [-torch.inf] * 2]).to(device)
    ragged.values.requires_grad_()
    out = mh.pool(ragged, "max")
    out.sum().backward()
    assert_close(out, torch.tensor([torch.nan, -torch.inf], device=device))
    assert ragged.values.grad.tolist() == [0, 1, 0, 1, 0]


@pytest.mark.parametrize("mode", ["mean", "sqrtn"])
def test_zero_weights_give_zero(mode, device):
    weights = torch.zeros(2, device=device, requires_grad=True)
    out = mh.pool(mh.Ragged.from_lists([[1.0, 2.0]]).to(device), mode, weights=weights)
    out.backward()
    assert (out.tolist(), weights.grad.tolist()) == ([0], [0, 0])


@pytest.mark.parametrize(
    ("error", "changes"),
    [
        (ValueError, {"mode": "median"}),
        (ValueError, {"mode": "max", "weights": torch.ones(2)}),
        (ValueError, {"weights": torch.ones(3)}),
        (ValueError, {"weights": mh.Ragged.from_lists([[1.0, 2.0], []])}),
        (TypeError, {"weights": torch.ones(2).double()}),
        (TypeError, {"ragged": torch.ones(2, 2)}),
        (TypeError, {"ragged": mh.Ragged.from_lists([[1]])}),
        (TypeError, {"pad_value": None}),
    ],
)
def test_bad_input(error, changes, device):
    given = {"ragged": mh.Ragged.from_lists([[1.0], [2.0]]), "mode": "sum", **changes}
    with pytest.raises(error):
        mh.pool(**support.moved(given, device))
