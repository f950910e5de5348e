import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper

from onnxconform import UsageError
from onnxconform.graph import canonical
from onnxconform.graph.labels import add_labels

TEXT = """
<ir_version: 9, opset_import: ["": 17, "mine": 1], producer_name: "me", producer_version: "1">
whole (bool flag, float[rows, 2] given, float["2*rows", 2] longer) => (float[rows, 2] result)
    <float[2] shift = {1, 0.1}, float[2] scale = {3, -0.0}, float[rows, 2] leaky>
{
    [first] leaky = LeakyRelu <alpha = 0.1> (given)
    clipped = Clip(leaky, , shift)
    chosen = If (flag) <
        then_branch = yes () => (float[rows, 2] inner) { inner = Sub(clipped, shift) },
        else_branch = no () => (float[rows, 2] inner) { inner = Mul(clipped, scale) }>
    result = mine.Soft <along = 1> (chosen)
}
<domain: "mine", opset_import: ["": 17]>
Soft <along> (before) => (after) { after = Softmax <axis: int = @along> (before) }
"""


def text_of(source):
    return canonical(onnx.parser.parse_model(source))


def holding(*arrays):
    weights = [numpy_helper.from_array(array, f"w{n}") for n, array in enumerate(arrays)]
    return helper.make_model(helper.make_graph([], "g", [], [], weights))


def test_the_form_that_users_have_stored():
    assert text_of(TEXT).splitlines() == [
        "opsets ai.onnx 17, mine 1",
        "graph:",
        "  input x0: bool[]",
        "  input x1: float[n0, 2]",
        "  input x2: float[2 * n0, 2]",
        "  weight w0 = float[2] {1.0, 0.1}",
        "  weight w1 = float[2] {3.0, -0.0}",
        "  v0: float[n0, 2] = LeakyRelu(x1, alpha=0.1)",
        "  v1 = Clip(v0, _, w0)",
        "  v4 = If(x0)",
        "    else_branch:",
        "      v2: float[n0, 2] = Mul(v1, w1)",
        "      output v2: float[n0, 2]",
        "    then_branch:",
        "      v3: float[n0, 2] = Sub(v1, w0)",
        "      output v3: float[n0, 2]",
        "  v5: float[n0, 2] = mine::Soft(v4, along=1)",
        "  output v5: float[n0, 2]",
        "function mine::Soft:",
        "  opsets ai.onnx 17",
        "  attribute along",
        "  input x3",
        "  v6 = Softmax(x3, axis=@along)",
        "  output v6",
    ]
    assert canonical(holding(np.arange(20, dtype=np.int32))).endswith("sha256:a9551fcf2864b95f")


@pytest.mark.parametrize(
    "name",
    ["whole", "flag", "given", "result", "shift", "leaky", "first", "inner", "rows", "after"],
)
def test_no_name_shows(name):
    assert text_of(TEXT.replace(name, "zz_9")) == text_of(TEXT)


def test_neither_does_the_producer_a_path_or_the_way_of_storing():
    model = onnx.parser.parse_model(TEXT)
    model.producer_version, model.ir_version, model.doc_string = "2", 10, "/home/me"
    model.graph.node[0].doc_string = "/home/me/model.py:3"
    model.graph.node[0].metadata_props.add(key="pkg.torch.onnx.stack_trace", value="/home/me")
    for tensor in model.graph.initializer:
        tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor), tensor.name))
    for field in (model.graph.initializer, model.graph.node[2].attribute, model.opset_import):
        field.reverse()
    with np.printoptions(precision=1, legacy="1.13"):
        assert canonical(model) == text_of(TEXT)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("Sub(", "Add("),
        ("Sub(clipped, shift)", "Sub(shift, clipped)"),
        ("Clip(leaky, , shift)", "Clip(leaky, shift)"),
        ("alpha = 0.1", "alpha = 0.10000001"),
        ("along = 1", "along = 1.0"),
        ("Softmax", "LogSoftmax"),
        ("bool flag", "int8 flag"),
        ("bool flag", "bool[] flag"),
        ("[rows, 2] leaky", "[rows, 3] leaky"),
        ("[rows, 2] result", "[other, 2] result"),
        ("2*rows", "3*rows"),
        ("{3, -0.0}", "{3, 0.0}"),
        ("float[2] scale", "float[1, 2] scale"),
        ("bool flag", "bool flag, float[2] scale"),
        ('"": 17, "mine"', '"": 18, "mine"'),
    ],
)
def test_any_other_change_shows(old, new):
    assert old in TEXT
    assert text_of(TEXT.replace(old, new)) != text_of(TEXT)


def test_labels_show():
    model = onnx.parser.parse_model(TEXT)
    add_labels(model.graph.node[0], {"b": [1, 2.0], "a": "x"})
    assert 'alpha=0.1)  # {"a": "x", "b": [1, 2.0]}' in canonical(model)


@given(
    st.sampled_from([TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, 16, 7, 14]),
    st.integers(1, 40),
    st.data(),
)
def test_the_last_bit_of_any_weight_shows(element_type, size, data):
    weights = np.random.default_rng(size).normal(size=size)
    weights = weights.astype(helper.tensor_dtype_to_np_dtype(element_type))
    changed = weights.copy()
    changed.view(np.uint8)[data.draw(st.integers(0, size - 1)) * weights.itemsize] ^= 1
    assert canonical(holding(changed)) != canonical(holding(weights))


def test_weights_that_are_not_loaded_are_an_error(tmp_path):
    onnx.save(holding(np.ones(999)), tmp_path / "m.onnx", save_as_external_data=True)
    with pytest.raises(UsageError, match="external data"):
        canonical(onnx.load(tmp_path / "m.onnx", load_external_data=False))
