import numpy as np
import pytest

from manyhot.models.deep.scoring_layers import Layer


@pytest.mark.parametrize("rows", [0, 1, 4, 7])
@pytest.mark.parametrize(("inputs", "outputs"), [(1, 1), (40, 32), (9, 70)])
def test_a_layer_is_a_product_that_gives_each_row_one_result(rows, inputs, outputs):
    random = np.random.default_rng(0)
    x, weight = random.normal(size=(rows, inputs)), random.normal(size=(outputs, inputs))
    bias = random.normal(size=outputs)
    layer = Layer(weight, bias)
    np.testing.assert_allclose(layer(x), x @ weight.T + bias, atol=1e-5)
    for row in range(rows):
        np.testing.assert_array_equal(layer(x[row : row + 1])[0], layer(x)[row])
