import pytest
import scipy.stats
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from ops import reference, support
from ops.support import assert_agree, assert_close, random

import manyhot as mh
from manyhot.nn.fun_hash import FunHashLinear

pytestmark = pytest.mark.filterwarnings("ignore:Sparse CSR tensor support")
FLOAT32 = [torch.float16, torch.bfloat16, torch.float32]


@pytest.mark.parametrize(
    ("outputs", "blocks", "dtypes"),
    [
        ([9, 16, 70], [1, 3, 50], FLOAT32),
        ([1, 3], [1, 2, 4, 12], [torch.float64]),
        ([5, 32, 130], [32, 96], FLOAT32),
    ],
)
@settings(max_examples=40)
@given(
    data=st.data(),
    entries=st.lists(st.tuples(st.integers(-(2**63), 2**63 - 1), st.integers(0, 4)), max_size=8),
    hashes=st.sampled_from([None, 1, 3]),
    spare=st.sampled_from([0, 1, 40]),
    seed=st.integers(-(2**63), 2**64 - 1),
    strided=st.booleans(),
)
def test_matches_an_explicit_matrix(
    outputs, blocks, dtypes, data, entries, hashes, spare, seed, strided, device
):
    num_outputs, block, dtype = (data.draw(st.sampled_from(x)) for x in (outputs, blocks, dtypes))
    keys, segments = torch.tensor(entries, dtype=torch.int64, device=device).reshape(-1, 2).T
    segments = segments.to(data.draw(support.index_types))
    options = {"num_outputs": num_outputs, "num_segments": 6, "seed": seed, "block": block}
    sizes = [len(keys), block + spare, *([hashes] if hashes else [])]
    assert_agree(
        lambda x, w, alpha=None: mh.fun_hash(x, keys, segments, w, alpha, **options),
        lambda x, w, alpha=None: reference.fun_hash(x, keys, segments, w, alpha, **options),
        *(random((size,), dtype, device, strided) for size in sizes),
    )


@pytest.mark.parametrize("block", [1, 4])
def test_gradcheck(block, device):
    keys, segments = torch.tensor([[5, -1, 5, 2**40], [2, 0, 2, 0]], device=device)
    inputs = [random((size,), torch.float64, device).requires_grad_() for size in (4, 7, 2)]
    assert torch.autograd.gradcheck(
        lambda x, *matrix: mh.fun_hash(x, keys, segments, *matrix, num_outputs=3, block=block),
        inputs,
        nondet_tol=1e-12,
    )


def signed_slots(keys, device, *, size, outputs=16, number=0, **options):
    """Each entry of the matrix as its sign times its slot plus one."""
    keys = torch.as_tensor(keys).to(device)
    weight = torch.arange(1.0, size + 1, device=device)
    alpha = torch.eye(number + 1, device=device)[number]
    values, segments = weight.new_ones(len(keys)), torch.arange(len(keys), device=device)
    out = mh.fun_hash(values, keys, segments, weight, alpha, num_outputs=outputs, **options)
    return out.long().cpu()


def test_the_hash_never_changes(device):
    """Saved weights mean nothing under another hash."""
    keys = [0, -1, 2**40 + 1]
    assert signed_slots(keys, device, size=1000)[:, :3].tolist() == [
        [-130, 50, -671],
        [-789, -12, 47],
        [-285, 521, 747],
    ]
    blocked = signed_slots(keys, device, size=999, outputs=70, number=1, seed=7, block=32)
    assert blocked[:, [0, 1, 69]].tolist() == [[456, -457, 933], [411, -412, -321], [71, -72, -282]]


def test_key_types_agree(device):
    keys = torch.tensor([-1, 0, 77])
    expected = signed_slots(keys, device, size=1000)
    for other in (keys.int(), keys.view(torch.uint64)):
        assert torch.equal(signed_slots(other, device, size=1000), expected)


COUNT = torch.arange(20_000)
PATTERNS = {
    "counting": COUNT,
    "negative": -COUNT,
    "eights": COUNT * 8,
    "high half": COUNT << 32,
    "top bits": COUNT << 49,
    "both halves": COUNT << 32 | COUNT,
    "stream steps": COUNT * (reference.GOLDEN - 2**64),
}


def assert_even(draws, count):
    counts = torch.bincount(draws.flatten(), minlength=count)
    assert 1e-6 < scipy.stats.chisquare(counts.numpy()).pvalue < 1 - 1e-6


def cells(slots):
    return (slots.abs() - 1) * 2 + (slots < 0)


@support.too_large_to_interpret
@pytest.mark.parametrize("pattern", PATTERNS)
def test_the_hash_is_even(pattern, device):
    for size in (1000, 1024):
        slots = signed_slots(PATTERNS[pattern], device, size=size)
        assert_even(cells(slots), 2 * size)
        assert_even(cells(slots[:, 0]), 2 * size)


@support.too_large_to_interpret
@pytest.mark.parametrize("pattern", PATTERNS)
def test_the_hash_is_independent(pattern, device):
    def draw(keys=PATTERNS[pattern], **options):
        return cells(signed_slots(keys, device, size=8, outputs=66, **options))

    base, other_hash, blocks = draw(), draw(number=1), draw(block=2)
    pairs = [
        (base[::2], base[1::2]),
        (base[::2, 1:], base[1::2, :-1]),
        (base, draw(PATTERNS[pattern] ^ 1 << 31)),
        (base, draw(PATTERNS[pattern] ^ 1 << 47)),
        (base[:, ::2], base[:, 1::2]),
        (base[:, :2], base[:, 64:]),
        (base, other_hash),
        (base[:, 1:], other_hash[:, :-1]),
        (base, draw(seed=1)),
        (other_hash, draw(seed=1)),
        (blocks[:, 1], blocks[:, 2]),
    ]
    for first, second in pairs:
        assert_even(first * 16 + second, 256)
    assert_even(blocks[:, ::2] * 2 + blocks[:, 1::2] % 2, 32)


def test_segments_default_to_the_largest(device):
    values, indices = torch.ones(2, device=device), torch.tensor([3, 1], device=device)
    assert mh.fun_hash(values, indices, indices, values, num_outputs=9).shape == (4, 9)
    assert mh.fun_hash(values[:0], indices[:0], indices[:0], values, num_outputs=9).shape == (0, 9)


@pytest.mark.parametrize(
    ("error", "changes"),
    [
        (IndexError, {"segments": torch.tensor([0, -1])}),
        (IndexError, {"num_segments": 1}),
        (ValueError, {"num_segments": -1}),
        (ValueError, {"segments": torch.tensor([0])}),
        (ValueError, {"values": torch.ones(3)}),
        (TypeError, {"values": torch.ones(2).double()}),
        (TypeError, {"keys": torch.ones(2)}),
        (ValueError, {"weight": torch.ones(0)}),
        (ValueError, {"weight": torch.ones(2, 2)}),
        (ValueError, {"alpha": torch.ones(0)}),
        (ValueError, {"num_outputs": 0}),
        (TypeError, {"num_outputs": 2.0}),
        (ValueError, {"block": 0}),
        (ValueError, {"block": 5}),
        (ValueError, {"seed": 2**64}),
    ],
)
def test_bad_input(error, changes, device):
    given = {"values": torch.ones(2), "keys": torch.arange(2), "segments": torch.arange(2)}
    given |= {"weight": torch.ones(4), "num_outputs": 3, **changes}
    with pytest.raises(error):
        mh.fun_hash(**support.moved(given, device))


@pytest.mark.parametrize("form", ["dense", "csr", "ragged"])
def test_the_layer_is_a_product_with_the_matrix(form, device, monkeypatch):
    monkeypatch.setattr("manyhot.ops.fun_hash._TILE", 6)
    layer = FunHashLinear(3, 20, num_hashes=2, block=4, device=device, dtype=torch.float64)
    mask = torch.tensor([[1, 0, 1, 0, 1], [0] * 5, [0, 1, 0, 0, 1]], device=device).bool()
    keys = mh.Ragged.from_lists([[[0, 2, 4], [], [1, 4]]] * 2).to(device)

    def ours(x, *parameters):
        values = keys.with_values(x[:, mask].flatten())
        inputs = {"dense": (x * mask,), "csr": (values.to_csr(keys),), "ragged": (keys, values)}
        named = dict(zip(("weight", "alpha", "bias"), parameters, strict=True))
        return torch.func.functional_call(layer, named, inputs[form])

    def explicit(x, weight, alpha, bias):
        return (x * mask) @ reference.hashed_matrix(range(5), weight, alpha, 3, block=4) + bias

    shapes = (2, 3, 5), (20,), (2,), (3,)
    assert_agree(ours, explicit, *(random(shape, torch.float64, device) for shape in shapes))


def test_the_layer_counts_bare_keys_once_and_runs_under_autocast(device):
    layer = FunHashLinear(9, 50, bias=False, device=device)
    expected = layer(mh.Ragged.from_lists([[0, 2, 2]]).to(device))
    with torch.autocast(device.type, torch.bfloat16):
        out = layer(torch.tensor([[1, 0, 2]], dtype=torch.bfloat16, device=device))
    assert_close(out, expected)
    assert [name for name, _ in layer.named_parameters()] == ["weight"]


def test_the_layer_refuses_weights_of_another_block():
    saved = FunHashLinear(4, 50, block=4).state_dict()
    FunHashLinear(4, 50, block=4).load_state_dict(saved)
    with pytest.raises(ValueError, match="block=4"):
        FunHashLinear(4, 50).load_state_dict(saved)


def test_the_layer_refuses_bad_input():
    layer = FunHashLinear(4, 50)
    for bad in (torch.tensor([[1, 2]]), mh.Ragged.from_lists([[1.0]]), [[1.0]]):
        with pytest.raises(TypeError):
            layer(bad)
    with pytest.raises(ValueError, match="2 values for 1 keys"):
        layer(mh.Ragged.from_lists([[1]]), torch.ones(2))
