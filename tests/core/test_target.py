import pytest
from hypothesis import given
from hypothesis import strategies as st

from onnxconform import UsageError
from onnxconform.core.target import Target, format_opsets, parse_opsets


def test_lists_and_ranges():
    assert parse_opsets("9, 11,17-20") == (9, 11, 17, 18, 19, 20)
    assert format_opsets([20, 9, 11, 17, 18, 19]) == "9,11,17-20"


@given(st.sets(st.integers(1, 40), min_size=1))
def test_round_trip(opsets):
    assert set(parse_opsets(format_opsets(opsets))) == opsets


@pytest.mark.parametrize("text", ["", "x", "17,", "-3", "1.5", "20-17", "1-99999999999"])
def test_nonsense_is_refused(text):
    with pytest.raises(UsageError, match="opset"):
        parse_opsets(text)


def test_a_label_leaves_out_the_defaults():
    assert str(Target("dynamo", 18)) == "dynamo-opset18"
    full = Target("dynamo", 18, ("a:b",), "inputs", "reference", "cuda")
    assert str(full) == "dynamo+a:b-opset18-inputs@reference@cuda"
