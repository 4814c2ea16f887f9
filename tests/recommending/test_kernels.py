"""Each step against a plain reference."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from manyhot.recommending import neighbours
from manyhot.recommending.candidates import CANDIDATES, Room, Rules, find_candidates, find_sources
from manyhot.recommending.histories import Histories
from manyhot.recommending.largest import put_largest_first
from manyhot.recommending.metrics import by_user, popular_lists
from manyhot.recommending.names import UNKNOWN, starts_of
from manyhot.recommending.neighbours import Pairs, following, together
from manyhot.recommending.tables import LANES, TREND, Trends, build_tables
from manyhot.recommending.vectors import leading_subspace

ITEMS = 12
small_logs = st.lists(st.lists(st.integers(0, ITEMS - 1), max_size=15), min_size=1, max_size=8)


def histories_of(lists):
    items = np.array([item for own in lists for item in own], np.uint32)
    return Histories(starts_of(np.array([*map(len, lists)])), items, np.arange(len(items)) * 1.0)


def pairs_of(lists, size):
    distinct = histories_of(lists).distinct()
    return Pairs.of(distinct, np.bincount(distinct.items, minlength=size))


def dense(table, size):
    matrix = np.zeros((size, size))
    for item in range(size):
        others, values = table.of(item)
        matrix[item, others] = values
    return matrix


def clustered(users, size, seed=0):
    random = np.random.default_rng(seed)
    return [(random.integers(size // 8, size=9) * 8 + user % 8).tolist() for user in range(users)]


@given(st.lists(st.integers(0, 99), unique=True), st.integers(0, 20))
def test_the_largest_come_first(numbers, wanted):
    keys = np.array(numbers, np.int64)
    count = put_largest_first(keys, len(keys), wanted)
    assert sorted(keys[:count], reverse=True) == sorted(numbers, reverse=True)[:wanted]


@settings(max_examples=40)
@given(small_logs, st.integers(1, 3))
def test_neighbours(lists, threads):
    near, after, counts = np.zeros((ITEMS, ITEMS)), np.zeros((ITEMS, ITEMS)), np.zeros(ITEMS)
    for own in lists:
        own = [*dict.fromkeys(own[::-1])][::-1]
        counts[own] += 1
        for first, item in enumerate(own):
            for second, other in enumerate(own):
                near[item, other] += (item != other) / len(own) ** 0.5
                after[item, other] += 0.7 ** (second - first - 1) * (0 < second - first <= 10)
    scales = np.outer(counts.clip(1), counts.clip(1)) ** -0.5
    pairs = pairs_of(lists, ITEMS)
    assert dense(together(pairs, threads)[0], ITEMS) == pytest.approx(near * scales, rel=0.01)
    assert dense(following(pairs, threads), ITEMS) == pytest.approx(after * scales, rel=0.01)


def test_a_large_log_keeps_each_items_nearest_within_a_bound(monkeypatch):
    pairs = pairs_of(clustered(300, 800), 800)
    whole = dense(together(pairs, 1)[0], 800)
    monkeypatch.setattr(neighbours, "_ENTRIES_FOR_ANY_LOG", 0)
    table, _ = together(pairs, 1)
    assert 3 * len(pairs.items) < len(table.items) <= 4 * len(pairs.items) < (whole > 0).sum()
    for kept, all_ in zip(dense(table, 800), whole, strict=True):
        assert kept[kept > 0].min(initial=1) >= all_[kept == 0].max()


def test_vectors_are_the_leading_eigenvectors():
    lists, size = clustered(600, 240), 240
    matrix = np.zeros((len(lists), size))
    for user, own in enumerate(lists):
        matrix[user, own] = 1
    matrix /= np.sqrt(np.outer(matrix.sum(1), matrix.sum(0)))
    vectors, _ = leading_subspace(pairs_of(lists, size), None, 0, 2)
    rank = vectors.shape[1]
    assert vectors.T @ vectors == pytest.approx(np.eye(rank), abs=0.02)
    values = np.linalg.eigvalsh(matrix.T @ matrix)[::-1]
    found = np.square(matrix @ vectors).sum(0)
    assert found[:8] == pytest.approx(values[:8], rel=0.01)
    assert found.sum() > 0.97 * values[:rank].sum()


def test_trends_count_only_the_rows_before_a_request():
    rows = histories_of(clustered(200, 16)).distinct()
    times, items = np.array([0, 700.5, 701, 5000]), np.tile(np.arange(16, dtype=np.uint32), (4, 1))
    facts = np.zeros((4, 16, LANES), np.float32)
    trends = Trends(rows, 16)
    for part in (slice(0, 2), slice(2, 4)):
        trends.write(times[part], items[part], facts[part])
    for time, found in zip(times, facts, strict=True):
        latest = rows.items[rows.times < time][-(len(rows.items) // 100) :]
        assert found[:, TREND] == pytest.approx(np.log1p(np.bincount(latest, minlength=16)))


@pytest.mark.parametrize("repeats", [False, True])
def test_candidates_and_their_sources(repeats):
    size, lists = 4000, clustered(3000, 4000)
    tables, _ = build_tables(histories_of(lists), size, None, has_clock=False, seed=0, threads=1)
    near, room = dense(tables.together, size) + np.eye(size), Room.of(tables, has_clock=False)
    asked = histories_of(lists[:5])
    found = find_candidates(tables, asked, Rules(repeats), 0, room)
    sources, strengths = find_sources(tables, asked, found.items, 2, room)
    for own, items, first, strength in zip(lists, found.items, sources, strengths, strict=False):
        evidence = near[own].sum(0) * tables.boosts
        if not repeats:
            evidence[own] = -1
        assert np.sort(evidence[items]) == pytest.approx(np.sort(evidence)[-CANDIDATES:], abs=1e-5)
        parts = near[:, items] * np.bincount(own, minlength=size)[:, None]
        assert strength == pytest.approx(np.sort(parts, 0)[:-3:-1].T)
        assert parts[first[:, 0], np.arange(CANDIDATES)] == pytest.approx(parts.max(0))
    assert not room.sums.any()


@given(small_logs, st.integers(1, 14))
def test_popular_lists_pass_over_a_users_own_items(lists, k):
    found = popular_lists(histories_of(lists), k, ITEMS, repeats=False)
    for own, listed in zip(lists, found.tolist(), strict=True):
        assert listed == ([x for x in range(ITEMS) if x not in own] + [UNKNOWN] * k)[:k]


def test_recall_and_ndcg():
    lists = np.array([[5, 1, 2], [7, UNKNOWN, UNKNOWN]])
    recall, ndcg = by_user(lists, histories_of([[1, 2, 8, 9], [7]]), 3)
    second, third = 1 / np.log2(3), 1 / 2
    assert recall == pytest.approx([0.5, 1])
    assert ndcg == pytest.approx([(second + third) / (1 + second + third), 1])
