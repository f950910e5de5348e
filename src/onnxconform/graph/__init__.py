"""Reading ONNX graphs and asserting on their structure."""

from onnxconform.graph.assertions import (
    assert_attributes,
    assert_constant,
    assert_count,
    assert_has,
    assert_lacks,
    assert_operators,
    assert_order,
    only_node,
)
from onnxconform.graph.labels import annotations
from onnxconform.graph.reading import attributes, constants, nodes, operators
from onnxconform.graph.text import canonical

__all__ = [
    "annotations",
    "assert_attributes",
    "assert_constant",
    "assert_count",
    "assert_has",
    "assert_lacks",
    "assert_operators",
    "assert_order",
    "attributes",
    "canonical",
    "constants",
    "nodes",
    "only_node",
    "operators",
]
