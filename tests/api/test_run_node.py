import importlib.util
import json

import broken
import numpy as np
import pytest
import torch
from onnx.helper import make_node

import onnxconform as oc

needs_openvino = pytest.mark.skipif(
    not importlib.util.find_spec("openvino"), reason="needs onnxconform[openvino]"
)
each_backend = pytest.mark.parametrize(
    "backend",
    [
        "onnxruntime",
        "reference",
        "onnxruntime.backend",
        pytest.param("openvino", marks=needs_openvino),
    ],
)
SUB = make_node("Sub", ["a", "b"], ["c"])
X = np.float32([1, 2])


@each_backend
def test_outputs_come_by_name(backend):
    [x] = oc.random_inputs((2, 5))
    node = make_node("TopK", ["x", "k"], ["values", "indices"])
    outputs = oc.run_node(node, [x, np.int64([2])], backend=backend, constants=["k"])
    expected = torch.from_numpy(x).topk(2)
    assert list(outputs) == ["values", "indices"]
    assert np.array_equal(outputs["values"], expected.values)
    assert np.array_equal(outputs["indices"], expected.indices)


def test_inputs_by_name_omitted_or_repeated():
    assert oc.run_node(SUB, {"b": X, "a": 3 * X})["c"].tolist() == [2, 4]
    assert oc.run_node(make_node("Mul", ["a", "a"], ["c"]), X)["c"].tolist() == [1, 4]
    clip = make_node("Clip", ["x", "", "high"], ["y"])
    assert oc.run_node(clip, [X, np.float32(1.5)])["y"].tolist() == [1, 1.5]


def test_the_opset_decides_what_a_node_means():
    node, x = make_node("Softmax", ["x"], ["y"], axis=0), np.zeros((2, 2), np.float32)
    assert oc.run_node(node, [x], opset_version=12)["y"][0, 0] == 0.25
    assert oc.run_node(node, [x], opset_version=13)["y"][0, 0] == 0.5


def test_sequences_late_operators_and_other_domains():
    pieces = oc.run_node(make_node("SplitToSequence", ["x"], ["y"]), [X])["y"]
    assert [piece.tolist() for piece in pieces] == [[1], [2]]
    normed = oc.run_node(make_node("RMSNormalization", ["x", "s"], ["y"]), [X, X])["y"]
    assert normed == pytest.approx(X * X / 2.5**0.5, 1e-4)
    gelu = oc.run_node(make_node("Gelu", ["x"], ["y"], domain="com.microsoft"), [X])["y"]
    assert gelu == pytest.approx([0.8413, 1.9545], 1e-3)


@pytest.mark.parametrize(
    ("node", "inputs", "options", "problem"),
    [
        (SUB, [X], {}, "but 1 values were given"),
        (SUB, {"a": X, "d": X}, {}, "'d'"),
        (SUB, [X, X.astype(np.int32)], {}, "not valid at opset 20"),
        (SUB, [X, X], {"constants": ["d"]}, "unknown input 'd'"),
        (SUB, [X, X], {"backend": "referense"}, "did you mean 'reference'"),
        (make_node("Rellu", ["a"], ["b"]), [X], {}, "did you mean 'Relu'"),
        (make_node("Elu", ["a"], ["b"], alfa=1.0), [X], {}, "alfa"),
        (make_node("Gelu", ["a"], ["b"]), [X], {"opset_version": 17}, "not valid at opset 17"),
        ("Sub", [X, X], {}, "not a str"),
    ],
)
def test_mistakes_are_the_callers(node, inputs, options, problem):
    with pytest.raises(oc.UsageError, match=problem):
        oc.run_node(node, inputs, **options)


def test_a_missing_kernel_is_the_runtimes():
    with pytest.raises(oc.ConformanceError) as caught:
        oc.run_node(make_node("Acosh", ["a"], ["b"]), [X.astype(np.float64)])
    assert (caught.value.result.verdict, caught.value.result.blame) == ("no_kernel", "runtime")


def test_random_inputs_are_fixed_and_leave_the_global_generator_alone():
    before = np.random.get_state()[1].copy()
    first, second, scalar = oc.random_inputs((2, 3), (2, 3), ())
    assert (first.dtype, first.shape, scalar.shape) == (np.float32, (2, 3), ())
    assert first[0, 0] == pytest.approx(1.7640524)
    assert not np.array_equal(first, second)
    assert not np.array_equal(first, oc.random_inputs((2, 3), seed=1)[0])
    assert np.array_equal(before, np.random.get_state()[1])


@each_backend
def test_the_nodes_pass_but_for_known_failures(project, backend):
    project.makepyfile("from onnxconform.suite import TestNodes")
    result = project.runpytest_inprocess(f"--onnx-backend={backend}", "--onnx-opset=9,18")
    assert result.ret == 0
    assert result.parseoutcomes()["passed"] > 110


def test_the_nodes_find_a_backends_fault(project):
    project.makepyfile(f"""
        from onnxconform import suite

        class TestMine(suite.TestNodes):
            backend = "{broken.__name__}:backend_with_sigmoid_for_tanh"
    """)
    project.runpytest_inprocess("--onnx-results=r", "-k", "unary").assert_outcomes(9, failed=1)
    _, *lines = map(json.loads, (project.path / "r").read_text().splitlines())
    failed = [(line["case"], line["verdict"], line["blame"]) for line in lines if line["blame"]]
    assert failed == [("TestNodes::test_unary[Tanh]", "mismatch", "runtime")]
