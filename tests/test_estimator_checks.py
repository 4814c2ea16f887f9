"""scikit-learn's own checks of its conventions."""

from sklearn.utils.estimator_checks import parametrize_with_checks

import manyhot as mh

REASON = "rows are learned in turn, so a heavy row is not quite the same as its repeats"
EXCUSED = {
    "check_sample_weight_equivalence_on_dense_data": REASON,
    "check_sample_weight_equivalence_on_sparse_data": REASON,
}


@parametrize_with_checks(
    [mh.Classifier(), mh.Regressor()], expected_failed_checks=lambda _: EXCUSED
)
def test_the_conventions_hold(estimator, check):
    check(estimator)
