import pytest

from manyhot.fusion.plan import View, plan_loop
from manyhot.fusion.trace import trace


def copy(out, x, unused):
    out[:] = x


@pytest.mark.parametrize(
    ("out", "x", "sizes", "layouts"),
    [
        (View((2, 3, 4), (12, 4, 1)), View((2, 3, 4), (12, 4, 1)), (24,), ["dense", "dense"]),
        (View((3, 4), (1, 3)), View((3, 4), (1, 3)), (12,), ["dense", "dense"]),
        (View((3, 4), (1, 3)), View((3, 4), (4, 1)), (4, 3), ["dense", "strided"]),
        (View((2, 3, 4), (12, 4, 1)), View((2, 1, 1), (1, 1, 1)), (2, 12), ["dense", "single"]),
        (View((9, 1), (1, 1), 5), View((5, 1), (1, 1)), (5,), ["indexed", "dense"]),
        (View((9, 2, 3), (6, 3, 1), 5), View((5, 2, 3), (6, 3, 1)), (5, 6), ["dense", "dense"]),
    ],
)
def test_the_last_axis_is_as_long_and_dense_as_can_be(out, x, sizes, layouts):
    program = trace(copy, mark_assignments=True)
    plan = plan_loop(program, {"out": out, "x": x, "unused": View((7,), (1,))})
    assert plan.sizes == sizes
    assert [operand.layout for operand in plan.loop.operands] == layouts
