"""What a case accepts from a backend, and what it does not."""

import subprocess
import sys

import numpy as np
import pytest

from onnxconform.bundles.replay import replay
from onnxconform.core.packages import version_of
from onnxconform.execution.runner import run_task
from onnxconform.execution.task import RunPolicy
from onnxconform.nodes.check import node_task
from onnxconform.nodes.opsets import at_opset, nearest_opset
from onnxconform.options.parsed import Options


def result_of(case, backend, **policy):
    task = node_task(at_opset(case, nearest_opset(case, 20)), Options({"backend": backend}))
    return run_task(task, RunPolicy(diagnose=False, **policy))


def computing(function):
    return lambda request: lambda feeds: function(*feeds.values())


@pytest.mark.parametrize(
    "name",
    [
        "sequence_insert_at_back",
        "optional_get_element_optional_tensor",
        "optional_get_element_optional_sequence",
        "optional_has_element_empty_optional_input",
        "string_split_basic",
        "cast_FLOAT_to_INT4",
        "castlike_FLOAT_to_UINT2",
        "cast_FLOAT8E4M3FN_to_FLOAT",
        "training_dropout_mask",
        "stft",
    ],
)
def test_each_kind_of_value_passes_and_so_does_its_bundle(case, name, tmp_path):
    assert result_of(case(name), "onnxruntime").ok
    wrong = result_of(case(name), computing(lambda *_: [np.zeros(1)]), artifacts=tmp_path)
    assert wrong.verdict == "mismatch"
    assert replay(wrong.bundle, "onnxruntime", None).ok


def test_a_tensor_is_no_sequence(case):
    one = case("sequence_map_identity_1_sequence")
    assert not result_of(one, computing(lambda _: one.outputs[0])).ok
    assert result_of(one, computing(lambda _: one.outputs)).ok


@pytest.mark.parametrize(
    ("name", "inside", "outside"),
    [
        ("abs", 0.0009, 0.0011),
        ("attention_4d_fp16", 0.0012, 0.003),
        ("attention_4d_causal_bf16", 0.008, 0.024),
    ],
)
def test_the_relative_tolerance(case, name, inside, outside):
    [y] = case(name).outputs

    def off_by(share):
        return computing(lambda *_: [(y.astype(float) * (1 + share)).astype(y.dtype)])

    assert result_of(case(name), off_by(inside)).ok
    assert not result_of(case(name), off_by(outside)).ok


@pytest.mark.parametrize(
    ("name", "steps", "is_right"), [("dft", 15, True), ("dft", 17, False), ("relu", 15, False)]
)
def test_only_a_transform_may_miss_a_zero_by_steps_of_its_largest_value(
    case, name, steps, is_right
):
    [y] = case(name).outputs
    off = y + steps * np.finfo(y.dtype).eps * np.abs(y).max()
    assert result_of(case(name), computing(lambda *_: [off])).ok == is_right


def test_a_cast_is_held_to_the_values_that_fit(case):
    [y] = case("cast_FLOAT_to_INT4").outputs

    def clipping(low, high):
        return computing(lambda x: [np.clip(x, low, high).astype(y.dtype)])

    assert result_of(case("cast_FLOAT_to_INT4"), clipping(-8, 7)).ok
    assert not result_of(case("cast_FLOAT_to_INT4"), clipping(-7, 7)).ok
    assert not result_of(case("cast_FLOAT_to_INT4"), clipping(-8, 6)).ok


def test_any_fair_bernoulli_passes_but_not_one_that_is_the_wrong_way_round(case):
    def drawing(compare):
        uniform = np.random.default_rng(1).random
        return computing(lambda p: [compare(uniform(p.shape), p).astype(p.dtype)])

    assert result_of(case("bernoulli"), drawing(np.less)).ok
    assert not result_of(case("bernoulli"), drawing(np.greater)).ok


@pytest.mark.parametrize(
    ("kept", "factor", "is_mask_right", "is_right"),
    [
        (1, 4, True, True),
        (33, 4, True, True),
        (0, 4, True, False),
        (35, 4, True, False),
        (15, 1, True, False),
        (15, 4, False, False),
    ],
)
def test_a_dropout_keeps_about_a_quarter_of_sixty(case, kept, factor, is_mask_right, is_right):
    def dropout(x, *_):
        mask = np.arange(x.size).reshape(x.shape) < kept
        return [x * mask * factor, mask == is_mask_right]

    assert result_of(case("training_dropout_mask"), computing(dropout)).ok == is_right


@pytest.mark.skipif(not version_of("openvino"), reason="needs onnxconform[openvino]")
@pytest.mark.parametrize(
    ("name", "verdict"), [("dropout_default_ratio", "pass"), ("identity_opt", "no_kernel")]
)
def test_openvino_gets_an_input_that_it_has_renamed_and_declines_a_sequence(case, name, verdict):
    assert result_of(case(name), "openvino").verdict == verdict


def test_no_input_is_left_to_what_was_in_memory():
    """In a new process, since onnx generates its cases only once, for whoever asks first."""
    program = (
        "from onnxconform.nodes.cases import generated_cases as cases\n"
        "print([x.inputs['input'].any() for x in cases() if 'transB_empty_2_0' in x.name][0])"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"
