"""Has optimum or onnxruntime-genai write the folders that the tests read.

    python tests/generation/write_folders.py optimum|genai tiny|pretrained FOLDER

optimum-onnx needs transformers 4 and the other 5, so `tox -e deployed` installs them apart. The
tiny ones are kept in `folders/`, each with its checkpoint.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from huggingface_hub import snapshot_download

TOKENS = {"vocab_size": 50, "bos_token_id": 1, "eos_token_id": 1, "pad_token_id": 0}
SIZES = {"num_hidden_layers": 1, "num_attention_heads": 2, "hidden_size": 16}
WIDE = {"initializer_range": 0.3, "max_position_embeddings": 64}
SPEECH = {
    "decoder_start_token_id": 2,
    "encoder_layers": 1,
    "decoder_layers": 1,
    "decoder_attention_heads": 2,
    "encoder_ffn_dim": 24,
    "decoder_ffn_dim": 24,
    "max_target_positions": 40,
    "init_std": 0.3,
    "begin_suppress_tokens": None,
}
TINY = {
    "t5": {"decoder_start_token_id": 0, "d_kv": 8, "d_ff": 24, "num_decoder_layers": 1},
    "whisper": SPEECH,
    "gpt2": WIDE | {"n_inner": 24},
    "llama": WIDE | {"hidden_size": 32, "intermediate_size": 24, "num_key_value_heads": 1},
}
PRETRAINED = {
    "t5": "google-t5/t5-small",
    "whisper": "openai/whisper-tiny",
    "gpt2": "distilbert/distilgpt2",
    "llama": "HuggingFaceTB/SmolLM2-135M-Instruct",
}
TASKS = {
    "t5": "text2text-generation",
    "whisper": "automatic-speech-recognition",
    "gpt2": "text-generation",
}


def auto_class(kind):
    head = {"t5": "Seq2SeqLM", "whisper": "SpeechSeq2Seq"}.get(kind, "CausalLM")
    return getattr(transformers, f"AutoModelFor{head}")


def tiny(kind, folder):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **TOKENS | SIZES | TINY[kind])
    auto_class(kind).from_config(config).save_pretrained(folder)
    return folder


def pretrained(kind, _):
    return snapshot_download(PRETRAINED[kind], allow_patterns=["*.json", "*.safetensors", "*.txt"])


def optimum(checkpoint_of, home):
    from optimum.exporters.onnx import export, onnx_export_from_model
    from optimum.exporters.onnx.model_configs import GPT2OnnxConfig
    from optimum.onnx import merge_decoders

    for kind, task in TASKS.items():
        folder = home / kind
        model = auto_class(kind).from_pretrained(checkpoint_of(kind, folder))
        onnx_export_from_model(model, folder, task=f"{task}-with-past", do_validation=False)
    # Its command no longer splits a lone decoder, but the hub has many such folders.
    files = [folder / f"decoder_{name}.onnx" for name in ("model", "with_past_model")]
    for file, takes_past in zip(files, (False, True), strict=True):
        config = GPT2OnnxConfig(model.config, task, use_past=True, use_past_in_inputs=takes_past)
        export(model, config, file)
    merge_decoders(*files, save_path=folder / "decoder_model_merged.onnx")


def genai(checkpoint_of, home):
    checkpoint, folders = checkpoint_of("llama", home / "llama"), {"fp32": "llama"}
    if checkpoint_of is tiny:  # The builder wants a tokenizer, and this one needs no vocabulary.
        transformers.ByT5Tokenizer(extra_ids=0).save_pretrained(checkpoint)
    else:
        folders["int4"] = "llama-int4"
    for precision, name in folders.items():
        with tempfile.TemporaryDirectory() as cache:
            options = ["-i", checkpoint, "-o", home / name, "-p", precision, "-e", "cpu"]
            builder = [sys.executable, "-m", "onnxruntime_genai.models.builder"]
            subprocess.run([*builder, *options, "-c", cache], check=True)
        for file in (home / name).glob("*token*"):
            file.unlink()


if __name__ == "__main__":
    _, writer, size, home = sys.argv
    write = {"optimum": optimum, "genai": genai}[writer]
    write({"tiny": tiny, "pretrained": pretrained}[size], Path(home).absolute())
