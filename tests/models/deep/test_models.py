"""The modules on their own."""

from itertools import combinations

import pytest
import torch

import manyhot as mh


def build(name, **settings):
    own = {"history": 2, "item": 0} if name == "DIN" else {}
    return getattr(mh.deep, name)(3, **own, **settings)


@pytest.mark.parametrize("hashed_weights", [None, 2000])
@pytest.mark.parametrize("name", mh.deep.__all__)
def test_a_model_learns_an_interaction_in_a_plain_loop(name, hashed_weights):
    torch.manual_seed(0)
    model = build(name, hashed_weights=hashed_weights, init_std=0.1)
    optimizer = mh.optim.Adam(model.parameters(), lr=0.03)
    for _ in range(120):
        ids = torch.randint(4, (128, 3))
        labels = ((ids[:, 0] + ids[:, 1]) % 2).float()
        loss = torch.nn.functional.binary_cross_entropy_with_logits(model(ids + 2**60), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    assert loss < 0.1


def test_fm_is_the_sum_over_pairs_of_fields():
    model, vectors = mh.deep.FM(4, 5), torch.randn(6, 4, 5)
    pairs = sum((vectors[:, a] * vectors[:, b]).sum(1) for a, b in combinations(range(4), 2))
    torch.testing.assert_close(model.interact(vectors), pairs)


def test_features_of_a_mixed_field_meet_each_other():
    def interaction(**settings):
        model = mh.deep.FM(1, 2, **settings).eval()
        model.embeddings.table.set([1, 2], [[1.0, 2.0], [3.0, 4.0]])
        both, first, second = model(mh.Ragged.from_lists([[[1, 2]], [[1]], [[2]]]))
        return (both - first - second).item()

    assert interaction() == 0
    assert interaction(mixed=[0]) == pytest.approx(2 * 11)


def test_an_embedding_needs_two_occurrences_and_a_weight_one():
    model = mh.deep.DeepFM(2)
    model(torch.tensor([[1, 5], [1, 6]]))
    assert (len(model.wide.table), len(model.embeddings.table)) == (3, 1)


def test_din_pools_the_history_by_attention_over_the_rows_of_items():
    model = build("DIN", entry="count_filter_entry:1", init_std=1.0)
    ids = mh.Ragged.from_lists([[[7, 99], [1], [8, 7, 9]], [[8], [1], []], [[], [], [9]]])
    vectors = model.embed(ids, None)
    assert model.items.table.ids().tolist() == [7, 8, 9]
    query, keys = model.items.table.get(7), model.items.table.get([8, 7, 9])
    same = torch.tensor([0.0, 1.0, 0.0])
    marked = keys + same[:, None] * model.attention.mark
    pairs = torch.cat([query.expand(3, -1), marked, query * keys], 1)
    shares = (6 * keys @ query + same + model.attention.score(pairs)).softmax(0)
    torch.testing.assert_close(vectors[0, 2], shares @ marked)
    torch.testing.assert_close(vectors[0, 0], query + model.embeddings.table.get(99))
    torch.testing.assert_close(vectors[2, 2], keys[2])
    assert not vectors[1, 2].any()


@pytest.mark.parametrize("name", mh.deep.__all__)
def test_hashed_weights_are_all_that_ids_take(name):
    model = build(name, hashed_weights=1001)
    model(torch.randint(2**62, (500, 3))).sum().backward()
    tables, _ = mh.split_parameters(model)
    sparse = {"wide.weight", "embeddings.weight", "items.weight"}
    assert not tables
    assert sum(x.numel() for name, x in model.named_parameters() if name in sparse) == 1001


def test_hashed_fields_keep_the_same_id_apart():
    model = mh.deep.FM(2, hashed_weights=10_000)
    first, second = model.embed(mh.Ragged.from_lists([[[7], [7]]]), None)[0]
    assert not torch.equal(first, second)
