"""Entry rules: their arguments, their text, and what they admit."""

import numpy as np
import pytest
import torch

import manyhot as mh
from manyhot.table.cpu.table import Table


@pytest.mark.parametrize(
    ("entry", "text"),
    [
        (mh.CountFilterEntry(20), "count_filter_entry:20"),
        (mh.CountFilterEntry(np.int64(0)), "count_filter_entry:0"),
        (mh.ProbabilityEntry(0.5), "probability_entry:0.5"),
        (mh.ProbabilityEntry(1e-9), "probability_entry:1e-09"),
    ],
)
def test_text_forms(entry, text):
    assert str(entry) == text and mh.Entry.parse(text) == entry
    assert f"entry={text}" in repr(mh.nn.DynamicEmbeddingBag(4, entry=text))


@pytest.mark.parametrize(
    ("make", "argument"),
    [(mh.CountFilterEntry, x) for x in (-1, 2.0, True, "3", None, float("nan"))]
    + [(mh.ProbabilityEntry, x) for x in (0, 1, 0.0, 1.0, -0.5, True, "0.5", None, float("nan"))]
    + [(mh.Entry.parse, x) for x in ("none", "count_filter_entry:1.5", "probability_entry:nan")],
)
def test_bad_arguments(make, argument):
    with pytest.raises(ValueError):
        make(argument)


def test_the_base_class_is_abstract():
    with pytest.raises(TypeError, match="abstract"):
        mh.Entry()


def test_the_lookup_with_the_nth_occurrence_admits():
    layer = mh.nn.DynamicEmbedding(4, entry=mh.CountFilterEntry(3))
    rows = layer(torch.tensor([7, 8, 7, 8, 7]))
    assert rows.any(1).tolist() == [True, False, True, False, True]
    rows.sum().backward()
    assert layer.weight.grad.tolist() == [[3] * 4]
    assert (len(layer.table), layer.table.waiting) == (1, 1)
    assert layer(torch.tensor(8)).all()


def test_switching_counting_off_stops_admission_but_keeps_rows_young():
    layer = mh.nn.DynamicEmbedding(4, entry=mh.CountFilterEntry(2))
    optimizer = mh.optim.SGD(layer.parameters())
    layer(torch.tensor([1, 1, 2, 3, 3]))
    layer.table.counting = False
    for _ in range(3):
        layer(torch.tensor([1, 2, 4, 4]))
        optimizer.step()
    assert layer.state_dict()["table.counts"].tolist() == [2, 2]
    layer.table.evict(idle_steps=1)
    assert layer.table.ids().tolist() == [1] and layer.table.waiting == 1


@pytest.mark.parametrize("together", [True, False])
@pytest.mark.parametrize(("chance", "occurrences"), [(0.1, 1), (0.8, 1), (0.2, 4)])
def test_each_occurrence_admits_with_chance_p(chance, occurrences, together):
    entry, ids = mh.ProbabilityEntry(chance), torch.arange(40_000) << 32
    layer, core = mh.nn.DynamicEmbedding(4, entry=entry, seed=0), Table({"w": 1}, entry=entry)
    for piece in [ids.repeat(occurrences)] if together else [ids] * occurrences:
        layer(piece)
        core.admit(np.zeros(len(piece), np.int32), piece.numpy())
    for table in (layer.table, core):
        assert len(table) / len(ids) == pytest.approx(1 - (1 - chance) ** occurrences, abs=0.01)
        assert table.waiting == 0


def test_chance_ignores_the_order_of_a_batch():
    layers = [mh.nn.DynamicEmbedding(4, entry=mh.ProbabilityEntry(0.5), seed=1) for _ in range(2)]
    layers[0](torch.arange(1000))
    layers[1](torch.randperm(1000))
    assert torch.equal(layers[0].table.ids(), layers[1].table.ids())
