import numpy as np
import pytest

from onnxconform.core.compare import Output, compare
from onnxconform.fuzz.bench import Gross


@pytest.mark.parametrize(
    ("largest", "error", "is_found"),
    [(40, 1.3e-4, True), (274, 1.3e-4, False), (1e9, 9e-4, False), (1e9, 1.1e-3, True)],
)
def test_a_zero_may_be_a_little_off_beside_large_values(largest, error, is_found):
    right, got = (np.array([largest, zero], np.float32) for zero in (0, error))
    assert bool(compare([Output("out", right)], [got], Gross())) == is_found
