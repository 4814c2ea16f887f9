import numpy as np
import pytest

from manyhot.data.batch import Batch
from manyhot.models.linear.keys import find_keys


@pytest.mark.parametrize(
    ("count", "distinct"), [(0, 1), (1, 1), (700, 3), (5000, 900), (5000, 2**62)]
)
def test_each_feature_points_at_its_key_among_the_distinct_ones(count, distinct):
    random = np.random.default_rng(0)
    for _ in range(2):  # The second time, the working space holds other keys.
        fields, ids = (
            random.integers(3, size=count, dtype="i4"),
            random.integers(distinct, size=count),
        )
        rows = np.array([0, count]), fields, ids, np.ones(count, "f4"), np.zeros(1), np.ones(1)
        keys = find_keys(Batch(*rows))
        wanted = list(dict.fromkeys(zip(fields, ids, strict=True)))
        assert list(zip(keys.fields, keys.ids, strict=True)) == wanted
        assert (keys.fields[keys.places] == fields).all() and (keys.ids[keys.places] == ids).all()
        assert (keys.repeats == np.bincount(keys.places)).all()
