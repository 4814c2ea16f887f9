"""A vector for each common item: the leading eigenvectors of X'X, by subspace iteration.

X has a row for each user, and X[u, i] is one over the root of u's items times i's users. So the
eigenvalues lie between 0 and 1.
"""

import math
from typing import NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from manyhot.arrays import Array
from manyhot.kernels.compiler.access import LINE_BYTES
from manyhot.kernels.compiler.jit import inline, kernel
from manyhot.kernels.compiler.simd import load, prefetch, splat, store
from manyhot.recommending.histories import blocks_of
from manyhot.recommending.names import starts_of
from manyhot.recommending.neighbours import Pairs
from manyhot.threads import map_in_order

_MOST_ITEMS = 100_000
_MOST_RANK = 256
_ITEMS_PER_RANK = 4
_PRODUCTS, _PRODUCTS_FROM_EARLIER = 7, 2
# The vectors are made orthogonal again before their sizes drift further apart than this.
_MOST_SPREAD = 500
_LEAST_SQUARE = 1e-7
# So many columns of all the vectors stay in the cache.
_LANES = 32
_AHEAD = 24
_ROWS_PER_BLOCK = 2048


class Subspace(NamedTuple):
    """Items' vectors, with the leading eigenvector first. `edge` is about the last one's value."""

    vectors: Array
    edge: float


class _UserItemMatrix(NamedTuple):
    """X, without the columns of the items that get no vector."""

    starts: Array
    items: Array
    weights: Array  # one over each user's number of items
    scales: Array


def aligned_zeros(*shape: int) -> Array:
    """Floats that start on a cache line, and take no memory until they are written."""
    spare = np.zeros(math.prod(shape) + LINE_BYTES // 4, np.float32)
    return np.ndarray(shape, np.float32, spare, -spare.ctypes.data % LINE_BYTES)


def leading_subspace(pairs: Pairs, earlier: Subspace | None, seed: int, threads: int) -> Subspace:
    """Iterate from random vectors or, in place, from the `earlier` ones of nearly the same rows."""
    vectors, edge = earlier or (_random_vectors(len(pairs.scales), seed), 0.0)
    left = _PRODUCTS_FROM_EARLIER if earlier else _PRODUCTS
    rows = _common_rows(pairs, len(vectors))
    # BLAS rounds by how its own threads divide the work, so ours divide it, into fixed blocks.
    with threadpool_limits(1, "blas"):
        while left:
            # The unwanted eigenvalues shrink quickest when they lie around zero.
            shift = edge / 2
            products = min(_safe_products(shift), left)
            _multiply(rows, vectors, shift, products, threads)
            edge = min(_orthonormalise(vectors, threads) ** (1 / products) + shift, 1.0)
            left -= products
    return Subspace(vectors, edge)


def _random_vectors(items: int, seed: int) -> Array:
    rank = min(_MOST_RANK, _LANES * math.ceil(items / _ITEMS_PER_RANK / _LANES))
    vectors = np.random.default_rng(seed).random((min(items, _MOST_ITEMS), rank), np.float32)
    vectors -= 0.5
    vectors *= math.sqrt(12 / len(vectors))  # A uniform number has a variance of 1/12.
    return vectors


def _safe_products(shift: float) -> int:
    if shift == 0:
        return 1
    growth = max((1 - shift) / shift, 2)
    return max(int(math.log(_MOST_SPREAD, growth)), 1)


def _common_rows(pairs: Pairs, items: int) -> _UserItemMatrix:
    is_common = pairs.items < items
    weights = 1 / np.maximum(np.diff(pairs.starts), 1).astype(np.float32)
    starts = starts_of(is_common)[pairs.starts]
    return _UserItemMatrix(starts, pairs.items[is_common], weights, pairs.scales[:items])


def _multiply(
    rows: _UserItemMatrix, vectors: Array, shift: float, products: int, threads: int
) -> None:
    """Multiply the vectors by X'X less `shift`, in place."""

    def multiply(worker: int) -> None:
        scaled, sums = aligned_zeros(2, len(vectors), _LANES)
        for first in range(worker * _LANES, vectors.shape[1], threads * _LANES):
            _multiply_columns(rows, vectors, first, shift, products, scaled, sums)

    list(map_in_order(multiply, range(min(threads, vectors.shape[1] // _LANES)), threads))


def _orthonormalise(vectors: Array, threads: int) -> float:
    """Make the vectors orthonormal, in place. Returns their least singular value."""
    blocks = [vectors[rows] for rows in blocks_of(len(vectors), _ROWS_PER_BLOCK)]
    gram = np.zeros((vectors.shape[1],) * 2)
    for part in map_in_order(lambda block: block.T @ block, blocks, threads):
        gram += part
    squares, directions = np.linalg.eigh(gram)
    sizes = np.sqrt(np.maximum(squares, _LEAST_SQUARE * squares[-1] + np.finfo(np.float32).tiny))
    turn = np.ascontiguousarray((directions / sizes)[:, ::-1], np.float32)
    list(map_in_order(lambda block: np.copyto(block, block @ turn), blocks, threads))
    return float(sizes[0])


@kernel
def _multiply_columns(
    rows: _UserItemMatrix,
    vectors: Array,
    first: int,
    shift: float,
    products: int,
    scaled: Array,
    sums: Array,
) -> None:
    """Multiply the _LANES columns from `first` on. `scaled` holds them times the items' scales."""
    rank, scales = vectors.shape[1], rows.scales
    for item in range(len(vectors)):
        store(scaled, item * _LANES, load(vectors, item * rank + first, _LANES) * scales[item])
    for _ in range(products):
        _add_users_means(rows, scaled, sums)
        for item in range(len(vectors)):
            product = load(sums, item * _LANES, _LANES) * (scales[item] * scales[item])
            store(scaled, item * _LANES, product - load(scaled, item * _LANES, _LANES) * shift)
            store(sums, item * _LANES, splat(np.float32(0), _LANES))
    for item in range(len(vectors)):
        store(vectors, item * rank + first, load(scaled, item * _LANES, _LANES) / scales[item])


@inline
def _add_users_means(rows: _UserItemMatrix, scaled: Array, sums: Array) -> None:
    items = rows.items
    for user in range(len(rows.weights)):
        mean = splat(np.float32(0), _LANES)
        for row in range(rows.starts[user], rows.starts[user + 1]):
            coming = items[np.uint64(min(row + _AHEAD, len(items) - 1))] * _LANES
            for at in (coming, coming + _LANES // 2):
                prefetch(scaled, at)
                prefetch(sums, at)
            mean += load(scaled, items[np.uint64(row)] * _LANES, _LANES)
        mean = mean * rows.weights[user]
        for item in items[rows.starts[user] : rows.starts[user + 1]]:
            store(sums, item * _LANES, load(sums, item * _LANES, _LANES) + mean)
