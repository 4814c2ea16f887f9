from hypothesis import given, settings
from hypothesis import strategies as st

from manyhot.data.cells import cells_of
from manyhot.data.kernels.values import DECIMAL, INTEGER


def digit_by_digit(whole, fraction):
    """Saved models depend on this very rounding."""
    value = 0.0
    for digit in whole + fraction:
        value = value * 10 + int(digit)
    return value / 10.0 ** len(fraction)


@settings(deadline=None)
@given(st.lists(st.tuples(st.integers(0, 10**36), st.text("0019", max_size=20)), min_size=1))
def test_digits_taken_eight_at_a_time_round_as_single_ones_do(numbers):
    parts = [(str(whole), fraction) for whole, fraction in numbers]
    texts = [f"-{whole}.{fraction}".rstrip(".") for whole, fraction in parts]
    kinds, amounts, _ = cells_of(texts, ["x"], "").numbers("x")
    assert amounts.tolist() == [-digit_by_digit(*part) for part in parts]
    for kind, amount, (_, fraction) in zip(kinds, amounts, parts, strict=True):
        is_whole = not fraction.strip("0") or (1 <= -amount < 1e15 and amount.is_integer())
        assert kind == (INTEGER if is_whole else DECIMAL)
