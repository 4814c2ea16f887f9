"""The product of two matrices, for dense layers.

NumPy's would start BLAS's threads on every core, and round a row differently in batches of
different sizes. This one stays on the caller's thread, and gives each row one result.
"""

from manyhot.arrays import Array
from manyhot.kernels.compiler.jit import inline, kernel
from manyhot.kernels.compiler.simd import load, multiply_add, store

_LANES = 16
# A tile of outputs is two vectors wide and four rows high, which the registers can hold.
TILE_WIDTH = 2 * _LANES
_TILE_ROWS = 4


@inline
def _load_pair(array: Array, at: int) -> tuple[Array, Array]:
    return load(array, at, _LANES), load(array, at + _LANES, _LANES)


@inline
def _store_pair(array: Array, at: int, pair: tuple[Array, Array]) -> None:
    store(array, at, pair[0])
    store(array, at + _LANES, pair[1])


@inline
def _add_product(
    sums: tuple[Array, Array], weights: tuple[Array, Array], factor: float
) -> tuple[Array, Array]:
    return multiply_add(weights[0], factor, sums[0]), multiply_add(weights[1], factor, sums[1])


@kernel
def multiply(x: Array, weight: Array, bias: Array, out: Array) -> None:
    """Write `x @ weight + bias` in float32. All but `x` are contiguous, and whole tiles wide."""
    width, last = out.shape[1], len(x) - 1
    for top in range(0, len(x), _TILE_ROWS):
        # A tile that passes the end repeats the last row.
        rows = top, min(top + 1, last), min(top + 2, last), min(top + 3, last)
        for column in range(0, width, TILE_WIDTH):
            first = second = third = fourth = _load_pair(bias, column)
            for i in range(x.shape[1]):
                weights = _load_pair(weight, i * width + column)
                first = _add_product(first, weights, x[rows[0], i])
                second = _add_product(second, weights, x[rows[1], i])
                third = _add_product(third, weights, x[rows[2], i])
                fourth = _add_product(fourth, weights, x[rows[3], i])
            _store_pair(out, rows[0] * width + column, first)
            _store_pair(out, rows[1] * width + column, second)
            _store_pair(out, rows[2] * width + column, third)
            _store_pair(out, rows[3] * width + column, fourth)
