"""A piper voice, which draws its durations and its breath, against its onnxslim copy."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import onnxconform as oc

pytestmark = pytest.mark.extended
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
# "Hello, world." in the voice's phonemes, each followed by a pause.
PHONEMES = [20, 59, 24, 120, 27, 100, 8, 3, 35, 120, 62, 122, 24, 17, 10]
IDS = np.array([[1, 0, *(id for phoneme in PHONEMES for id in (phoneme, 0)), 2]])
INPUTS = {
    "input": IDS,
    "input_lengths": np.array([IDS.shape[1]]),
    "scales": np.array([0.667, 1, 0.8], np.float32),
}


@pytest.fixture(scope="module")
def voice():
    from huggingface_hub import hf_hub_download

    return hf_hub_download("rhasspy/piper-voices", VOICE)


@pytest.fixture(scope="module")
def slim(voice, tmp_path_factory):
    import onnxslim

    path = tmp_path_factory.mktemp("voice") / "slim.onnx"
    onnx.save(onnxslim.slim(onnx.load(voice)), path)
    return path


def test_the_copy_is_right_with_real_noise(voice, slim):
    result = oc.compare(voice, slim, INPUTS)
    assert result.ok, str(result)
    assert result.metrics["output"].sqnr_db > 60
    assert (result.coverage.undefined, result.coverage.inputs > 10) == (0, True)


def a_wrong_weight(graph):
    [weight] = (each for each in graph.initializer if each.name == "dec.conv_pre.weight")
    weight.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(weight) * 1.01, weight.name))
    return "/dec/conv_pre/Conv"


def too_much_noise(graph):
    [node] = (each for each in graph.node if each.name == "/RandomNormalLike")
    node.attribute.append(onnx.helper.make_attribute("scale", 1.05))
    [reader] = (each for each in graph.node if node.output[0] in each.input)
    return reader.name


@pytest.mark.parametrize("plant", [a_wrong_weight, too_much_noise])
def test_a_fault_in_the_copy_is_found(voice, slim, plant, tmp_path):
    model, path = onnx.load(slim), tmp_path / "faulty.onnx"
    node = plant(model.graph)
    onnx.save(model, path)
    result = oc.compare(voice, path, INPUTS)
    assert (result.verdict, result.blame) == ("mismatch", "exporter"), str(result)
    assert node in result.location
    assert path.name in str(result)
