"""What only the operators' Triton kernels do, and what only a device can get wrong."""

import pytest
import torch
from ops import reference
from ops.support import assert_agree, assert_close, offsets_of, random

import manyhot as mh

pytestmark = pytest.mark.backends("mock", "cuda")
# With many empty rows a piece has 64 entries, and these lengths lie around its multiples.
LENGTHS = [63, 0, 64, 65, 1, 128, 129, 450, *[0] * 300, 2]


@pytest.mark.parametrize("heads", [1, 3])
def test_softmax_joins_the_pieces_of_long_rows(heads, device):
    offsets = offsets_of(LENGTHS, device)
    assert_agree(
        lambda x: mh.csr_softmax(mh.Ragged(x, offsets)).values,
        lambda x: reference.csr_softmax(x.cpu(), offsets.cpu()).to(device),
        random((sum(LENGTHS), heads), torch.float32, device) * 5,
    )


@pytest.mark.parametrize("mode", ["sqrtn", "max", "first", "last"])
def test_pooling_joins_the_pieces_of_long_rows(mode, device):
    offsets = offsets_of(LENGTHS, device)
    shapes = [(sum(LENGTHS), 3), (sum(LENGTHS),)][: 1 + (mode == "sqrtn")]

    def plain(*inputs):
        x, *weights = (x.cpu() for x in inputs)
        return reference.pool(x, offsets.cpu(), mode, *weights, pad_value=3).to(device)

    assert_agree(
        lambda x, w=None: mh.pool(mh.Ragged(x, offsets), mode, weights=w, pad_value=3),
        plain,
        *(random(shape, torch.float32, device) for shape in shapes),
    )


def test_a_row_with_more_pieces_than_one_tile_joins(device, monkeypatch):
    monkeypatch.setattr("manyhot.kernels.gpu.segments._ROUNDS", 1)
    offsets, values = offsets_of([1, 40, *[0] * 12], device), torch.randn(41, 130).to(device)
    assert_close(mh.pool(mh.Ragged(values, offsets), "sum")[1], values[1:].sum(0))


def test_attention_to_one_hot_column(device):
    offsets, columns = offsets_of([2] * 100, device), (torch.arange(200) % 2 * 7).to(device)
    assert_agree(
        lambda *qkv: mh.csr_attention(*qkv, mh.Ragged(columns, offsets)),
        lambda *qkv: reference.csr_attention(*qkv, columns, offsets, 0.5),
        *(random((100, 2, 4), torch.float32, device) for _ in range(3)),
    )


@pytest.mark.parametrize("deterministic", [False, True])
def test_fun_hash_sums_its_gradient_either_way(deterministic, device, monkeypatch, request):
    monkeypatch.setattr("manyhot.kernels.gpu.fun_hash._MOST_TERMS", 20)
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    torch.use_deterministic_algorithms(deterministic)
    keys, segments = torch.randint(4, (2, 9)).to(device)
    options = {"num_outputs": 5, "num_segments": 4, "block": 2, "seed": 2**31}
    assert_agree(
        lambda x, *matrix: mh.fun_hash(x, keys, segments, *matrix, **options),
        lambda x, *matrix: reference.fun_hash(x, keys, segments, *matrix, **options),
        *(random((size,), torch.float32, device) for size in (9, 11, 2)),
    )


def test_a_long_rows_single_number_changes_once(device):
    @mh.fuse
    def rule(x, steps, flags):
        steps += 1
        x *= steps**x
        flags[:] = x > 2

    x, steps = torch.ones(2, 2500, dtype=torch.bfloat16), torch.tensor([[1.0], [4.0]])
    x, steps, flags = (part.to(device) for part in (x, steps, x > 9))
    rule(x, steps, flags)
    assert steps.tolist() == [[2], [5]] and (x == steps).all()
    assert flags.sum(1).tolist() == [0, 2500]


def test_ftrl_merges_repeats(device):
    state, grad = torch.ones(3, 4, 2).to(device), torch.randn(90, 2).to(device)
    indices = (torch.arange(90) // 80 * 3).to(device)
    expected = reference.sparse_apply_ftrl(*state.cpu(), grad.cpu(), indices.cpu(), lr=0.1)
    mh.sparse_apply_ftrl(*state, grad, indices, lr=0.1)
    assert_close(state.cpu(), torch.stack(expected))


def test_a_ragged_on_a_device_checks_before_it_indexes(device):
    lists = [[[1, 2], []], [[3], [4, 5]]]
    grid = mh.Ragged.from_lists(lists).to(device)
    assert grid[torch.tensor([1, 0]).to(device), 0].tolist() == [[3], [1, 2]]
    assert (grid[1, 1].tolist(), grid[1:].tolist()) == ([4, 5], lists[1:])
    assert mh.Ragged.from_padded(grid.to_padded(), grid.lengths()).tolist() == lists
    with pytest.raises(IndexError):
        grid[torch.tensor([2]).to(device)]
    spoilt = mh.Ragged(grid.values.float(), torch.tensor([0, 99, 5]).to(device))
    for use in (mh.csr_softmax, mh.Ragged.tolist, mh.Ragged.to_padded, lambda x: x[[0]]):
        with pytest.raises(ValueError, match="never fall"):
            use(spoilt)
