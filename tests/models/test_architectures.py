"""Architectures from transformers and torchvision, with random weights."""

import pytest
import torch
from torch import nn

import onnxconform as oc

pytestmark = pytest.mark.extended


def llama(**rope):
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=50,
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=32,
        initializer_range=0.3,
        rope_parameters={"rope_type": "default", "rope_theta": 100.0, **rope},
        attn_implementation="eager",
    )
    return transformers.LlamaModel(config)


class Prompt(nn.Module):
    def __init__(self, llama):
        super().__init__()
        self.llama = llama

    def forward(self, ids):
        return self.llama(ids, torch.ones_like(ids), use_cache=False).last_hidden_state


each_way_to_declare = pytest.mark.parametrize(
    "axes",
    [
        {"dynamic_axes": {"ids": {1: "length"}}},
        {"dynamic_shapes": {"ids": {1: torch.export.Dim("length", max=128)}}},
    ],
    ids=["by name", "with a maximum"],
)


def prompted(model, axes):
    return oc.check(Prompt(model), torch.randint(50, (1, 8)), exporter="torchscript", **axes)


@each_way_to_declare
def test_dynamic_rope_is_caught_past_the_32_positions_of_a_llama(axes):
    result = prompted(llama(rope_type="dynamic", factor=4.0), axes)
    assert (result.verdict, result.blame) == ("mismatch", "exporter"), str(result)
    assert "in submodule llama.rotary_emb (" in result.location, str(result)


@each_way_to_declare
def test_a_llama_with_default_rope_passes(axes):
    result = prompted(llama(), axes)
    assert (result.verdict, result.notes) == ("pass", ()), str(result)


class CachedStep(Prompt):
    def forward(self, ids, mask, keys, values):
        import transformers

        cache = transformers.DynamicCache()
        cache.update(keys, values, 0)
        y = self.llama(ids, mask, past_key_values=cache, use_cache=True).last_hidden_state
        return y, cache.layers[0].keys, cache.layers[0].values


@pytest.mark.parametrize("total", ["past+seq", "total"])
def test_a_cached_step_of_a_llama_passes(total):
    ids, mask = torch.randint(50, (1, 3)), torch.ones(1, 8, dtype=torch.int64)
    args = ids, mask, torch.randn(1, 2, 5, 8), torch.randn(1, 2, 5, 8)
    axes = {"ids": {1: "seq"}, "mask": {1: total}, "keys": {2: "past"}, "values": {2: "past"}}
    result = oc.check(CachedStep(llama()), args, exporter="torchscript", dynamic_axes=axes)
    assert result.ok, str(result)


def untrained(name, images, **options):
    """Its batch norms are fitted to `images`, or else the signal would die out on the way."""
    torchvision = pytest.importorskip("torchvision")
    model = torchvision.models.get_model(name, weights=None, **options).eval()
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
            module.train()
    with torch.no_grad():
        model(images)
    return model.eval()


def test_rounding_that_an_efficientnet_magnifies_is_no_fault():
    images = torch.rand(4, 3, 224, 224)
    result = oc.check(untrained("efficientnet_b0", images), images[:2], exporter="dynamo")
    assert result.ok, str(result)


def detect(name, **options):
    images = torch.rand(4, 3, 224, 224)
    model = untrained(name, images, weights_backbone=None)
    return oc.check(model, ([images[0]],), exporter="torchscript", **options)


def test_a_detector_whose_scores_nearly_tie_passes():
    result = detect("ssdlite320_mobilenet_v3_large")
    assert result.ok, str(result)


def test_faster_rcnn_fails_only_where_it_has_no_proposals():
    """That fault is real. The probes before it move scores across their threshold, and pass."""
    result = detect("fasterrcnn_mobilenet_v3_large_320_fpn")
    assert (result.verdict, result.blame) == ("runtime_error", "exporter"), str(result)
    assert "(huge values)" in result.message
    assert "`if boxes.numel() == 0:`) from False to True" in result.message
