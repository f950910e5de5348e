"""Models from the Hugging Face hub, called as their users call them: `tox -e pretrained`."""

import lossy
import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper
from onnx_files import anonymous, with_changed_weight
from wording import without_coverage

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
    assert not result.coverage.untested
    assert not any("rejected every" in note for note in result.notes)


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
    assert "in submodule encoder.layer.3.intermediate.dense (Linear)" in result.location


def minilm_and_its_published_file():
    import huggingface_hub

    model, kwargs, _ = MODELS["minilm"]()
    return (
        model,
        kwargs,
        huggingface_hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
    )


def test_a_published_file_is_verified_with_no_glue():
    model, kwargs, file = minilm_and_its_published_file()
    result = oc.verify(file, model, kwargs=kwargs)
    assert (
        without_coverage(result)
        == 'pass\nnote: the ONNX model has no output for out["pooler_output"]'
    )
    assert without_coverage(oc.compare(file, anonymous(onnx.load(file)))) == "pass"


@pytest.mark.parametrize(
    "path",
    [
        "embeddings.word_embeddings",
        "encoder.layer.0.attention.self.query",
        "encoder.layer.2.attention.output.LayerNorm",
        "encoder.layer.3.intermediate.dense",
        "encoder.layer.5.output.dense",
    ],
)
def test_a_changed_weight_in_it_is_located_with_every_node_renamed(path):
    model, kwargs, file = minilm_and_its_published_file()
    changed, reader = with_changed_weight(onnx.load(file), model.get_submodule(path).weight)
    _, place, nodes = oc.verify(changed, model, kwargs=kwargs).location.splitlines()
    assert f"in submodule {path} (" in place
    assert reader in nodes
    assert oc.compare(file, changed).location.splitlines()[1] == f"nodes: {reader}"


def test_so_is_one_changed_element_whose_error_shrinks_to_noise_on_the_way():
    def change(values):
        values.flat[abs(values).argmax()] *= 1.05
        return values

    model, kwargs, file = minilm_and_its_published_file()
    weight = model.encoder.layer[3].intermediate.dense.weight
    changed, reader = with_changed_weight(onnx.load(file), weight, change)
    assert reader in oc.verify(changed, model, kwargs=kwargs).location
    assert reader in oc.compare(file, changed).location


def test_swin_is_located_where_its_size_froze():
    import transformers

    config = transformers.SwinConfig(
        image_size=32, patch_size=4, embed_dim=8, depths=[1], num_heads=[2], window_size=4
    )
    model, axes = transformers.SwinModel(config), {"pixel_values": {2: "height", 3: "width"}}
    result = oc.check(model, torch.randn(1, 3, 32, 32), dynamic_axes=axes, exporter="torchscript")
    print(result)
    assert "in submodule embeddings.patch_embeddings (" in result.location


def unpadded(kwargs):
    return {name: tensor[:1] for name, tensor in kwargs.items()}


@pytest.mark.parametrize("passes", [[], [lossy.to_int8]], ids=["float32", "int8"])
def test_a_file_that_ignores_its_mask_fails_a_gate_on_unpadded_sentences(passes):
    model, kwargs, file = minilm_and_its_published_file()
    edited = onnx.load(file)
    for node in edited.graph.node:
        node.input[:] = ["ones" if name == "attention_mask" else name for name in node.input]
    edited.graph.initializer.append(numpy_helper.from_array(np.int64(0), "zero"))
    edited.graph.node.insert(0, onnx.helper.make_node("Mul", ["attention_mask", "zero"], ["zeros"]))
    edited.graph.initializer.append(numpy_helper.from_array(np.int64(1), "one"))
    edited.graph.node.insert(1, onnx.helper.make_node("Add", ["zeros", "one"], ["ones"]))
    accept = oc.Accuracy(cosine=0.8)
    options = {"kwargs": unpadded(kwargs), "passes": passes, "accept": accept, "diagnose": False}
    assert oc.verify(file, model, **options)
    result = oc.verify(edited, model, **options)
    assert (result.verdict, "the example itself passed" in result.message) == ("mismatch", True)


def test_compare_finds_what_onnxruntimes_optimizer_does_to_left_padding(tmp_path):
    from onnxruntime.transformers.optimizer import optimize_model

    model, kwargs, file = minilm_and_its_published_file()
    optimized = str(tmp_path / "optimized.onnx")
    optimize_model(file, "bert", num_heads=12, hidden_size=384).save_model_to_file(optimized)
    feeds = {name: tensor.numpy() for name, tensor in kwargs.items()}
    for result in (
        oc.verify(optimized, model, kwargs=kwargs, diagnose=False),
        oc.compare(file, optimized, diagnose=False),
        oc.compare(file, optimized, feeds, diagnose=False),
    ):
        assert (result.verdict, "left padding" in result.message) == ("mismatch", True), str(result)


def test_a_table_of_positions_that_is_cut_short_is_found():
    model, kwargs, file = minilm_and_its_published_file()
    cut = onnx.load(file)
    [table] = (each for each in cut.graph.initializer if list(each.dims) == [512, 384])
    table.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(table)[:128], table.name))
    for result in (oc.verify(cut, model, kwargs=kwargs), oc.compare(file, cut)):
        assert (result.verdict, "sequence_length=129" in result.message) == ("runtime_error", True)


@pytest.mark.parametrize("isolate", [False, True])
def test_a_voice_whose_length_is_an_input_stays_within_memory(isolate):
    import huggingface_hub

    voice = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    file = huggingface_hub.hf_hub_download("rhasspy/piper-voices", voice)
    without_noise = np.float32([0, 1, 0])
    feeds = {
        "input": np.arange(1, 21)[None],
        "input_lengths": np.int64([20]),
        "scales": without_noise,
    }
    result = oc.compare(file, file, feeds, isolate=isolate)
    print(result)
    assert result.ok
    assert any("far more memory" in note for note in result.notes)
