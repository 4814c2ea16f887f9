"""Values and gradients of lookups, against a plain reference."""

import numpy as np
import pytest
import torch
from table.support import assert_identical, threads
from torch.testing import assert_close

import manyhot as mh

MODES = ("sum", "mean", "sqrtn", "max", "first", "last")
PADDING, UNKNOWN, KNOWN = 0, 11, 10


def reference_bag(rows, weights, mode):
    if len(rows) == 0:
        return rows.sum(0) + weights.sum()
    total = (rows * weights[:, None]).sum(0)
    return {
        "sum": total,
        "mean": total / weights.sum(),
        "sqrtn": total / weights.square().sum().sqrt(),
        "max": rows.max(0).values,
        "first": rows[0],
        "last": rows[-1],
    }[mode]


def filled(layer, fields):
    """The layer, with rows for 1 to 10 and closed to others, and those rows as a dense leaf."""
    layer.table.store.core.entry = mh.CountFilterEntry(2)
    layer.table.counting = False
    dense = torch.randn(fields, UNKNOWN + 1, layer.table.dim, dtype=layer.table.dtype)
    dense[:, [PADDING, UNKNOWN]] = 0
    for field in range(fields):
        layer.table.set(range(1, KNOWN + 1), dense[field, 1:UNKNOWN], field)
    return layer, dense.requires_grad_()


def assert_same_step(layer, dense):
    mh.optim.SGD(layer.parameters(), lr=1).step()
    for field, expected in enumerate((dense - dense.grad).detach()):
        assert_close(layer.table.get(range(1, KNOWN + 1), field), expected[1:UNKNOWN])
    assert len(layer.table) == KNOWN * len(dense)


@pytest.mark.parametrize(("dim", "dtype"), [(4, torch.float32), (131, torch.float64)])
@pytest.mark.parametrize(
    ("mode", "weighted"), [(mode, False) for mode in MODES] + [(mode, True) for mode in MODES[:3]]
)
def test_bags_match_the_reference(mode, weighted, dim, dtype, default_device):
    torch.manual_seed(0)
    bag = mh.nn.DynamicEmbeddingBag(dim, mode, fields=3, padding_id=PADDING, dtype=dtype)
    bag, dense = filled(bag, 3)
    lists = [torch.randint(UNKNOWN + 1, (n,)).tolist() for n in torch.randint(6, (28,)).tolist()]
    lists += [[PADDING, PADDING], [UNKNOWN]]
    flat = mh.Ragged.from_lists(lists)
    ids = mh.Ragged(flat.values, flat.offsets, (10, 3))
    ours = torch.rand(len(ids.values), dtype=dtype) + 0.5 if weighted else ids.values * 0.0 + 1
    ours, theirs = ours.requires_grad_(), ours.detach().clone().requires_grad_()

    out = bag(ids, per_sample_weights=ours if weighted else None)
    expected = []
    for number in range(30):
        span = torch.arange(ids.offsets[number], ids.offsets[number + 1])
        span = span[ids.values[span] != PADDING]
        expected.append(reference_bag(dense[number % 3, ids.values[span]], theirs[span], mode))
    expected = torch.stack(expected).view(10, 3, dim)
    assert_close(out, expected)

    grad = torch.randn_like(out)
    out.backward(grad)
    expected.backward(grad)
    if weighted:
        assert_close(ours.grad, theirs.grad)
    assert_same_step(bag, dense)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("length", [0, 1, 3, 700, "uneven"])
def test_a_lookup_without_gradients_gives_the_same_bits(mode, length):
    torch.manual_seed(0)
    bag = mh.nn.DynamicEmbeddingBag(
        4, mode, fields=3, padding_id=PADDING, entry="count_filter_entry:2"
    )
    # Some IDs get a row, some only a counter, and some stay unknown.
    bag(torch.randint(3000, (1000, 3, 3)))
    if length == "uneven":
        offsets = (torch.randint(4, (3 * 900 + 1,)) ** 3).cumsum(0)
        offsets = offsets - offsets[0]
        ids = mh.Ragged(torch.randint(3000, (int(offsets[-1]),)), offsets, (900, 3))
    else:
        ids = torch.randint(3000, (7 if length == 700 else 1100, 3, length))
    expected = bag.eval()(ids)
    for count in (1, 4):
        with torch.no_grad(), threads(count):
            assert_identical(bag(ids), expected)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("form", ["matrix", "offsets", "last offset"])
def test_bags_match_torch(mode, form, default_device):
    torch.manual_seed(1)
    last = form == "last offset"
    bag = mh.nn.DynamicEmbeddingBag(4, mode, padding_id=PADDING, include_last_offset=last)
    bag, dense = filled(bag, 1)
    ids, offsets = torch.randint(KNOWN + 1, (6, 5), dtype=torch.int32), None
    if form != "matrix":
        ids, offsets = ids.flatten(), torch.tensor([0, 0, 7, 8, 8, 30], dtype=torch.int32)
    expected = torch.nn.functional.embedding_bag(
        ids, dense[0], offsets, mode=mode, padding_idx=PADDING, include_last_offset=last
    )
    out = bag(ids, offsets)
    assert_close(out, expected)
    out.square().sum().backward()
    expected.square().sum().backward()
    assert_same_step(bag, dense)


@pytest.mark.parametrize(("dim", "dtype"), [(4, torch.float32), (131, torch.float64)])
@pytest.mark.parametrize("shape", [(7, 3), (7, 3, 2), (1, 3, 2500)])
def test_rows_by_field_match_indexing(shape, dim, dtype):
    layer, dense = filled(mh.nn.DynamicEmbedding(dim, fields=3, padding_id=0, dtype=dtype), 3)
    ids = torch.randint(UNKNOWN + 1, shape[::-1]).permute(*range(len(shape))[::-1])
    expected = dense[torch.arange(3).view(1, 3, *[1] * (len(shape) - 2)), ids]
    out = layer(ids)
    assert_identical(out, expected)
    grad = torch.randint(-3, 4, out.shape, dtype=dtype)
    out.backward(grad)
    expected.backward(grad)
    assert_same_step(layer, dense)


def test_ragged_ids_give_ragged_rows(default_device):
    layer, dense = filled(mh.nn.DynamicEmbedding(4, fields=2), 2)
    ids = mh.Ragged.from_lists([[[1, 2], []], [[3], [1, 4]]])
    rows = layer(ids)
    assert rows.shape == (2, 2) and rows.offsets.tolist() == [0, 2, 2, 3, 5]
    assert_identical(rows.values, dense[[0, 0, 0, 1, 1], [1, 2, 3, 1, 4]])


def test_weights_may_be_ragged_or_of_another_type(default_device):
    bag, dense = filled(mh.nn.DynamicEmbeddingBag(4, "mean"), 1)
    ids = mh.Ragged.from_lists([[1, 2], [3, 4]])
    weights = torch.tensor([1, 3, 1, -1], dtype=torch.bfloat16, requires_grad=True)
    out = bag(ids, per_sample_weights=mh.Ragged(weights, ids.offsets))
    assert_close(out[0], (dense[0, 1] + 3 * dense[0, 2]) / 4)
    out.sum().backward()
    assert not out[1].any() and weights.grad[:2].all() and not weights.grad[2:].any()


def test_max_passes_nan_on_and_breaks_ties_by_the_first():
    bag = mh.nn.DynamicEmbeddingBag(4, "max")
    bag.table.set([1, 2], [[1, 1, torch.nan, 0], [1, torch.nan, 5, 2]])
    out = bag(torch.tensor([[1, 2]]))
    assert_close(out, torch.tensor([[1, torch.nan, torch.nan, 2]]), equal_nan=True)
    out.sum().backward()
    assert bag.weight.grad.tolist() == [[1, 0, 1, 0], [0, 1, 0, 1]]


def test_no_id_is_reserved_or_rounded(default_device):
    edges = [0, -1, -2, -(2**63), 2**63 - 1, 2**24, 2**24 + 1, 2**53, 2**53 + 1, 2**32, 2**33]
    layer = mh.nn.DynamicEmbedding(4)
    rows = layer(torch.tensor(edges))
    assert layer.table.ids().tolist() == sorted(edges)
    assert len(rows.unique(dim=0)) == len(edges)
    assert_identical(layer(torch.tensor([2**64 - 1, 2**63], dtype=torch.uint64)), rows[[1, 3]])
    assert_identical(layer.table.get([2**64 - 1, -2]), rows[[1, 2]])


def test_a_new_row_depends_only_on_seed_field_and_id():
    ids = torch.randint(-(2**62), 2**62, (300, 1)).expand(-1, 2)
    first, second, other = (mh.nn.DynamicEmbedding(4, fields=2, seed=seed) for seed in (5, 5, 6))
    rows = first(ids)
    second(torch.arange(1000).view(-1, 2))
    assert_identical(second(ids.flip(0)).flip(0), rows)
    assert (rows[:, 0] != rows[:, 1]).any(1).all() and (other(ids) != rows).any(2).all()
    first.table.remove(ids[:, 0])
    assert_identical(first(ids), rows)


def test_the_seed_follows_torchs_generator():
    def rows(seed):
        torch.manual_seed(seed)
        return [mh.nn.DynamicEmbedding(4)(torch.tensor(1)).tolist() for _ in range(2)]

    assert rows(1) == rows(1) != rows(2) and rows(1)[0] != rows(1)[1]


def test_new_rows_are_normal_and_independent():
    stats = pytest.importorskip("scipy.stats")
    rows = mh.nn.DynamicEmbedding(4, init_std=2, seed=0)(torch.arange(100_000)).detach().numpy()
    assert stats.kstest(rows.ravel() / 2, "norm").pvalue > 0.01
    assert abs(stats.kurtosis(rows.ravel())) < 0.03
    assert np.abs(np.corrcoef(np.hstack([rows[1:], rows[:-1]]).T) - np.eye(8)).max() < 0.015


@pytest.mark.parametrize("shape", [(0, 2, 3), (3, 2, 0)])
@pytest.mark.parametrize("mode", ["mean", "max"])
def test_empty_batches_and_bags_train(shape, mode, default_device):
    bag = mh.nn.DynamicEmbeddingBag(4, mode, fields=2)
    optimizer = mh.optim.Adagrad(bag.parameters())
    nothing = torch.zeros(shape, dtype=torch.int64)
    offsets = torch.zeros(shape[0] * 2 + 1, dtype=torch.int64)
    for ids in (nothing, mh.Ragged(nothing.flatten(), offsets, shape[:2])):
        out = bag(ids)
        assert_identical(out, torch.zeros(shape[0], 2, 4))
        out.sum().backward()
    assert torch.nn.utils.clip_grad_norm_(bag.parameters(), 1) == 0
    optimizer.step()
    assert len(bag.table) == 0


@pytest.mark.parametrize("fields", [1, 5])
@pytest.mark.parametrize("entry", [mh.CountFilterEntry(2), mh.ProbabilityEntry(0.5)])
def test_results_repeat_at_any_number_of_threads(fields, entry):
    def run(number):
        torch.manual_seed(0)
        bag = mh.nn.DynamicEmbeddingBag(4, "mean", fields=fields, entry=entry, max_rows=5000)
        optimizer, seen = mh.optim.Adam(bag.parameters()), []
        with threads(number):
            for _ in range(3):
                ids = (torch.rand(4000 // fields, fields, 10) ** 3 * 20_000).long()
                out = bag(ids)
                out.backward(torch.randn_like(out))
                seen += [out.detach(), bag.weight.grad]
                optimizer.step()
                optimizer.zero_grad()
        return seen, bag.state_dict(), optimizer.state_dict()["state"]

    torch.use_deterministic_algorithms(True)
    try:
        alone = run(1)
        assert_identical(run(2), alone)
        assert_identical(run(3), alone)
    finally:
        torch.use_deterministic_algorithms(False)
