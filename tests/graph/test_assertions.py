import numpy as np
import onnx
import pytest

from onnxconform import UsageError, graph

MODEL = onnx.parser.parse_model("""
<ir_version: 8, opset_import: ["": 17]>
g (bool c, float[2] x) => (float[2] y) <float[2] w = {1, 2}> {
    a = LeakyRelu <alpha = 0.5> (x)
    y = If (c) <then_branch = t () => (float[2] r) { r = Add(a, w) },
                else_branch = e () => (float[2] r) { r = Add(a, a) }>
}""")


def test_subgraphs_are_looked_into():
    assert graph.operators(MODEL) == ["LeakyRelu", "If", "Add", "Add"]
    graph.assert_has(MODEL, "Add", "If")
    graph.assert_lacks(MODEL, "Relu")
    graph.assert_constant(MODEL, np.float32([1, 2]))
    assert graph.attributes(graph.only_node(MODEL, "LeakyRelu")) == {"alpha": 0.5}


@pytest.mark.parametrize(
    ("assertion", "argument", "problem"),
    [
        (graph.assert_has, "Relu", "has no Relu"),
        (graph.assert_lacks, "Add", "still has Add"),
        (graph.only_node, "Add", "2 Add nodes"),
        (graph.assert_constant, np.float32([1, 3]), "no constant holds"),
    ],
)
def test_a_failure_prints_the_graph(assertion, argument, problem):
    with pytest.raises(AssertionError, match=problem) as caught:
        assertion(MODEL, argument)
    assert "r = Add(a, w)" in str(caught.value)


def test_a_misspelt_operator_is_an_error_and_not_absent():
    with pytest.raises(UsageError, match="did you mean 'MatMul'"):
        graph.assert_lacks(MODEL, "Matmul")
