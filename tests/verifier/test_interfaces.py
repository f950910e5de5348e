"""What a graph promises its callers: the shapes that it declares, its names, inputs and outputs."""

import numpy as np
import pytest
import torch
from broken import negate
from commands import python
from onnx import numpy_helper
from onnx_files import parsed
from planted import assert_mismatch, assert_passes, traced
from torch import randn

import onnxconform as oc
from onnxconform.bundles.replay import replay

ROWS = {"x": {0: "n"}}


def halves(x):
    return x.unflatten(0, (2, -1))


def test_a_declared_shape_is_held_at_every_size(tmp_path):
    assert_passes(traced(halves, randn(4)))
    assert_passes(oc.check(halves, randn(4), dynamic_axes={"x": {0: "2*n"}}))
    result = traced(
        lambda x: x.unflatten(0, (2, -1)), randn(4), dynamic_axes=ROWS, artifacts=tmp_path
    )
    assert (result.verdict, result.blame) == ("invalid_model", "exporter")
    assert result.message.startswith(
        "output 'output_0' is declared with shape [2, 2], but has [2, 4]"
    )
    assert replay(result.bundle, None, None).verdict == "invalid_model"
    done = python(result.bundle / "repro.py", cwd=tmp_path)
    assert (done.returncode, "declared shape" in done.stdout + done.stderr) == (1, True)


def trusting(model):
    """As optimizers do, it puts the declared shape in place of the computed one."""
    sizes = [axis.dim_value for axis in model.graph.output[0].type.tensor_type.shape.dim]
    if all(sizes):
        model.graph.initializer.append(numpy_helper.from_array(np.int64(sizes), "declared"))
        model.graph.node[-1].input[1] = "declared"
    return model


@pytest.mark.parametrize(("passes", "blame"), [([trusting], "exporter"), ([negate], "optimizer")])
def test_a_pass_that_trusts_it_is_not_blamed(passes, blame):
    result = traced(halves, randn(4), dynamic_axes=ROWS, passes=passes, probe="shapes")
    assert (result.ok, result.blame) == (False, blame), str(result)


def test_a_pass_that_declares_it_is():
    def declaring(model):
        model.graph.output[0].type.tensor_type.shape.dim[0].dim_value = 3
        return model

    result = traced(torch.relu, randn(3), dynamic_axes={"input_0": [0]}, passes=[declaring])
    assert (result.verdict, result.blame) == ("invalid_model", "optimizer")


def test_a_name_stands_for_the_size_that_it_has_among_the_inputs():
    def doubled(name):
        return parsed(f"g (float[n] x) => (float[{name}] y) {{ y = Concat<axis=0>(x, x) }}")

    assert_passes(oc.compare(doubled("n"), doubled("m")))
    result = oc.compare(doubled("m"), doubled("n"))
    assert (result.verdict, "where 'n' is 7" in result.message) == ("invalid_model", True)
    axes = ROWS | {"output_0": {0: "n"}}
    result = traced(lambda x: x.repeat(2), randn(3), dynamic_axes=axes)
    assert (result.blame, "dynamic_axes gives it that name" in result.message) == ("model", True)


def encoder(input_ids, attention_mask=None, token_type_ids=None):
    return {"hidden": input_ids * attention_mask, "pooled": (input_ids + token_type_ids).sum()}


NAMES = ["input_ids", "attention_mask", "token_type_ids"]
TOKENIZERS = [NAMES[0], NAMES[2], NAMES[1]]


def test_a_name_may_not_be_that_of_another_argument_or_output():
    args = tuple(torch.randint(2, (3, 2, 5)))
    result = traced(encoder, args, input_names=NAMES, output_names=["hidden", "pooled"])
    assert_passes(result)
    by_name = dict(zip(TOKENIZERS, args, strict=True))
    assert_passes(oc.check(encoder, (), by_name, exporter="torchscript", input_names=TOKENIZERS))
    for refused in (
        lambda: traced(encoder, args, input_names=TOKENIZERS),
        lambda: oc.check(encoder, (), by_name, input_names=TOKENIZERS, flatten=False),
        lambda: oc.verify(result.model, encoder, args, input_names=TOKENIZERS),
        lambda: traced(encoder, args[:2], input_names=TOKENIZERS[:2]),
    ):
        with pytest.raises(
            oc.UsageError, match="gives the name 'token_type_ids' to attention_mask"
        ):
            refused()
    with pytest.raises(oc.UsageError, match="output_names gives the name 'pooled' to out"):
        traced(encoder, args, output_names=["pooled", "hidden"])


def test_arguments_may_be_numbered_from_elsewhere():
    assert_passes(
        traced(lambda *x: x[0] - x[1], (randn(2), randn(2)), input_names=["input_1", "input_2"])
    )


def test_a_candidate_that_has_lost_an_output():
    both = parsed("g (float[2] x) => (float[2] a, float[2] b) { a = Neg(x) b = Abs(x) }")
    one = parsed("g (float[2] x) => (float[2] b) { b = Abs(x) }")
    assert_mismatch(oc.compare(both, one), "no output for a", "outputs=[...]")
    assert_passes(oc.compare(both, one, outputs=["b"]))
    assert_passes(oc.compare(one, both, outputs=["b"]))
    assert_mismatch(oc.compare(both, one, outputs=["a"]), "no output for a")


@pytest.mark.parametrize("inputs", [None, np.ones(5, np.float32), np.ones(2, np.float32)])
def test_a_candidate_that_has_fixed_an_axis(inputs):
    free, fixed = (parsed(f"g (float[{n}] x) => (float[{n}] y) {{ y = Abs(x) }}") for n in ("n", 5))
    result = oc.compare(free, fixed, inputs)
    assert (result.verdict, "sizes={'n': [5]}" in result.message) == ("ignored_request", True)
    assert_passes(oc.compare(fixed, free))


@pytest.mark.parametrize("limit", [128, 3000])
def test_a_candidate_that_is_wrong_only_past_a_size(limit):
    right = parsed("g (float[n] x) => (float y) { y = ReduceSum<keepdims=0>(x) }")
    graph = (
        "g (float[n] x) => (float y) { part = Slice(x, zero, end) y = ReduceSum<keepdims=0>(part) }"
    )
    wrong = parsed(graph, zero=np.int64([0]), end=np.int64([limit]))
    assert_mismatch(oc.compare(right, wrong))
    assert_passes(oc.compare(right, wrong, sizes={"n": (1, limit)}))


def test_a_tensor_is_not_a_sequence_of_one(tmp_path):
    plain = parsed("g (float[2] x) => (float[2] y) { y = Identity(x) }")
    listed = parsed("g (float[2] x) => (seq(float[2]) y) { y = SequenceConstruct(x) }")
    assert_passes(oc.compare(listed, listed))
    assert_mismatch(oc.compare(listed, plain), "got a tensor, expected a sequence")
    assert_mismatch(result := oc.compare(plain, listed, artifacts=tmp_path), "got a sequence")
    assert_mismatch(replay(result.bundle, None, None), "got a sequence")


def test_an_input_with_a_default_is_varied(tmp_path):
    def scaling(operator, inputs="float[2] x, float scale"):
        graph = f"g ({inputs}) => (float[2] y) {{ y = {operator}(x, scale) }}"
        return parsed(graph, scale=np.float32(1))

    assert_passes(oc.compare(scaling("Mul"), scaling("Mul")))
    result = oc.compare(scaling("Mul"), scaling("Div"), artifacts=tmp_path)
    assert_mismatch(result, "than the default for 'scale'")
    assert_mismatch(replay(result.bundle, None, None))
    assert_mismatch(oc.compare(scaling("Mul"), scaling("Div"), result.bundle, probe=False))
    folded = scaling("Mul", "float[2] x")
    assert_mismatch(oc.compare(scaling("Mul"), folded))
    assert_passes(oc.compare(scaling("Mul"), folded, values={"scale": "fixed"}))


def test_weights_that_an_exporter_lists_as_inputs_may_be_folded():
    model = torch.nn.Sequential(torch.nn.Conv1d(2, 2, 1), torch.nn.BatchNorm1d(2))
    listed, folded = (
        traced(model, randn(1, 2, 3), keep_initializers_as_inputs=each).model
        for each in (True, False)
    )
    assert_passes(oc.compare(listed, folded))
    assert_passes(oc.compare(listed, listed))


def test_the_branches_of_a_reference_graph_are_searched_for():
    graph = """g (float[4] x) => (float[4] y) {
        most = ReduceMax<keepdims=0>(x) is_large = Greater(most, limit)
        y = If(is_large) <then_branch = t () => (float[4] a) { a = %s(x) },
                          else_branch = e () => (float[4] b) { b = Identity(x) }> }"""
    right, wrong = (parsed(graph % each, limit=np.float32(5000)) for each in ("Neg", "Identity"))
    result = oc.compare(right, right)
    assert (result.ok, result.notes) == (True, ())
    assert_mismatch(oc.compare(right, wrong), "changes the decision at node y (If)")


def test_compare_tries_the_numbers_that_the_reference_compares_with():
    graph = "g (float[9] x) => (bool[9] y) { y = %s(x, limit) }"
    right, wrong = (
        parsed(graph % each, limit=np.float32(0.3)) for each in ("Greater", "GreaterOrEqual")
    )
    assert_mismatch(oc.compare(right, wrong), "numbers that the model compares with")
