import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from ops import reference, support
from ops.support import assert_agree, assert_close, offsets_of, random

import manyhot as mh

pytestmark = pytest.mark.filterwarnings("ignore:Sparse CSR tensor support")


@pytest.mark.parametrize(
    ("heads", "depth", "width", "dtypes"),
    [
        (3, 3, 7, [torch.float64]),
        (4, 8, 8, [torch.float16, torch.bfloat16, torch.float32]),
        (1, 150, 128, [torch.float32]),
        (0, 3, 7, [torch.float64]),
        (3, 3, 0, [torch.float64]),
    ],
)
@settings(max_examples=25)
@given(data=st.data(), lengths=support.row_lengths, keys=st.integers(1, 9), strided=st.booleans())
def test_matches_the_reference(heads, depth, width, dtypes, data, lengths, keys, strided, device):
    dtype, scale = data.draw(st.sampled_from(dtypes)), data.draw(st.sampled_from([None, 0.1]))
    offsets = offsets_of(lengths, device, data.draw(support.index_types))
    columns = torch.randint(keys, (sum(lengths),), device=device).to(data.draw(support.index_types))
    shapes = (len(lengths), heads, depth), (keys, heads, depth), (keys, heads, width)
    assert_agree(
        lambda *qkv: mh.csr_attention(*qkv, mh.Ragged(columns, offsets), scale=scale),
        lambda *qkv: reference.csr_attention(*qkv, columns, offsets, scale or depth**-0.5),
        *(random(shape, dtype, device, strided) for shape in shapes),
    )


def test_gradcheck(device):
    pattern = mh.Ragged.from_lists([[0, 2, 2], [], [3, 1]]).to(device)
    shapes = (3, 3, 3), (5, 3, 3), (5, 3, 7)
    inputs = [random(shape, torch.float64, device).requires_grad_() for shape in shapes]
    assert torch.autograd.gradcheck(lambda *qkv: mh.csr_attention(*qkv, pattern), inputs)


def test_a_csr_pattern_equals_masked_dense_attention(device):
    q, k, v = torch.randn(3, 6, 4, 8, device=device)
    mask = torch.ones(6, 6, device=device).tril()
    by_head = [x.transpose(0, 1) for x in (q, k, v)]
    expected = torch.nn.functional.scaled_dot_product_attention(*by_head, is_causal=True)
    assert_close(mh.csr_attention(q, k, v, (mask * 5).to_sparse_csr()), expected.transpose(0, 1))


def test_no_keys(device):
    q, k = torch.randn(2, 4, 8, device=device, requires_grad=True), torch.empty(0, 4, 8).to(device)
    out = mh.csr_attention(q, k, k, mh.Ragged.from_lists([[], []]).to(device))
    out.sum().backward()
    assert not out.any()
    assert not q.grad.any()


@pytest.mark.parametrize(
    ("error", "changes"),
    [
        (IndexError, {"pattern": mh.Ragged.from_lists([[3], []])}),
        (IndexError, {"pattern": mh.Ragged.from_lists([[-1], []])}),
        (ValueError, {"pattern": mh.Ragged.from_lists([[0]])}),
        (ValueError, {"pattern": torch.eye(2).to_sparse_csr()}),
        (TypeError, {"pattern": mh.Ragged.from_lists([[0.0], []])}),
        (TypeError, {"pattern": torch.ones(2, 3)}),
        (ValueError, {"q": torch.ones(2, 4)}),
        (ValueError, {"k": torch.ones(3, 1, 5)}),
        (ValueError, {"v": torch.ones(2, 1, 4)}),
        (TypeError, {"v": torch.ones(3, 1, 4).double()}),
        (ValueError, {"scale": torch.nan}),
        (TypeError, {"scale": torch.tensor(1.0)}),
    ],
)
def test_bad_input(error, changes, device):
    given = {"q": torch.ones(2, 1, 4), "k": torch.ones(3, 1, 4), "v": torch.ones(3, 1, 4)}
    given |= {"pattern": mh.Ragged.from_lists([[0], [1]]), **changes}
    with pytest.raises(error):
        mh.csr_attention(**support.moved(given, device))
