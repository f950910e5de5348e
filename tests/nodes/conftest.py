import pytest

from onnxconform.nodes.cases import generated_cases


@pytest.fixture(scope="session")
def case():
    """By ONNX's name, without `test_`. A case that this onnx lacks skips the test."""
    by_name = {each.name.removeprefix("test_"): each for each in generated_cases()}
    return lambda name: by_name.get(name) or pytest.skip(f"this onnx has no test_{name}")
