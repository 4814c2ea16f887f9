import numpy as np
import pandas as pd
import pytest

import manyhot as mh
from manyhot.data.synthetic import write_synthetic_log


@pytest.mark.parametrize("rows", [3000, 30_000])
def test_two_deviations_cover_the_truth_where_most_ids_are_rare(tmp_path, rows):
    def day(number, count):
        logits, _ = write_synthetic_log(tmp_path / "log.csv", count, number)
        return pd.read_csv(tmp_path / "log.csv", dtype={"user": str}), logits

    model = mh.Classifier().fit(day(3, rows)[0], "click")
    later, truth = day(4, 5000)
    is_covered = np.abs(model.decision_function(later) - truth) < 2 * model.uncertainty(later)
    assert is_covered.mean() == pytest.approx(0.95, abs=0.03)
