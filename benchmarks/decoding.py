"""What `check_generation` costs, as a multiple of exporting and decoding on both sides by hand.

Each is timed in a fresh process, after the imports and the loading. It needs transformers:

    python benchmarks/decoding.py [--exporter torchscript|dynamo]
"""

import argparse
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import onnxruntime
import torch
import transformers

from onnxconform import check_generation
from onnxconform.generation.facades import DecodingStep

MODELS = ("distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct")
TEXT, STEPS = "The export was wrong, and nobody had said a word about", 16


def export(model, exporter, path):
    """Returns the cache to start from."""
    step, tokens = DecodingStep(model).eval(), torch.ones(2, 7, dtype=torch.long)
    mask, positions = torch.tensor([[1] * 7, [0] + [1] * 6]), torch.arange(7).repeat(2, 1)
    _, *presents = step(
        input_ids=tokens[:, :4], attention_mask=mask[:, :4], position_ids=positions[:, :4]
    ).items()
    cache = {name.replace("present", "past_key_values"): x for name, x in presents}
    inputs = {"input_ids": tokens[:, 4:], "attention_mask": mask, "position_ids": positions[:, 4:]}
    inputs = {name: x.clone() for name, x in (inputs | cache).items()}
    axes = {name: (0, 2) if name in cache else (0, 1) for name in inputs}

    class Flat(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, *tensors):
            return tuple(step(**dict(zip(inputs, tensors, strict=True))).values())

    if exporter == "dynamo":
        shapes = (tuple(dict.fromkeys(each, torch.export.Dim.DYNAMIC) for each in axes.values()),)
        options = {"dynamic_shapes": shapes, "verbose": False}
    else:
        options = {"dynamic_axes": {name: list(each) for name, each in axes.items()}}
    arguments, is_dynamo = tuple(inputs.values()), exporter == "dynamo"
    torch.onnx.export(
        Flat().eval(), arguments, path, input_names=list(inputs), dynamo=is_dynamo, **options
    )
    return {name: x[:1, :, :0].numpy() for name, x in cache.items()}


def by_hand(model, prompt, exporter):
    with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
        cache = export(model, exporter, path := Path(folder, "model.onnx"))
        session = onnxruntime.InferenceSession(path)
        tokens = new = prompt.numpy()
        for _ in range(STEPS):
            positions = np.arange(tokens.shape[1])[None, -new.shape[1] :]
            mask = np.ones_like(tokens)
            feeds = {"input_ids": new, "attention_mask": mask, "position_ids": positions}
            logits, *presents = session.run(None, feeds | cache)
            cache, new = dict(zip(cache, presents, strict=True)), logits[:, -1:].argmax(-1)
            tokens = np.concatenate([tokens, new], 1)
    right = model.generate(prompt, max_new_tokens=STEPS, do_sample=False, eos_token_id=None)
    assert tokens.tolist() == right.tolist()


def checked(model, prompt, exporter):
    check_generation(model, prompt, steps=STEPS, exporter=exporter).raise_for_failure()


def seconds(way, name, exporter):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    prompt = transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids
    start = time.perf_counter()
    way(model, prompt, exporter)
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    exporters = ("torchscript", "dynamo")
    parser.add_argument("--exporter", choices=exporters)
    chosen = parser.parse_args().exporter
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
        for exporter in [chosen] if chosen else exporters:
            for name in MODELS:
                plain, check = (
                    pool.submit(seconds, way, name, exporter).result() for way in (by_hand, checked)
                )
                print(f"{name}, {exporter}: {check:.1f} s / {plain:.1f} s = {check / plain:.2f}")


if __name__ == "__main__":
    main()
