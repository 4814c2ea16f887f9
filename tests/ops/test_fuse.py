import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from ops.support import TOLERANCES, assert_close, random

import manyhot as mh

SHAPES = [(64, 327), (64, 1), (1, 1023), (4, 3)]
SLICES = [np.s_[0], np.s_[-1], np.s_[:-1], np.s_[:, 0], np.s_[:, 0:1], np.s_[-1, 0:]]


@mh.fuse
def blend(out, a, b, t=0.25):
    out[:] = a * t + b * (1 - t)


@mh.fuse
def assign(out, value):
    out[:] = value


@mh.fuse
def normalise(out, scale, x):
    centred = x - x.mean(axis=-1, keepdims=True)
    scale += (centred**2).sum(axis=-1, keepdims=True)
    out[:] = centred / np.sqrt(scale * scale + 1)


def check(fused, tensors, pick=lambda *x: x, dtype=None):
    """Run on the views that `pick` makes, and the plain function on NumPy's views of copies."""
    arrays = [x.double().numpy(force=True).copy() for x in tensors]
    with np.errstate(all="ignore"):
        fused.__wrapped__(*pick(*arrays))
    fused(*pick(*tensors))
    for tensor, array in zip(tensors, arrays, strict=True):
        assert_close(tensor.cpu(), torch.from_numpy(array), dtype)


def randoms(device, *shapes, dtype=torch.float32):
    return [random(shape, dtype, device) for shape in shapes]


@mh.fuse
def every_operation(a, b, c, d, e, f, g, h, x, y):
    a[:] = (x + y) * (x - y) / (y * y + 1) - 2 / (abs(x) + 1)
    b[:] = abs(x) ** y.clip(0, 2) + 2**x + x**2 + x**3 + (x * x + 1) ** -0.5 + (y * y + 1) ** -1
    c[:] = (x < y) + 2 * (x <= 0) + 4 * (x > y) + 8 * (y >= 0) + 16 * (x == x) + 32 * (x != y)
    d[:] = np.sqrt(abs(x)) + np.exp(-x) + np.log(abs(y) + 0.1) + abs(y) ** 0.5
    e[:] = np.sign(x) + np.where(x > y, x, 3)
    f[:] = np.minimum(x, y) - 2 * np.maximum(x, 0.5)
    g[:] = np.clip(x, -0.5, 0.25) + np.clip(y, None, 0) + np.square(x)
    h[:] = ((x > 0) & (y > 0) | ~(x > -1)) + (y < 0)


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_every_operation(dtype, device):
    for shape in SHAPES:
        check(every_operation, randoms(device, *[shape] * 10, dtype=dtype))


def test_torch_spelling(device):
    def rule(out, x, mask):
        y = torch.where(mask, x.abs().sqrt(), torch.exp(x)).clamp(min=0.5) + x.where(mask, 2)
        out[:] = torch.maximum(y, x.sign()) - torch.log(y).mean(dim=-1, keepdim=True)
        mask &= torch.clamp(x, max=1).pow(2) > torch.sum(x, -1, keepdim=True)

    x = torch.rand(9, 21, device=device) - 0.4
    ours, plain = ((torch.zeros_like(x), x, x > 0) for _ in range(2))
    mh.fuse(rule)(*ours)
    rule(*plain)
    torch.testing.assert_close(ours, plain)


def test_special_values(device):
    @mh.fuse
    def rule(a, b, c, d, e, x, y):
        a[:], b[:], c[:] = np.minimum(x, y), np.maximum(x, y), np.sign(x)
        d[:], e[:] = x**y, (x != y) + 2 * (x <= y)

    values = torch.tensor([0, -1, 2, torch.inf, -torch.inf, torch.nan], device=device)
    check(rule, [*randoms(device, *[(36,)] * 5), values.repeat(6), values.repeat_interleave(6)])


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("index", SLICES, ids=str)
def test_slices(shape, index, device):
    check(blend, randoms(device, shape, shape, shape), lambda *x: [y[index] for y in x])
    check(assign, randoms(device, shape), lambda x: (x[index], 7.5))


@pytest.mark.parametrize(
    "pick",
    [
        lambda out, a, b: (out[:, 1:], a[:, 1:], b[:, :-1]),
        lambda out, a, b: (out[:12], a[:, :12].T, b[:12]),
        lambda out, a, b: (out.T, a.T, b),
        lambda out, a, b: (out[::2, ::3], a[1::2, :100], b[0, :100]),
        lambda out, a, b: (out.reshape(3, 100, 20, 15), a.reshape(3, 100, 20, 15), b[:20, :1]),
        lambda out, a, b: (out.reshape(-1), a.reshape(-1), b[0, 0]),
        lambda out, a, b: (out[:, :150], out[:, 150:], out[:, :150]),
        lambda out, a, b: (out[:, ::2], out[:, 1::2], b[:, :1]),
    ],
)
def test_views(pick, device):
    check(blend, randoms(device, *[(300, 300)] * 3), pick)


@settings(max_examples=40)
@given(data=st.data(), shape=st.lists(st.sampled_from([1, 19, 20, 0]), max_size=3))
def test_broadcasting_and_strides(data, shape, device):
    def argument(may_broadcast):
        sizes = [1 if may_broadcast and data.draw(st.booleans()) else size for size in shape]
        sizes = sizes[data.draw(st.integers(0, len(shape))) if may_broadcast else 0 :]
        return random(
            sizes, torch.float32, device, strided=bool(sizes) and data.draw(st.booleans())
        )

    out, value = argument(False), argument(True)
    assign(out, value)
    assert torch.equal(out, value.expand(shape))


@pytest.mark.parametrize("shape", [*SHAPES, (2, 5, 17), (5000,), (0, 9)])
def test_row_sums_and_means(shape, device):
    check(normalise, randoms(device, shape, (*shape[:-1], 1), shape))


def test_sums_follow_the_shape_of_their_operand(device):
    @mh.fuse
    def rule(filled, total, column, row):
        filled[:] = column
        total[:] = sum(x.sum(axis=-1, keepdims=True) for x in (filled, column, row))

    check(rule, randoms(device, (3, 9), (3, 1), (3, 1), (9,)))
    check(rule, randoms(device, (3, 0), (3, 1), (3, 1), (0,)))
    filled, total, column, row = randoms(device, (3, 9), (3, 1), (3, 1), (1,))
    rule(filled, total, column, row.expand(9))
    assert_close(total, 10 * column + 9 * row)


@pytest.mark.parametrize("trailing", [(), (9,), (2, 9)])
@pytest.mark.parametrize("picks", [0, 1, 20])
def test_rows_gather_and_scatter(trailing, picks, device):
    out, a, b = randoms(device, (50, *trailing), (7, *trailing), (picks, *trailing))
    distinct, repeating = (
        torch.randperm(50)[:picks].to(device),
        torch.randint(7, (picks,)).to(device),
    )
    expected = out.index_copy(0, distinct, a[repeating] * 0.25 + b * 0.75)
    blend(mh.rows(out, distinct), mh.rows(a, repeating.int()), b)
    assert_close(out, expected)


def test_rows_with_a_reduction_and_with_broadcasting(device):
    x, scale = randoms(device, (6, 9), (6, 1))
    indices = torch.tensor([4, 1], device=device)
    picked, picked_scale, expected = x[indices], scale[indices], x.clone()
    normalise(picked, picked_scale, picked)
    expected[indices] = picked
    normalise(mh.rows(x, indices), mh.rows(scale, indices), mh.rows(x, indices.clone()))
    assert torch.equal(x, expected)
    assert torch.equal(scale[indices], picked_scale)
    assign(mh.rows(x, indices), mh.rows(x, indices[:1] + 1))
    assert torch.equal(x[indices], expected[[5, 5]])


@mh.fuse
def double_then_copy(x, out, source):
    x *= 2
    out[:] = source


def test_a_write_shows_through_another_name_for_the_array(device):
    check(double_then_copy, randoms(device, (2, 9), (9,)), lambda x, out: (x[1], out, x[1]))
    check(double_then_copy, randoms(device, (9,)), lambda x: (x, x, x))


def test_numbers_are_arguments_in_double_precision(device):
    traces = []

    @mh.fuse
    def rule(out, decay, *, extra=None):
        traces.append(extra is None)
        decay -= 1
        out[:] = decay * 1e9 if extra is None else extra

    out = torch.zeros(9, device=device)
    for steps in (1, 2):
        rule(out, 1 + steps * 1e-9)
        assert out.tolist() == pytest.approx([steps] * 9)
    rule(decay=1, out=out, extra=np.float32(5))
    assert (out.tolist(), traces) == ([5] * 9, [True, False])


def test_half_types_compute_in_float32_and_types_mix(device):
    out = torch.zeros(9, dtype=torch.float16, device=device)
    blend(out, (out + 60_000).bfloat16(), (out + 60_000).double(), 3)
    assert out.unique().tolist() == [59_712]


def test_a_long_rule(device):
    @mh.fuse
    def rule(x):
        for _ in range(60):
            x[:] = (x + x) / 2 + 1

    check(rule, randoms(device, (9,)))


CAPTURED = torch.ones(3)


@pytest.mark.parametrize(
    ("expression", "reason"),
    [
        (lambda x: x if x > 0 else -x, "branch"),
        (lambda x: max(x, 0), "branch"),
        (lambda x: x[0], "slice in the call"),
        (lambda x: x * CAPTURED, "pass it as an argument"),
        (lambda x: np.ones(3) * x, "pass it as an argument"),
        (lambda x: math.sqrt(x), "no value yet"),
        (lambda x: np.sin(x), "sin cannot be fused"),
        (lambda x: torch.cumsum(x, 0), "cumsum cannot be fused"),
        (lambda x: torch.add(x, x, alpha=2), "option alpha"),
        (lambda x: x.mul_(2), "mul_ cannot be fused"),
        (lambda x: x.shape, "shape cannot be fused"),
        (lambda x: x @ x, "@ cannot be fused"),
        (lambda x: x.sum(), "rows only"),
        (lambda x: x.mean(axis=0, keepdims=True), "rows only"),
    ],
)
def test_what_cannot_be_traced_says_why(expression, reason):
    @mh.fuse
    def rule(x):
        x[:] = expression(x)

    with pytest.raises(TypeError, match=reason):
        rule(torch.ones(3))


def test_a_rule_must_assign():
    for rule, reason in ((lambda x: x + 1, "returns nothing"), (lambda x: None, "writes nothing")):
        with pytest.raises(TypeError, match=reason):
            mh.fuse(rule)(torch.ones(3))
    with pytest.raises(TypeError, match="names each"):
        mh.fuse(lambda *x: None)


def picks(x, *indices):
    return mh.rows(x, torch.tensor(indices, device=x.device))


@pytest.mark.parametrize(
    ("error", "reason", "arguments"),
    [
        (ValueError, "partly overlaps", lambda x: (x[1:], x[:-1])),
        (ValueError, "partly overlaps", lambda x: (x, x.T)),
        (ValueError, "partly overlaps", lambda x: (x, x[0])),
        (ValueError, "partly overlaps", lambda x: (picks(x, 0, 1), picks(x, 1, 2))),
        (ValueError, "partly overlaps", lambda x: (picks(x, 3, 2, 1, 0), x)),
        (ValueError, "share memory", lambda x: (x[0].expand(2, 4), 1)),
        (ValueError, "share memory", lambda x: (x[0].unfold(0, 2, 1), 1)),
        (ValueError, "with indices", lambda x: (mh.rows(x, x[0, :2].view(torch.int64)), 1)),
        (ValueError, "distinct", lambda x: (picks(x, 1, 1), 1)),
        (IndexError, "out of range", lambda x: (picks(x, 0, 4), 1)),
        (IndexError, "below 0", lambda x: (x[0], picks(x.clone(), -1))),
        (TypeError, "int32", lambda x: (picks(x, 0.0), 1)),
        (ValueError, "broadcast", lambda x: (x, x.new_ones(3))),
        (ValueError, "broadcast", lambda x: (x[0], x.new_ones(2, 4))),
        (ValueError, "one number per row", lambda x: (x[:, :1], x.clone())),
        (ValueError, "gradient", lambda x: (x, x.clone().requires_grad_())),
        (ValueError, "one device", lambda x: (x, x.to("meta"))),
        (TypeError, "float32", lambda x: (x, x.long())),
        (TypeError, "must be a tensor", lambda x: (x, np.ones(4))),
        (TypeError, "dense", lambda x: (x, x.to_sparse())),
        (TypeError, "into a number", lambda x: (1.0, x)),
        (TypeError, "once each", lambda x: (x,)),
    ],
)
def test_bad_arguments_write_nothing(error, reason, arguments, device):
    x = torch.zeros(4, 4, device=device)
    with pytest.raises(error, match=reason):
        assign(*arguments(x))
    assert not x.any()


def test_parameters_are_written_without_grad_mode(device):
    parameter = torch.nn.Parameter(torch.zeros(9, device=device))
    version = parameter._version
    with torch.no_grad():
        assign(parameter, 2)
    assert (parameter.tolist(), parameter._version > version) == ([2] * 9, True)
