import re

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays, floating_dtypes

from onnxconform import UsageError
from onnxconform.core.compare import Output, compare
from onnxconform.core.tolerance import Tolerance

NAN, INF = np.nan, np.inf


def message(expected, actual, dtype=np.float32, **tolerance):
    outputs = [Output("out", np.asarray(expected, dtype))]
    difference = compare(outputs, [np.asarray(actual, dtype)], Tolerance(**tolerance))
    return difference and difference.message


def test_count_comes_before_dtype_and_dtype_before_shape():
    expected = [Output("out", np.zeros(2, np.float32))]
    wrong = np.zeros(3, np.int64)
    assert "count differs: got 2, expected 1" in compare(expected, [wrong] * 2, Tolerance()).message
    assert "got int64, expected float32" in compare(expected, [wrong], Tolerance()).message


@pytest.mark.parametrize("actual", [1, [1], [[1, 1]]])
def test_never_broadcasts(actual):
    assert "shape differs" in message([1, 1], actual)


@pytest.mark.parametrize(
    ("expected", "actual"), [(NAN, 0), (0, NAN), (INF, -INF), (INF, 3e38), (3e38, INF), (NAN, INF)]
)
def test_non_finite_values_must_be_in_the_same_places(expected, actual):
    assert "same places" in message([1, expected], [1, actual], rtol=10, atol=1e30)


def test_integers_are_exact_past_the_precision_of_floats():
    assert "got 9007199254740992" in message([2**53 + 1], [2**53], np.int64, atol=5)


@pytest.mark.parametrize(
    ("dtype", "tolerated", "refused"),
    [
        (np.float64, 5e-7, 5e-6),
        (np.float32, 5e-4, 5e-3),
        (np.float16, 5e-3, 2e-2),
        (ml_dtypes.bfloat16, 2e-2, 6e-2),
        (np.complex64, 5e-4j, 5e-3j),
    ],
)
def test_each_dtype_has_its_own_tolerance(dtype, tolerated, refused):
    assert message([1], [1 + tolerated], dtype) is None
    assert "values differ" in message([1], [1 + refused], dtype)


def test_an_output_of_tiny_values_is_really_compared():
    assert "values differ" in message([1e-12, 2e-12], [1.01e-12, 2e-12])


def test_names_the_count_and_the_worst_element():
    text = message([[1, 2], [3, 4]], [[1, 2.1], [7, 4]])
    assert "2 of 4 values differ" in text
    assert "worst at [1, 0]: got 7.0, expected 3.0" in text


def test_a_python_number_may_come_in_any_width_of_its_kind():
    expected = [Output("out", np.array(3), is_number=True)]
    assert compare(expected, [np.array(3, np.int32)], Tolerance()) is None
    assert "dtype differs" in compare(expected, [np.array(3.0)], Tolerance()).message


def test_a_miss_in_a_later_block_is_found():
    actual = np.ones(3_000_000)
    actual[-1] = 2
    assert "worst at [2999999]" in message(np.ones(actual.size), actual)


@pytest.mark.parametrize("bad", [-1, NAN, INF, "0.1"])
def test_a_tolerance_that_would_pass_anything_or_nothing_is_refused(bad):
    with pytest.raises(UsageError, match="atol"):
        Tolerance(atol=bad)


@given(arrays(floating_dtypes(endianness="="), array_shapes(min_dims=0, min_side=0)))
def test_every_array_equals_itself(array):
    assert message(array, array, array.dtype) is None


@given(st.lists(st.tuples(st.floats(0.5, 100), st.floats(0.01, 50)), min_size=1))
def test_the_suggested_tolerances_pass_and_are_the_least(pairs):
    expected = [value for value, _ in pairs]
    actual = [value * (1 + error) for value, error in pairs]
    text = message(expected, actual)
    atol, rtol = map(float, re.search(r"pass with atol=(\S+) or rtol=(\S+)", text).groups())
    assert message(expected, actual, atol=atol) is None
    assert message(expected, actual, rtol=rtol) is None
    assert message(expected, actual, atol=atol * 0.97) is not None
