import numpy as np
import pytest
import scipy.sparse
import torch
from hypothesis import given
from hypothesis import strategies as st
from ops import reference, support
from ops.support import assert_agree, assert_close, offsets_of, random

import manyhot as mh

pytestmark = pytest.mark.filterwarnings("ignore:Sparse CSR tensor support")
COMPONENTS = ("dense_shape", "batch_pointers", "row_pointers", "col_indices", "values")
INF, NAN = torch.inf, torch.nan


def softmax(values, offsets):
    return mh.csr_softmax(mh.Ragged(values, offsets)).values


@support.recorded("csr_softmax")
@pytest.mark.parametrize("wide", [(), ("row_pointers",), ("batch_pointers", "col_indices")])
def test_recorded_runs(case, wide, device):
    inputs, outputs = (support.tensors(case[side], device) for side in ("inputs", "outputs"))
    components = [inputs[name].long() if name in wide else inputs[name] for name in COMPONENTS]
    before = inputs["values"].requires_grad_().clone()
    *structure, values = mh.sparse_matrix_softmax(*components)
    assert all(new is old for new, old in zip(structure, components, strict=False))
    assert torch.equal(inputs["values"], before)
    assert_close(values, outputs["values"])
    if "grad_values" in outputs:
        values.backward(inputs["grad_output"])
        assert_close(inputs["values"].grad, outputs["grad_values"])


@given(
    lengths=support.row_lengths,
    heads=st.sampled_from([(), (1,), (3,), (2, 2), (19,), (0,)]),
    dtype=support.float_types,
    index_type=support.index_types,
    strided=st.booleans(),
)
def test_matches_the_reference(lengths, heads, dtype, index_type, strided, device):
    offsets = offsets_of(lengths, device, index_type)
    values = random((sum(lengths), *heads), dtype, device, strided)
    assert_agree(lambda x: softmax(x, offsets), lambda x: reference.csr_softmax(x, offsets), values)


@pytest.mark.parametrize("heads", [(), (3,)])
def test_gradcheck(heads, device):
    offsets = offsets_of([3, 0, 18, 1], device)
    values = random((22, *heads), torch.float64, device).requires_grad_()
    assert torch.autograd.gradcheck(lambda x: softmax(x, offsets), values)


@pytest.mark.parametrize("heads", [1, 3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ([-INF] * 2, [0, 0]),
        ([-INF] * 40, [0] * 40),
        ([-INF] * 40 + [5], [0] * 40 + [1]),
        ([3e38, -3e38, 3e38], [0.5, 0, 0.5]),
        ([-3e38, -3e38], [0.5, 0.5]),
        ([0, INF], [NAN, NAN]),
        ([NAN, -INF], [NAN, NAN]),
        ([NAN] + [0] * 40, [NAN] * 41),
    ],
)
def test_extreme_rows_leave_their_neighbours_alone(row, expected, dtype, heads, device):
    values, expected = (
        torch.tensor([1, *x, 1], dtype=dtype, device=device)[:, None].repeat(1, heads)
        for x in (row, expected)
    )
    result = softmax(values.requires_grad_(), offsets_of([1, len(row), 1], device))
    torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)
    result.backward(torch.randn_like(result))
    assert torch.equal(values.grad.isnan(), expected.isnan())
    assert not values.grad[expected == 0].any()


@pytest.mark.parametrize("shape", [(4, 5), (2, 3, 4, 5)])
@pytest.mark.parametrize("loss", ["dense", "values", "coo"])
def test_torch_csr(shape, loss, device):
    mask = torch.tensor([[1, 0, 1, 1, 0], [0] * 5, [0, 1, 0, 0, 0], [1] * 5], device=device).bool()
    dense = torch.randn(shape, device=device, requires_grad=True)
    matrix = (dense.detach() * mask).to_sparse_csr().requires_grad_()
    result = mh.csr_softmax(matrix)
    expected = dense.masked_fill(~mask, -1e30).softmax(-1) * mask
    assert result.layout == torch.sparse_csr
    assert_close(result.detach().to_dense(), expected)

    grad = torch.randn(shape, device=device) * (torch.rand(shape, device=device) < 0.7)
    expected.backward(grad)
    if loss == "values":
        result.values().backward(grad[..., mask])
    else:
        result.backward(grad if loss == "dense" else grad.to_sparse_coo())
    assert_close(matrix.grad.to_dense(), dense.grad)


def test_memory_follows_the_entries(device):
    values = torch.randn(3, 2, device=device, requires_grad=True)
    ragged = mh.Ragged(values, offsets_of([2, 1], device))
    matrix = ragged.to_csr(torch.tensor([5, 2**39, 7], device=device), 2**40)
    mh.csr_softmax(matrix).values()[0].sum().backward()
    product = values[:2].softmax(0).prod(0)
    assert_close(values.grad, torch.stack([product, -product, product * 0]))


@pytest.mark.parametrize("kind", [scipy.sparse.csr_array, scipy.sparse.csr_matrix])
def test_scipy_keeps_its_kind_its_order_and_stored_zeros(kind):
    matrix = kind(([0.0, np.log(3), 9.0], [2, 0, 1], [0, 2, 2, 3]), shape=(3, 3))
    result = mh.csr_softmax(matrix)
    assert type(result) is kind
    np.testing.assert_allclose(result.toarray(), [[0.75, 0, 0.25], [0, 0, 0], [0, 1, 0]])
    assert (matrix.data[2], matrix.indices.tolist()) == (9, result.indices.tolist())
    with pytest.raises(ValueError, match="twice"):
        mh.csr_softmax(kind(([1.0, 1.0], [0, 0], [0, 2]), shape=(1, 1)))


def components(device, **changes):
    given = {
        "dense_shape": [2, 2, 4],
        "batch_pointers": [0, 1, 4],
        "row_pointers": [0, 1, 1, 0, 1, 3],
        "col_indices": [3, 0, 1, 2],
        "values": [1.0, 2.0, 3.0, 3.0],
    }
    return [torch.tensor(x, device=device) for x in (given | changes).values()]


def test_a_scalar_batch_pointer_means_one_matrix(device):
    one = components(device, dense_shape=[2, 4], batch_pointers=3, row_pointers=[0, 2, 4])
    assert mh.sparse_matrix_softmax(*one)[4][2:].tolist() == [0.5, 0.5]
    assert mh.sparse_matrix_softmax((2, 4), 0, *one[2:])[4][2:].tolist() == [0.5, 0.5]


@pytest.mark.parametrize(
    ("error", "changes"),
    [
        (ValueError, {"dense_shape": [2, 3, 4]}),
        (ValueError, {"dense_shape": [4]}),
        (ValueError, {"dense_shape": [2, 2, -4]}),
        (ValueError, {"batch_pointers": 4}),
        (ValueError, {"batch_pointers": [0, 5, 4]}),
        (ValueError, {"batch_pointers": [0, 2, 4]}),
        (ValueError, {"row_pointers": [0, 2, 1, 0, 1, 3]}),
        (ValueError, {"row_pointers": [0, 1, 1, 0, -1, 3]}),
        (ValueError, {"row_pointers": [0, 1, 1, 0, 2**63 - 1, 3]}),
        (ValueError, {"row_pointers": [0, 1, 1, 1, 2, 4]}),
        (ValueError, {"values": [1.0]}),
        (IndexError, {"col_indices": [4, 0, 1, 2]}),
        (IndexError, {"col_indices": [3, -1, 1, 2]}),
        (TypeError, {"col_indices": [3.0, 0, 1, 2]}),
        (TypeError, {"values": [1, 2, 3, 4]}),
    ],
)
def test_bad_components(error, changes, device):
    with pytest.raises(error):
        mh.sparse_matrix_softmax(*components(device, **changes))


@pytest.mark.parametrize(
    ("error", "pointers", "columns"),
    [
        (ValueError, [0, 2, 2], [1, 0]),
        (ValueError, [0, 2, 2], [1, 1]),
        (ValueError, [0, 9, 2], [0, 1]),
        (ValueError, [0, 2], [0, 1]),
        (IndexError, [0, 2, 2], [0, 3]),
        (IndexError, [0, 1, 2], [0, -1]),
    ],
)
def test_bad_torch_csr(error, pointers, columns, device):
    parts = pointers, columns, [1.0, 2.0], (2, 3)
    with pytest.raises(error):
        mh.csr_softmax(torch.sparse_csr_tensor(*parts, device=device, check_invariants=False))


def test_other_layouts_are_refused(device):
    for x in (torch.eye(2, device=device), torch.eye(2).to_sparse(), scipy.sparse.eye(2).tocoo()):
        with pytest.raises(TypeError, match="CSR"):
            mh.csr_softmax(x)
