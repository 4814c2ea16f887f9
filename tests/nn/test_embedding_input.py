"""Bad input raises a clear error and leaves the table as it was."""

import pytest
import torch
from table.support import assert_identical

import manyhot as mh

IDS = torch.arange(100, 106)
CUBE = IDS.view(1, 2, 3)


def offsets(*values):
    return torch.tensor(values)


def tampered(**attributes):
    ragged = mh.Ragged(IDS, offsets(0, 3, 6), (1, 2))
    vars(ragged).update(attributes)
    return ragged


@pytest.mark.parametrize(
    ("settings", "arguments", "error", "message"),
    [
        ({}, (IDS.float(), offsets(0)), TypeError, "integers"),
        ({}, (IDS.bool(), offsets(0)), TypeError, "integers"),
        ({}, (IDS.tolist(), offsets(0)), TypeError, "tensor"),
        ({}, (IDS.to_sparse(), offsets(0)), TypeError, "dense"),
        ({}, (IDS, offsets(0.0)), TypeError, "integers"),
        ({}, (IDS,), ValueError, "without offsets"),
        ({}, (CUBE,), ValueError, "shape"),
        ({}, (CUBE[0], offsets(0)), ValueError, "with offsets"),
        ({}, (IDS, offsets(0, 4, 2)), ValueError, "never fall"),
        ({}, (IDS, offsets(0, 7)), ValueError, "end at 6"),
        ({}, (IDS, offsets(1, 2)), ValueError, "start at 0"),
        ({}, (IDS, offsets(0, 2**63 - 1, -(2**63) + 9, -1)), ValueError, "never fall"),
        ({}, (IDS, offsets([0, 1])), ValueError, "vector"),
        ({"include_last_offset": True}, (IDS, IDS[:0]), ValueError, "vector"),
        ({}, (IDS.to("meta"), offsets(0)), ValueError, "on meta"),
        ({}, (IDS, offsets(0).to("meta")), ValueError, "on meta"),
        ({}, (IDS, offsets(0), torch.ones(6, device="meta")), ValueError, "on meta"),
        ({}, (IDS, offsets(0), torch.ones(5)), ValueError, "shape"),
        ({}, (IDS, offsets(0), IDS), TypeError, "floats"),
        ({"mode": "max"}, (IDS, offsets(0), torch.ones(6)), ValueError, "sum, mean or sqrtn"),
        ({}, (tampered(), offsets(0)), ValueError, "own offsets"),
        (
            {},
            (tampered(), None, mh.Ragged(IDS / 2, offsets(0, 2, 6))),
            ValueError,
            "same shape and row lengths",
        ),
        ({"fields": 3}, (CUBE,), ValueError, "fields=3"),
        ({"fields": 3}, (CUBE[0],), ValueError, "fields=3"),
        ({"fields": 3}, (tampered(),), ValueError, "fields=3"),
        ({"fields": 2}, (tampered(offsets=offsets(0, 9, 6)),), ValueError, "never fall"),
        ({"fields": 2}, (tampered(offsets=offsets(0, 6)),), ValueError, "fit its shape"),
        ({"fields": 2}, (tampered(values=IDS[:4]),), ValueError, "end at 4"),
        ({"fields": 2}, (tampered(values=IDS.view(6, 1)),), ValueError, "vector"),
    ],
)
def test_bad_lookups(settings, arguments, error, message):
    bag = mh.nn.DynamicEmbeddingBag(4, **settings)
    bag.table.set([1], torch.ones(1, 4))
    before = bag.state_dict()
    with pytest.raises(error, match=message):
        bag(*arguments)
    assert_identical(bag.state_dict(), before)


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda layer: layer(IDS), ValueError),
        (lambda layer: layer(IDS.view(2, 3)), ValueError),
        (lambda layer: layer.table.set([1.0], torch.ones(1, 4)), TypeError),
        (lambda layer: layer.table.set([2**64], torch.ones(1, 4)), ValueError),
        (lambda layer: layer.table.set([1, 2], torch.ones(1, 4)), ValueError),
        (lambda layer: layer.table.set([1], torch.ones(1, 5)), ValueError),
        (lambda layer: layer.table.set([1], torch.ones(1, 4, device="meta")), ValueError),
        (lambda layer: layer.table.set([1], torch.ones(1, 4), field=2), IndexError),
        (lambda layer: layer.table.get([1], field=-1), IndexError),
        (lambda layer: layer.table.contains(["a"]), TypeError),
        (lambda layer: layer.table.remove(IDS.double().numpy()), TypeError),
        (lambda layer: layer.table.evict(), ValueError),
        (lambda layer: layer.table.evict(idle_steps=-1), ValueError),
        (lambda layer: layer.table.evict(min_count=1.5), TypeError),
        (lambda layer: layer.to(torch.float8_e5m2), TypeError),
        (lambda layer: layer.to("meta"), ValueError),
        (lambda layer: layer.share_memory(), RuntimeError),
    ],
)
def test_bad_calls(call, error):
    layer = mh.nn.DynamicEmbedding(4, fields=2)
    layer(IDS.view(3, 2))
    before = layer.state_dict()
    with pytest.raises(error):
        call(layer)
    assert_identical(layer.state_dict(), before)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("dim", 0), ("dim", 2.0), ("mode", "median"), ("fields", 0), ("fields", True)],
        *[("entry", 3), ("max_rows", 0), ("padding_id", 2**64), ("seed", 0.5)],
        *[("init_std", -1), ("init_std", float("nan"))],
    ],
)
def test_bad_settings_are_named(name, value):
    with pytest.raises((TypeError, ValueError), match=name):
        mh.nn.DynamicEmbeddingBag(**{"dim": 4, name: value})


def test_changing_the_input_after_a_lookup_does_no_harm():
    bag, ids, starts = mh.nn.DynamicEmbeddingBag(4), IDS.clone(), offsets(0, 2)
    out = bag(ids, starts)
    ids.zero_()
    starts.fill_(2**40)
    out.backward(torch.tensor([[1.0], [2.0]]).expand(2, 4))
    assert bag.weight.grad[:, 0].tolist() == [1, 1, 2, 2, 2, 2]
