"""Reading ONNX graphs and asserting on their structure."""

from onnxconform.graph.assertions import assert_constant, assert_has, assert_lacks, only_node
from onnxconform.graph.reading import attributes, constants, nodes, operators

__all__ = [
    "assert_constant",
    "assert_has",
    "assert_lacks",
    "attributes",
    "constants",
    "nodes",
    "only_node",
    "operators",
]
