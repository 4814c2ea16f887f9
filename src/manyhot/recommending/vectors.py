"""A vector for each common item: the leading eigenvectors of X'X, by subspace iteration.

X has a row for each user, and X[u, i] is one over the root of u's items times i's users. So the
eigenvalues lie between 0 and 1.
"""

import math
from typing import NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from manyhot.arrays import Array
from manyhot.kernels.compiler.jit import kernel
from manyhot.kernels.compiler.simd import load, splat, store
from manyhot.recommending.histories import blocks_of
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
_ROWS_PER_BLOCK = 2048


class Subspace(NamedTuple):
    """`vectors` has the leading eigenvector first, and `edge` is about the last one's value."""

    vectors: Array
    edge: float


def leading_subspace(pairs: Pairs, earlier: Subspace | None, seed: int, threads: int) -> Subspace:
    """`earlier` is that of nearly the same rows. It is used up."""
    vectors, edge = earlier or (_random_vectors(len(pairs.scales), seed), 0.0)
    left = _PRODUCTS_FROM_EARLIER if earlier else _PRODUCTS
    # BLAS rounds by how its own threads divide the work, so ours divide it, into fixed blocks.
    with threadpool_limits(1, "blas"):
        while left:
            # The unwanted eigenvalues shrink quickest when they lie around zero.
            shift = edge / 2
            products = min(_safe_products(shift), left)
            _multiply(pairs, vectors, shift, products, threads)
            edge = min(_orthonormalise(vectors, threads) ** (1 / products) + shift, 1.0)
            left -= products
    return Subspace(vectors, edge)


def _random_vectors(items: int, seed: int) -> Array:
    rank = min(_MOST_RANK, _LANES * math.ceil(items / _ITEMS_PER_RANK / _LANES))
    vectors = np.random.default_rng(seed).random((min(items, _MOST_ITEMS), rank), np.float32)
    vectors -= 0.5
    vectors *= math.sqrt(12 / len(vectors))
    return vectors


def _safe_products(shift: float) -> int:
    if shift == 0:
        return 1
    growth = max((1 - shift) / shift, 2)
    return max(int(math.log(_MOST_SPREAD, growth)), 1)


def _multiply(pairs: Pairs, vectors: Array, shift: float, products: int, threads: int) -> None:
    """By X'X less `shift`, in place."""
    scales = pairs.scales[: len(vectors), None]

    def multiply(columns: slice) -> None:
        scaled = vectors[:, columns] * scales
        sums = np.zeros_like(scaled)
        for _ in range(products):
            _gram_product(pairs.starts, pairs.items, pairs.scales, shift, scaled, sums)
        np.divide(scaled, scales, out=vectors[:, columns])

    list(map_in_order(multiply, blocks_of(vectors.shape[1], _LANES), threads))


def _orthonormalise(vectors: Array, threads: int) -> float:
    """In place. Returns their least singular value."""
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
def _gram_product(
    starts: Array, items: Array, scales: Array, shift: float, scaled: Array, sums: Array
) -> None:
    """`scaled` is vectors times `scales`, before and after. `sums` is zero before and after."""
    zeros = splat(np.float32(0), _LANES)
    for user in range(len(starts) - 1):
        history = items[starts[user] : starts[user + 1]]
        mean = zeros
        for item in history:
            if item < len(scaled):
                mean += load(scaled, item * _LANES, _LANES)
        mean = mean * (1 / max(len(history), 1))
        for item in history:
            if item < len(scaled):
                store(sums, item * _LANES, load(sums, item * _LANES, _LANES) + mean)
    for item in range(len(scaled)):
        product = load(sums, item * _LANES, _LANES) * (scales[item] * scales[item])
        store(scaled, item * _LANES, product - load(scaled, item * _LANES, _LANES) * shift)
        store(sums, item * _LANES, zeros)
