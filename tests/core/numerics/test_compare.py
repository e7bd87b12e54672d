import numpy as np
import pytest

from samesum.core.numerics.compare import compare_bits
from samesum.core.numerics.tolerances import compare_within, op_bound
from samesum.testing import assert_same_bits


def test_all_nans_are_equal_and_the_sign_of_zero_counts():
    actual, expected = np.array([[np.nan, 0.0, 1.0], [-np.nan, -0.0, 1.015625]], "bfloat16")
    assert compare_bits(actual, expected).differing == 2
    with pytest.raises(AssertionError, match=r"1 of 1 elements differ.*1\.0, expected 1\.015625 \(2 ULPs\)"):
        assert_same_bits(actual[2:], expected[2:])


def test_another_dtype_or_shape_is_a_failure_not_a_broadcast():
    for other in (np.zeros(3, "float16"), np.zeros(1, "float32")):
        with pytest.raises(AssertionError, match="expected float"):
            assert_same_bits(np.zeros(3, "float32"), other)


def test_a_bound_lets_a_rounding_pass_but_no_nan_and_no_5_percent():
    exact = np.linspace(1, 2, 100)
    assert not compare_within(exact.astype("bfloat16"), exact, op_bound("bfloat16", 1)).differing
    assert compare_within(exact * 1.05, exact, op_bound("bfloat16", 1)).differing == 100
    assert compare_within(exact * np.nan, exact, 0.9).differing == 100
    with pytest.raises(ValueError, match="zeros would meet a bound of 2"):
        compare_within(0 * exact, exact, 2.14)
