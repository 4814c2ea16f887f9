import copy
import operator
import pickle

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from manyhot import Ragged

pytestmark = pytest.mark.filterwarnings(
    "ignore:Sparse CSR tensor support", "ignore:.*nested tensors"
)
ROWS = [[1.0, 2.0], [], [3.0], [4.0, 5.0, 6.0]]
GRID = [[[1, 2], [], [3]], [[4], [5, 6], []]]


@st.composite
def raggeds(draw, axes=(1, 3), trailing=((), (2,), (2, 3))):
    shape = draw(st.lists(st.integers(0, 3), min_size=axes[0], max_size=axes[1]))
    count = int(np.prod(shape))
    lengths = draw(st.lists(st.integers(0, 3), min_size=count, max_size=count))
    offsets = torch.tensor([0, *lengths]).cumsum(0)
    sizes = (sum(lengths), *draw(st.sampled_from(trailing)))
    values = torch.arange(int(np.prod(sizes))).reshape(sizes)
    dtype = draw(st.sampled_from([torch.int64, torch.float32, torch.uint64]))
    return Ragged(
        values.to(dtype), offsets.to(draw(st.sampled_from([torch.int32, torch.int64]))), shape
    )


def assert_same(actual, expected):
    assert (actual.shape, actual.offsets.tolist()) == (expected.shape, expected.offsets.tolist())
    assert actual.dtype == expected.dtype
    assert torch.equal(actual.values, expected.values)


@pytest.mark.parametrize("lists", [ROWS, GRID, [], [[]], [[[], []]], [[2**63 - 1], [-(2**63)]]])
def test_lists(lists):
    ragged = Ragged.from_lists(lists)
    assert ragged.tolist() == lists
    assert len(ragged) == len(lists)
    for twin in (copy.deepcopy(ragged), pickle.loads(pickle.dumps(ragged))):
        assert_same(twin, ragged)


def test_lists_of_vectors():
    lists = [[[1, 2], [3, 4]], [], [[5, 6]]]
    ragged = Ragged.from_lists(lists, torch.float64, trailing_axes=1)
    assert (ragged.shape, ragged.values.shape, ragged.tolist()) == ((3,), (3, 2), lists)
    with pytest.raises(ValueError, match="trailing_axes"):
        Ragged.from_lists(lists)


def test_to_leaves_the_offsets_integers():
    moved = Ragged.from_lists(ROWS).to("meta", torch.float16)
    assert (moved.dtype, moved.offsets.dtype, moved.offsets.is_meta) == (
        torch.float16,
        torch.int64,
        True,
    )


@pytest.mark.parametrize(
    ("error", "offsets", "shape"),
    [
        (ValueError, [0, 2, 1, 3], None),
        (ValueError, [0, 4], None),
        (ValueError, [0, 2], None),
        (ValueError, [1, 3], None),
        (ValueError, [[0, 3]], None),
        (ValueError, [0, 1, 3], (3,)),
        (ValueError, [0, 1, 3], (-1, -2)),
        (TypeError, [0, 1, 3], (2.0,)),
        (TypeError, [0.0, 3.0], None),
    ],
)
def test_bad_structure(error, offsets, shape):
    with pytest.raises(error):
        Ragged(torch.ones(3), torch.tensor(offsets), shape)


@pytest.mark.parametrize(
    "name", ["add", "sub", "mul", "truediv", "pow", "lt", "le", "gt", "ge", "eq", "ne"]
)
def test_arithmetic_and_comparisons(name):
    function, ragged = getattr(operator, name), Ragged.from_lists(ROWS)
    per_row = torch.tensor([[2.0], [0.0], [3.0], [5.0]])
    for other, flat in [
        (2, 2),
        (np.float32(3), 3),
        (torch.tensor(4.0), 4),
        (Ragged.from_lists(ROWS) / 2 + 1, ragged.values / 2 + 1),
        (per_row, torch.tensor([2.0, 2, 3, 5, 5, 5])),
    ]:
        assert_same(function(ragged, other), ragged.with_values(function(ragged.values, flat)))
        assert_same(function(other, ragged), ragged.with_values(function(flat, ragged.values)))


def test_broadcasting_over_trailing_axes_and_fields():
    grid = Ragged.from_lists(GRID)
    assert (grid * torch.tensor([[1], [0], [-1]])).values.tolist() == [1, 2, -3, 4, 0, 0]
    vectors = grid.with_values(torch.ones(6, 2)) * torch.tensor([1, 10]) * -abs(-grid)
    assert vectors[0, 0].tolist() == [[-1, -10], [-2, -20]]
    assert (~(grid > 1) | (grid % 2 == 0) & (grid // 3 == 2)).values.tolist() == [1, 0, 0, 0, 0, 1]


def test_operands_that_do_not_line_up():
    ragged = Ragged.from_lists(ROWS)
    others = Ragged.from_lists(ROWS[::-1]), ragged.reshape(2, 2), torch.ones(6), torch.ones(3, 1)
    for other in others:
        with pytest.raises(ValueError, match=r"same shape|broadcast"):
            ragged + other
    with pytest.raises(ValueError, match="neither true nor false"):
        bool(ragged == ragged)
    with pytest.raises(TypeError):
        ragged + "1"


@given(raggeds(), st.data())
def test_slices_match_lists(ragged, data):
    index = data.draw(st.slices(len(ragged)).filter(lambda x: (x.step or 1) > 0))
    assert ragged[index].tolist() == ragged.tolist()[index]
    assert [row.tolist() for row in ragged] == ragged.tolist()


def test_indexing():
    rows, grid = Ragged.from_lists(ROWS), Ragged.from_lists(GRID)
    assert rows[-1].tolist() == ROWS[-1]
    assert rows[[3, 0, 3]].tolist() == [ROWS[3], ROWS[0], ROWS[3]]
    assert rows[rows.lengths() == 1].tolist() == [[3]]
    assert grid[:, 1].tolist() == [[], [5, 6]]
    assert rows[2:].values.data_ptr() == rows.values[2:].data_ptr()
    for index in (4, -5, [4], (0, 0)):
        with pytest.raises(IndexError):
            rows[index]


def test_reshape():
    grid = Ragged.from_lists(GRID)
    assert grid.reshape(-1).tolist() == GRID[0] + GRID[1]
    assert grid.reshape((3, -1)).lengths().tolist() == [[2, 0], [1, 1], [2, 0]]
    for shape in ((4, -1), (-1, -1), (5,)):
        with pytest.raises(ValueError, match="does not hold"):
            grid.reshape(shape)


@given(raggeds())
def test_padded_and_arrow_round_trips(ragged):
    assert_same(Ragged.from_padded(ragged.to_padded(), ragged.lengths()), ragged)
    array = ragged.to_arrow()
    array.validate(full=True)
    assert array.to_pylist() == ragged.tolist()
    assert_same(Ragged.from_arrow(array), ragged)


def test_padding():
    ragged = Ragged.from_lists([[1, 2], []])
    assert ragged.to_padded(-1, 3).tolist() == [[1, 2, -1], [-1, -1, -1]]
    with pytest.raises(ValueError, match="does not fit"):
        ragged.to_padded(length=1)
    for lengths in ([3, 0], [-1, 1], [1]):
        with pytest.raises(ValueError, match="must"):
            Ragged.from_padded(torch.ones(2, 2), torch.tensor(lengths))


def test_arrow_slices_chunks_and_nulls():
    array = pa.array([[9], [2**62 + 1, 2], None, [3]])
    chunks = pa.chunked_array([array[1:], array[:1]])
    assert Ragged.from_arrow(chunks).tolist() == [[2**62 + 1, 2], [], [3], [9]]
    assert Ragged.from_arrow(pa.array([[], None])).tolist() == [[], []]
    with pytest.raises(ValueError, match="null"):
        Ragged.from_arrow(pa.array([[1, None]]))
    for bad in (pa.array([["a"]]), pa.array([1]), [[1]]):
        with pytest.raises(TypeError):
            Ragged.from_arrow(bad)


@given(raggeds(axes=(1, 1), trailing=[()]))
def test_csr_and_scipy_round_trips(ragged):
    ragged = ragged.to(torch.float64)
    assert_same(Ragged.from_csr(ragged.to_csr()), ragged)
    assert_same(Ragged.from_scipy(ragged.to_scipy()), ragged)
    assert torch.equal(ragged.to_csr().to_dense(), ragged.to_padded())
    assert np.array_equal(ragged.to_scipy().toarray(), ragged.to_padded())


def test_csr_columns_and_batches():
    grid = Ragged.from_lists(GRID)
    matrix = (grid * 10).to_csr(grid, 8)
    assert (matrix.shape, int(matrix.to_dense()[1, 1, 6])) == ((2, 3, 8), 60)
    assert_same(Ragged.from_csr(matrix, columns=True), grid)
    assert_same(Ragged.from_scipy(grid[0].to_scipy(grid[0]), columns=True), grid[0])
    with pytest.raises(ValueError, match="as many entries"):
        grid.reshape(6, 1).to_csr()
    with pytest.raises(ValueError, match="sorted"):
        grid.to_csr(9 - grid)
    with pytest.raises(IndexError):
        grid.to_csr(grid, 6)


def test_nested_tensors():
    ragged = Ragged.from_lists(ROWS)
    assert [row.tolist() for row in ragged.to_nested().unbind()] == ROWS
    for layout in (torch.jagged, torch.strided):
        assert_same(
            Ragged.from_nested(torch.nested.nested_tensor(list(ragged), layout=layout)), ragged
        )
    starts, lengths = torch.zeros(4, dtype=torch.int64), ragged.lengths()
    with_holes = torch.nested.narrow(ragged.to_padded(), 1, starts, lengths, layout=torch.jagged)
    assert_same(Ragged.from_nested(with_holes), ragged)


@pytest.mark.parametrize(
    "round_trip",
    [
        lambda x: Ragged.from_csr(x.to_csr()),
        lambda x: Ragged.from_nested(x.to_nested()),
        lambda x: Ragged.from_padded(x.to_padded(), x.lengths()),
        lambda x: x[[3, 2, 1, 0]][[3, 2, 1, 0]],
    ],
)
def test_gradients_pass_through(round_trip):
    ragged = Ragged.from_lists(ROWS)
    ragged.values.requires_grad_()
    round_trip(ragged).values.square().sum().backward()
    assert torch.equal(ragged.values.grad, 2 * ragged.values)


def test_inside_a_graph():
    def function(ragged, offsets, per_row):
        twin = Ragged(ragged.values * 2, offsets)
        shifted = (1 - ragged * twin + per_row).to(torch.float64)
        return shifted[1:].reshape(-1, 1), (shifted > 0).to_padded(length=3), twin[-1]

    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    for lists in (ROWS, ROWS * 3):
        ragged = Ragged.from_lists(lists)
        inputs = ragged, ragged.offsets.clone(), torch.randn(len(lists), 1)
        for pair in zip(compiled(*inputs), function(*inputs), strict=True):
            assert pair[0].tolist() == pair[1].tolist()
    with pytest.raises(RuntimeError, match="same shape and row lengths"):
        compiled(ragged, Ragged.from_lists(lists[::-1]).offsets, inputs[2])


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_tensor_may_stand_on_either_side(is_compiled):
    names = "add sub mul truediv floordiv mod pow lt le gt ge eq ne and_ or_".split()  # noqa: SIM905
    operators = [getattr(operator, name) for name in names]

    def both_ways(x, y):
        return [result for f in operators for result in (f(x, y), f(y, x))]

    ragged, per_row = Ragged.from_lists([[1, 2], [], [3, 5]]), torch.tensor([[2], [9], [3]])
    function = torch.compile(both_ways, fullgraph=True, backend="eager", disable=not is_compiled)
    expected = both_ways(ragged.values, torch.tensor([2, 2, 3, 3]))
    torch.testing.assert_close([x.values for x in function(ragged, per_row)], expected)


@given(st.lists(st.lists(st.integers(1, 9), max_size=6), min_size=1), st.integers(0, 7))
def test_last_and_padding_on_either_side_are_as_for_lists(rows, n):
    last = Ragged.from_lists(rows).last(n)
    cut = [row[max(len(row) - n, 0) :] for row in rows]
    assert last.tolist() == cut
    assert last.to_padded(-1, n).tolist() == [row + [-1] * (n - len(row)) for row in cut]
    assert last.to_padded(length=n, left=True).tolist() == [[0] * (n - len(x)) + x for x in cut]
