import numpy as np
import pytest

from manyhot.fusion.numba_printer import inline_rule
from manyhot.fusion.trace import trace
from manyhot.kernels.compiler import simd
from manyhot.kernels.compiler.jit import kernel


def scaled_step(weight, grad, accumulator, cleared, decay):
    if decay is not None:
        grad = grad + decay * weight
    accumulator += (grad * grad).mean(axis=-1, keepdims=True)
    weight -= grad / np.sum(abs(grad) + accumulator, axis=-1, keepdims=True)
    cleared[:] = 0


@pytest.mark.parametrize("lanes", [1, 5, 16])
def test_a_row_is_one_vector_beside_its_single_numbers(lanes):
    program = trace(scaled_step, absent={"decay"})
    assert list(program.writes) == ["weight", "accumulator", "cleared"]
    rule = inline_rule(program, "float64")

    @kernel
    def apply(weight, grad, accumulator, cleared):
        vectors = simd.load(weight, 0, lanes), simd.load(grad, 0, lanes)
        new = rule(*vectors, accumulator[0], simd.load(cleared, 0, lanes))
        simd.store(weight, 0, new[0])
        accumulator[0] = new[1]
        simd.store(cleared, 0, new[2])

    actual = [np.random.default_rng(i).random(n) for i, n in enumerate([lanes, lanes, 1, lanes])]
    expected = [x.copy() for x in actual]
    apply(*actual)
    scaled_step(*expected, None)
    np.testing.assert_allclose(np.concatenate(actual), np.concatenate(expected))
