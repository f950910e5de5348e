"""Models from the Hugging Face hub, called as their users call them: `tox -e pretrained`."""

import numpy as np
import pytest
import torch
from onnx import numpy_helper

import onnxconform as oc

pytestmark = pytest.mark.extended
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = ["The export was wrong, and nobody had said a word about it.", "A short one."]


def text_model(name, kind, **extra):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    inputs = tokenizer(SENTENCES, padding=True, return_tensors="pt")
    axes = {key: {0: "batch", 1: "sequence"} for key in inputs}
    return getattr(transformers, kind).from_pretrained(name), {**inputs, **extra}, axes


def resnet():
    import transformers

    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    return model, {"pixel_values": torch.randn(2, 3, 224, 224)}, {"pixel_values": {0: "batch"}}


def whisper_encoder():
    import transformers

    name = "openai/whisper-tiny"
    seconds = np.arange(48_000) / 16_000
    chirps = [np.sin(2 * np.pi * pitch * seconds**2) for pitch in (200, 700)]
    extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
    inputs = extractor(chirps, sampling_rate=16_000, return_tensors="pt")
    encoder = transformers.AutoModel.from_pretrained(name).encoder
    return encoder, {"input_features": inputs.input_features}, {"input_features": {0: "batch"}}


MODELS = {
    "minilm": lambda: text_model(MINILM, "AutoModel"),
    "distilgpt2": lambda: text_model(
        "distilbert/distilgpt2", "AutoModelForCausalLM", use_cache=False
    ),
    "resnet50": resnet,
    "whisper_encoder": whisper_encoder,
}


@pytest.mark.parametrize("name", MODELS)
def test_no_false_alarm(name, exporter):
    model, kwargs, axes = MODELS[name]()
    result = oc.run_model_test(model, (), kwargs, exporter=exporter, dynamic_axes=axes)
    print(result)
    assert not any("no probe could vary" in note for note in result.notes)


def test_one_changed_matrix_is_caught_blamed_and_located(exporter):
    model, kwargs, axes = MODELS["minilm"]()
    weight = model.encoder.layer[3].intermediate.dense.weight.detach().numpy()

    def tamper(onnx_model):
        [tensor] = [
            tensor
            for tensor in onnx_model.graph.initializer
            if np.array_equal(numpy_helper.to_array(tensor), weight.T)
        ]
        tensor.CopyFrom(numpy_helper.from_array(weight.T * np.float32(1.05), tensor.name))
        return onnx_model

    result = oc.check(model, (), kwargs, exporter=exporter, dynamic_axes=axes, passes=[tamper])
    print(result)
    assert (result.verdict, result.blame) == ("mismatch", "optimizer")
    assert any("tamper makes it wrong" in line for line in result.evidence)
    assert result.location.startswith("submodule encoder.layer.3.intermediate.dense (Linear)")
