"""The dense layers of the models, in float32.

BLAS rounds a row differently in batches of different sizes, and on different numbers of threads.
Here each number of a result is one sum, taken in one order.
"""

import numpy as np

from manyhot.arrays import Array
from manyhot.kernels.compiler import parallel
from manyhot.kernels.compiler.access import read, write
from manyhot.kernels.compiler.jit import inline, kernel
from manyhot.kernels.compiler.simd import multiply_add, splat

# A tile of a product is four rows of this many numbers, which the registers can hold.
_TILE_WIDTH = 32
_TILE_ROWS = 4
# A sum over a batch is taken in pieces of this many rows, which stay in the cache.
_PIECE_ROWS = 256
# Reading a number takes about as long as this many multiplications in a tile.
_PRODUCTS_PER_READ = 8
_FIELD_LANES = 8


def product(x: Array, matrix: Array, bias: Array, threads: int) -> Array:
    """`x @ matrix + bias`. The last two are contiguous."""
    x = np.ascontiguousarray(x, np.float32)
    out = np.empty((len(x), len(bias)), np.float32)
    threads = parallel.threads_for(len(x) * matrix.size // _PRODUCTS_PER_READ, threads)
    parallel.run(_product, -(-len(x) // _TILE_ROWS), threads, x, matrix, bias, out)
    return out


def transposed_product(x: Array, y: Array, threads: int) -> Array:
    """`x.T @ y`, of matrices with a row for each of a batch. `y` is contiguous."""
    x = np.ascontiguousarray(x, np.float32)
    pieces = np.empty((-(-len(x) // _PIECE_ROWS), x.shape[1], y.shape[1]), np.float32)
    threads = parallel.threads_for(x.size * y.shape[1] // _PRODUCTS_PER_READ, threads)
    parallel.run(_transposed_product, len(pieces), threads, x, y, pieces)
    total: Array = pieces[0] if len(pieces) == 1 else pieces.sum(0)
    return total


def field_pairs(vectors: Array, apart: Array, threads: int) -> tuple[Array, Array]:
    """The sum over the fields of `vectors`, and its square less `apart` times their squares."""
    sums, pairs = np.empty((2, len(vectors), vectors.shape[2]), np.float32)
    threads = parallel.threads_for(vectors.size, threads)
    parallel.run(_field_pairs, len(vectors), threads, vectors, apart, sums, pairs)
    return sums, pairs


def field_pairs_backward(
    vectors: Array, apart: Array, sums: Array, grad: Array, threads: int
) -> Array:
    out = np.empty_like(vectors)
    threads = parallel.threads_for(vectors.size, threads)
    parallel.run(_field_pairs_backward, len(vectors), threads, vectors, apart, sums, grad, out)
    return out


@inline
def _write_tile(
    x: Array,
    starts: tuple[int, int, int, int],
    step: int,
    matrix: Array,
    column: int,
    initial: Array,
    out: Array,
    rows: tuple[int, int, int, int],
) -> None:
    """Four `rows` of `out`, from `column` on. Their factors lie in `x` at `starts`, by `step`."""
    width = matrix.shape[1]
    count = width - column
    first = second = third = fourth = initial
    factors = x.flat
    for i in range(len(matrix)):
        terms = read(matrix, i * width + column, count, initial)
        first = multiply_add(terms, factors[starts[0] + i * step], first)
        second = multiply_add(terms, factors[starts[1] + i * step], second)
        third = multiply_add(terms, factors[starts[2] + i * step], third)
        fourth = multiply_add(terms, factors[starts[3] + i * step], fourth)
    write(out, rows[0] * width + column, count, first)
    write(out, rows[1] * width + column, count, second)
    write(out, rows[2] * width + column, count, third)
    write(out, rows[3] * width + column, count, fourth)


@inline
def _tile_rows(top: int, length: int) -> tuple[int, int, int, int]:
    """A tile that passes the end repeats the last row."""
    last = length - 1
    return top, min(top + 1, last), min(top + 2, last), min(top + 3, last)


@kernel
def _product(start: int, stop: int, x: Array, matrix: Array, bias: Array, out: Array) -> None:
    rows = slice(start * _TILE_ROWS, stop * _TILE_ROWS)
    write_product(x[rows], matrix, bias, out[rows])


@inline
def write_product(x: Array, matrix: Array, bias: Array, out: Array) -> None:
    """`product`, for a kernel. All arrays are contiguous."""
    depth = x.shape[1]
    zero = splat(np.float32(0), _TILE_WIDTH)
    for top in range(0, len(x), _TILE_ROWS):
        rows = _tile_rows(top, len(x))
        starts = rows[0] * depth, rows[1] * depth, rows[2] * depth, rows[3] * depth
        for column in range(0, len(bias), _TILE_WIDTH):
            initial = read(bias, column, len(bias) - column, zero)
            _write_tile(x, starts, 1, matrix, column, initial, out, rows)


@kernel
def _transposed_product(start: int, stop: int, x: Array, y: Array, pieces: Array) -> None:
    for piece in range(start, stop):
        rows = slice(piece * _PIECE_ROWS, (piece + 1) * _PIECE_ROWS)
        write_transposed_product(x[rows], y[rows], pieces[piece])


@inline
def write_transposed_product(x: Array, y: Array, out: Array) -> None:
    """`transposed_product` in one piece, for a kernel. All arrays are contiguous."""
    height = x.shape[1]
    zero = splat(np.float32(0), _TILE_WIDTH)
    for column in range(0, y.shape[1], _TILE_WIDTH):
        for top in range(0, height, _TILE_ROWS):
            rows = _tile_rows(top, height)
            _write_tile(x, rows, height, y, column, zero, out, rows)


@kernel
def _field_pairs(
    start: int, stop: int, vectors: Array, apart: Array, sums: Array, pairs: Array
) -> None:
    _, fields, dim = vectors.shape
    zero = splat(np.float32(0), _FIELD_LANES)
    for row in range(start, stop):
        for column in range(0, dim, _FIELD_LANES):
            total = squares = zero
            for field in range(fields):
                vector = read(vectors, (row * fields + field) * dim + column, dim - column, zero)
                total += vector
                squares += vector * vector * apart[field]
            write(sums, row * dim + column, dim - column, total)
            write(pairs, row * dim + column, dim - column, total * total - squares)


@kernel
def _field_pairs_backward(
    start: int, stop: int, vectors: Array, apart: Array, sums: Array, grad: Array, out: Array
) -> None:
    _, fields, dim = vectors.shape
    zero = splat(np.float32(0), _FIELD_LANES)
    for row in range(start, stop):
        for column in range(0, dim, _FIELD_LANES):
            total = read(sums, row * dim + column, dim - column, zero)
            factor = read(grad, row * dim + column, dim - column, zero) * 2
            for field in range(fields):
                at = (row * fields + field) * dim + column
                vector = read(vectors, at, dim - column, zero)
                write(out, at, dim - column, factor * (total - vector * apart[field]))
