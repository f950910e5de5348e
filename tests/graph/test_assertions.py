import re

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
WITH_FUNCTION = onnx.parser.parse_model("""
<ir_version: 8, opset_import: ["": 17, "mine": 1]>
g (float[2] x) => (float[2] y) { y = mine.Twice <by = 0.1> (x) }
<domain: "mine", opset_import: ["": 17]>
Twice <by> (x) => (y) {
    by = Constant <value_float: float = @by> ()
    unused = Constant <value_ints = [3]> ()
    e = Elu(x)
    y = Mul(e, by)
}""")


def test_subgraphs_are_looked_into():
    assert graph.operators(MODEL) == ["LeakyRelu", "If", "Add", "Add"]
    graph.assert_has(MODEL, "Add", "If")
    graph.assert_lacks(MODEL, "Relu")
    graph.assert_constant(MODEL, np.float32([1, 2]))
    assert graph.attributes(graph.only_node(MODEL, "LeakyRelu")) == {"alpha": 0.5}


def test_order_count_attributes_and_values():
    graph.assert_order(MODEL, "LeakyRelu", "Add", "Add")
    graph.assert_count(MODEL, "Add", 2)
    graph.assert_count(MODEL, "Sub", 0)
    graph.assert_operators(MODEL, ["LeakyRelu", "If"], ignoring=["Add"])
    graph.assert_attributes(MODEL, "LeakyRelu", alpha=0.5)
    graph.assert_constant(MODEL, [1, 2], name="w")


def test_functions_and_default_attributes_count():
    graph.assert_order(WITH_FUNCTION, "mine::Twice", "Elu", "Mul")
    graph.assert_attributes(WITH_FUNCTION, "Elu", alpha=1.0)
    graph.assert_attributes(WITH_FUNCTION, "mine::Twice", by=0.1)
    graph.assert_constant(WITH_FUNCTION, np.int64([3]))


@pytest.mark.parametrize(
    ("assertion", "problem"),
    [
        (lambda: graph.assert_has(MODEL, "Add", "Relu"), "has no Relu"),
        (lambda: graph.assert_lacks(MODEL, "Relu", "Add"), "still has Add"),
        (lambda: graph.only_node(MODEL, "Add"), "2 Add nodes"),
        (lambda: graph.assert_count(MODEL, "If", 2), "1 If nodes, expected 2"),
        (lambda: graph.assert_order(MODEL, "If", "LeakyRelu"), "no LeakyRelu after If"),
        (lambda: graph.assert_order(MODEL, "If", "If"), "no If after If"),
        (lambda: graph.assert_operators(MODEL, ["LeakyRelu", "If"]), "'Add', 'Add']"),
        (lambda: graph.assert_attributes(MODEL, "LeakyRelu", alpha=0.01), "has {'alpha': 0.5}"),
        (lambda: graph.assert_attributes(MODEL, "Elu", alpha=1.0), "has no Elu"),
        (lambda: graph.assert_constant(MODEL, np.float32([1, 3])), "no constant holds"),
        (lambda: graph.assert_constant(MODEL, np.float64([1, 2])), "this float64 value"),
        (lambda: graph.assert_constant(MODEL, [[1, 2]]), "no constant holds"),
        (lambda: graph.assert_constant(MODEL, [1, 2], name="v"), "no constant named 'v'"),
    ],
)
def test_a_failure_prints_the_graph(assertion, problem):
    with pytest.raises(AssertionError, match=re.escape(problem)) as caught:
        assertion()
    assert "r: float[2] = Add(a, w)" in str(caught.value)


@pytest.mark.parametrize(
    ("assertion", "problem"),
    [
        (lambda: graph.assert_lacks(MODEL, "Matmul"), "did you mean 'MatMul'"),
        (lambda: graph.assert_lacks(MODEL, "onnx::Add"), "unknown ONNX operator"),
        (lambda: graph.assert_lacks(MODEL, "ai.onnx.ml::Scalar"), "'ai.onnx.ml::Scaler'"),
        (lambda: graph.assert_lacks(MODEL), "at least one"),
        (lambda: graph.assert_lacks(MODEL, ["Add"]), "named by text"),
        (lambda: graph.assert_lacks("model.onnx", "Add"), "not a str"),
        (lambda: graph.assert_count(MODEL, "relu", 0), "did you mean 'Relu'"),
        (lambda: graph.assert_operators(MODEL, [], ignoring=["Iff"]), "did you mean 'If'"),
        (lambda: graph.assert_operators(MODEL, "If"), "a list of operators"),
        (lambda: graph.assert_attributes(MODEL, "LeakyRelu", alfa=None), "did you mean 'alpha'"),
    ],
)
def test_a_slip_is_an_error_and_not_a_check_that_always_holds(assertion, problem):
    with pytest.raises(UsageError, match=problem):
        assertion()
