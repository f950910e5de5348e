"""Each known failure of an architecture, with nothing but `torch.onnx.export` and onnxruntime."""

import re
import traceback

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

from onnxconform.baselines.entries import shipped_baselines
from onnxconform.suite.architectures.catalog import CATALOG

pytestmark = pytest.mark.extended
[BASELINE] = (b for b in shipped_baselines() if b.source[0].endswith("architectures.toml"))
FAILURES = [
    pytest.param(row, exporter, opset, entry.failure, id=f"{row.model_type}-{exporter}-{opset}")
    for entry in BASELINE.entries
    for row in CATALOG
    if entry.names(f"TestArchitectures::test_forward[{row.model_type}]")
    for exporter in sorted(entry.targets["exporter"])
    for opset in sorted(entry.targets["opset"])
]


def longer_than_the_table(example):
    ids = example["input_ids"][:1].repeat(2, 10)
    return example | {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def padded_on_the_left_with_the_last_id(example):
    """As CLIP's tokenizer pads, with the id that ends a text. The first of them is pooled."""
    ids, mask = example["input_ids"].flip(1), example["attention_mask"].flip(1)
    return example | {"input_ids": ids.masked_fill(mask == 0, ids.max()), "attention_mask": mask}


# These are right on their example.
OTHER_INPUTS = {"m2m_100": longer_than_the_table, "clip": padded_on_the_left_with_the_last_id}


class Positional(nn.Module):
    def __init__(self, row):
        super().__init__()
        self.model = row.build()
        self.names, self.flags = list(row.dynamic_axes), row.flags

    def outputs(self, *tensors):
        return self.model(**dict(zip(self.names, tensors, strict=True)), **self.flags)

    def forward(self, *tensors):
        return self.outputs(*tensors)[0]


def export(row, exporter, opset, path):
    axes = row.dynamic_axes
    options = (
        {"dynamo": True, "dynamic_shapes": (tuple(axes.values()),), "verbose": False}
        if exporter == "dynamo"
        else {"dynamo": False, "dynamic_axes": axes}
    )
    model, args = Positional(row).eval(), tuple(row.example().values())
    torch.onnx.export(model, args, path, input_names=list(axes), opset_version=opset, **options)


def outcome_of_running(row, path, inputs):
    """A verdict, and what to search for the entry's pattern."""
    name, expected = next(iter(Positional(row).outputs(*inputs.values()).items()))
    session = onnxruntime.InferenceSession(path)
    try:
        [got] = session.run(None, {key: tensor.numpy() for key, tensor in inputs.items()})
    except Exception as error:
        return "runtime_error", str(error)
    # Far outside the suite's tolerance, so that rounding cannot be the cause.
    if np.allclose(got, expected.detach().numpy(), rtol=0.05, atol=0.05):
        return "pass", ""
    return "mismatch", f"{name}: values differ"


def outcome_of(row, exporter, opset, path):
    try:
        export(row, exporter, opset, path)
    except Exception as error:
        return "export_error", "".join(traceback.format_exception(error))
    on_the_example = outcome_of_running(row, path, row.example())
    if row.model_type not in OTHER_INPUTS:
        return on_the_example
    assert on_the_example == ("pass", "")
    return outcome_of_running(row, path, OTHER_INPUTS[row.model_type](row.example()))


@pytest.mark.parametrize(("row", "exporter", "opset", "failure"), FAILURES)
def test_it_fails_alike_without_onnxconform(tmp_path, row, exporter, opset, failure):
    verdict, message = outcome_of(row, exporter, opset, str(tmp_path / "model.onnx"))
    assert verdict == failure.verdict, message
    assert re.search(failure.pattern, message), message


@pytest.mark.parametrize(
    "row",
    [p.values[0] for p in FAILURES if "Cannot view" in p.values[3].pattern],
    ids=lambda row: row.model_type,
)
def test_a_learned_bias_exports_without_gradients(tmp_path, row):
    with torch.no_grad():
        assert outcome_of(row, "dynamo", 20, str(tmp_path / "model.onnx")) == ("pass", "")


class WithCache(Positional):
    def forward(self, ids, keys, values):
        import transformers

        cache = transformers.DynamicCache([(keys, values)])
        return self.model(ids, None, None, cache, use_cache=True).logits


def test_repeat_interleave_keeps_cohere_from_being_traced_with_a_cache(tmp_path, monkeypatch):
    [row] = (row for row in CATALOG if row.model_type == "cohere")
    args = row.example()["input_ids"], torch.randn(2, 2, 4, 8), torch.randn(2, 2, 4, 8)
    axes = {"ids": [0, 1], "keys": [0, 2], "values": [0, 2]}

    def trace():
        options = {"input_names": list(axes), "dynamic_axes": axes, "opset_version": 20}
        torch.onnx.export(WithCache(row).eval(), args, tmp_path / "m.onnx", dynamo=False, **options)

    with pytest.raises(AssertionError, match="All tensors must have the same rank"):
        trace()
    real = torch.repeat_interleave
    monkeypatch.setattr(torch, "repeat_interleave", lambda x, n, dim: real(x, n, dim % x.ndim))
    trace()
