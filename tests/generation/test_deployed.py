"""Pretrained models as optimum and onnxruntime-genai write them: `tox -e deployed`."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from decoders import with_a_wrong_weight
from generation.write_folders import PRETRAINED, auto_class

import onnxconform as oc

pytestmark = pytest.mark.extended
SPLIT, MERGED = "decoder_with_past_model.onnx", "decoder_model_merged.onnx"
FILES = [
    *((folder, file) for folder in ("t5", "whisper", "gpt2") for file in (SPLIT, MERGED)),
    *((folder, "model.onnx") for folder in ("gpt2", "llama", "llama-int4")),
]


def prompt_for(kind):
    if kind != "whisper":
        text = "translate English to German: The export was wrong, and nobody had said a word."
        return transformers.AutoTokenizer.from_pretrained(PRETRAINED[kind])(
            text, return_tensors="pt"
        )
    extractor = transformers.AutoFeatureExtractor.from_pretrained(PRETRAINED[kind])
    tone = extractor(np.sin(np.arange(32000) / 14) / 10, sampling_rate=16000, return_tensors="pt")
    english_transcript = torch.tensor([[50258, 50259, 50359, 50363]])
    return {"input_ids": tone.input_features, "decoder_input_ids": english_transcript}


@pytest.mark.parametrize(("name", "file"), FILES)
def test_it_passes_and_a_planted_fault_names_its_file(tmp_path, name, file):
    folder, kind = Path(os.environ["DEPLOYED"], name), name.partition("-")[0]
    model, options = auto_class(kind).from_pretrained(PRETRAINED[kind]), dict(prompt_for(kind))
    if name.endswith("int4"):
        options["accept"] = oc.Accuracy(cosine=0.9, top1=0.6)
    result = oc.verify_generation(folder / file, model, **options)
    print(result)
    assert result.ok

    factor = 3 if "accept" in options else 1.05
    broken = with_a_wrong_weight(folder, tmp_path / name, file, factor)
    result = oc.verify_generation(broken / file, model, **options)
    shutil.rmtree(broken)
    print(result)
    assert result.verdict == "mismatch"
    assert result.message.endswith(f"\nthe file was {file}")
