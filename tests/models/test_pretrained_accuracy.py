"""Accuracy gates on all-MiniLM-L6-v2, in int8 and float16: `tox -e generation`."""

import time

import lossy
import pytest
import torch
from onnxruntime.quantization import quantize_dynamic
from plain_runs import graph_written_by

import onnxconform as oc

pytestmark = pytest.mark.extended
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = [
    ["The export was wrong, and nobody had said a word about it.", "A short one."],
    [
        "Rain is expected in the north by Thursday evening.",
        "Trains will run late.",
        "Bring a coat.",
    ],
    ["Whisk the eggs, then fold in the flour a little at a time."],
    ["How do I reset my password?", "The committee postponed its decision until the spring."],
]
OUTLIER = "encoder.layer.3.intermediate.dense"


@pytest.fixture
def minilm():
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    batches = [tokenizer(texts, padding=True, return_tensors="pt") for texts in TEXTS]
    return transformers.AutoModel.from_pretrained(MINILM), batches


def feeds_of(batches):
    return [{name: tensor.numpy() for name, tensor in batch.items()} for batch in batches]


CONVERTERS = {
    "dynamic": lambda batches: lossy.to_int8,
    # With every operator in int8, the attention mask's -3e38 leaves nothing of the scores.
    "static": lambda batches: lossy.calibrated_on(
        feeds_of(batches), op_types_to_quantize=["MatMul"]
    ),
    "float16": lambda batches: lossy.to_float16,
}
each_converter = pytest.mark.parametrize("converter", CONVERTERS)


def gated(model, batches, converter, exporter, accept):
    result = oc.check(
        model,
        kwargs=batches[0],
        exporter=exporter,
        dynamic_axes={name: {0: "batch", 1: "sequence"} for name in batches[0]},
        passes=[CONVERTERS[converter](batches)],
        test_with_inputs=iter(batches[1:]),
        where=lambda inputs: inputs["attention_mask"],
        accept=accept,
    )
    print(result)
    return result


@each_converter
def test_a_gate_takes_one_call_and_its_metrics_are_right(minilm, converter, exporter):
    model, batches = minilm
    result = gated(model, batches, converter, exporter, oc.Accuracy(cosine=0.8))
    assert result.ok
    masks = [batch["attention_mask"].numpy() == 1 for batch in batches]
    with torch.no_grad():
        expected = [model(**batch).last_hidden_state.numpy() for batch in batches]
    actual = [outputs[0] for outputs in lossy.run(result.model, feeds_of(batches))]
    counted = (
        [x[mask] for x, mask in zip(side, masks, strict=True)] for side in (expected, actual)
    )
    by_hand = lossy.metrics_by_hand(*counted)
    assert vars(result.metrics["last_hidden_state"]) == pytest.approx(by_hand, rel=1e-4)


@each_converter
def test_the_layer_with_an_outlier_is_ranked_first(minilm, converter, exporter):
    model, batches = minilm
    # float16 loses nothing by an outlier that is within its range.
    model.get_submodule(OUTLIER).weight.data[7, 11] = 3e5 if converter == "float16" else 50
    result = gated(model, batches, converter, exporter, oc.Accuracy(sqnr_db=70))
    assert result.blame == "optimizer"
    assert result.location.startswith(f"submodule {OUTLIER} (Linear) adds the most error")


def test_fix_keeps_few_products_in_float(minilm, exporter, tmp_path, monkeypatch):
    model, batches = minilm
    options = {
        "exporter": exporter,
        "dynamic_axes": {name: {0: "batch", 1: "sequence"} for name in batches[0]},
        "passes": [quantize_dynamic],
        "test_with_inputs": batches[1:],
        "accept": oc.Accuracy(cosine=0.99),
    }
    failure = oc.check(model, kwargs=batches[0], diagnose=False, **options)
    start = time.perf_counter()
    result = oc.fix(model, kwargs=batches[0], **options)
    seconds = time.perf_counter() - start
    before, after = (
        sum(n.op_type == "MatMulInteger" for n in x.model.graph.node) for x in (failure, result)
    )
    print(failure.metrics[0], result, f"{after} of {before} in int8, {seconds:.0f} s", sep="\n")
    assert not failure.ok
    assert result.metrics[0].cosine >= 0.99
    assert result.ok
    assert after >= before * 2 / 3

    monkeypatch.chdir(tmp_path)
    written = graph_written_by(result.fixes[0].code, model, (), batches[0])
    by_code, by_fix = (next(lossy.run(x, feeds_of(batches)))[0] for x in (written, result.model))
    assert (by_code == by_fix).all()
