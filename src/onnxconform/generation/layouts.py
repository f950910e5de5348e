"""A model's graphs in a folder, as optimum, transformers.js or onnxruntime-genai left it."""

from __future__ import annotations

import json
import os
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from onnxconform.core.errors import UsageError, describe
from onnxconform.generation.facades import PAST, PRESENT

ENCODER, SINGLE, MERGED = "encoder_model", "model", "decoder_model_merged"
FIRST, WITH_PAST = "decoder_model", "decoder_with_past_model"
_IN_ORDER = (ENCODER, SINGLE, MERGED, FIRST, WITH_PAST)
# What follows the role is the variant, as in decoder_model_merged_q4.onnx.
_NAME = re.compile(rf"({'|'.join(_IN_ORDER)})([_.-].*)?\.onnx")
_GENAI_CONFIG = "genai_config.json"
_GENAI_CACHE = {
    "past_key_names": f"{PAST}.%d.key",
    "past_value_names": f"{PAST}.%d.value",
    "present_key_names": f"{PRESENT}.%d.key",
    "present_value_names": f"{PRESENT}.%d.value",
}


@dataclass(frozen=True)
class Layout:
    files: Mapping[str, Path]
    """By role, each after those that feed it."""
    names: Mapping[str, str] = field(default_factory=dict)
    """The graphs' own names for inputs and outputs, by optimum's."""
    unchecked: tuple[str, ...] = ()
    """The folder's other graphs."""


def find_layout(path: Any, *, has_an_encoder: bool) -> Layout:
    """A file stands for itself and for those beside it that it needs."""
    if not isinstance(path, str | os.PathLike):
        raise UsageError(
            f"the path must name a folder or an ONNX file, not a {type(path).__name__}"
        )
    if not (path := Path(path).absolute()).exists():
        raise UsageError(f"{path} does not exist; name a folder or an ONNX file")
    layout = _of_folder(path) if path.is_dir() else _around(path)
    files, folder = layout.files, next(iter(layout.files.values())).parent
    if has_an_encoder and ENCODER not in files:
        raise UsageError(f"{folder} lacks {ENCODER}.onnx, which an encoder-decoder model needs")
    if ENCODER in files and not has_an_encoder:
        raise UsageError(f"{folder} has {files[ENCODER].name}, but the model has no encoder")
    if files.keys() == {ENCODER}:
        raise UsageError(f"{folder} lacks a decoder: {FIRST}.onnx or {MERGED}.onnx")
    if WITH_PAST in files and FIRST not in files:
        raise UsageError(
            f"{folder} lacks {FIRST}.onnx, which reads the prompt for {WITH_PAST}.onnx"
        )
    return layout


def _of_folder(folder: Path) -> Layout:
    if (folder / _GENAI_CONFIG).exists():
        return _of_genai(folder / _GENAI_CONFIG)
    if not any(folder.glob("*.onnx")) and (folder / "onnx").is_dir():
        return _of_folder(folder / "onnx")
    graphs, variants = sorted(folder.glob("*.onnx")), _variants_in(folder)
    decoders = [variant for variant, files in variants.items() if files.keys() != {ENCODER}]
    if len(graphs) == 1:
        return _around(graphs[0])
    if not variants:
        raise UsageError(
            f"{folder} has no {SINGLE}.onnx, {FIRST}.onnx, {MERGED}.onnx or {_GENAI_CONFIG}; "
            "name the decoder's file"
        )
    if len(decoders) > 1 and "" not in decoders:
        choices = ", ".join(variant[1:] for variant in decoders)
        raise UsageError(f"{folder} has several variants ({choices}); name a decoder's file")
    files = _with_an_encoder(variants, min(decoders or variants))
    return Layout(files, unchecked=tuple(x.name for x in graphs if x not in files.values()))


def _around(file: Path) -> Layout:
    if (config := file.with_name(_GENAI_CONFIG)).exists():
        return _of_genai(config, file)
    if not (match := _NAME.fullmatch(file.name)):
        encoder = _variants_in(file.parent)[""].get(ENCODER)
        return Layout(({ENCODER: encoder} if encoder else {}) | {SINGLE: file})
    role, variant = match.groups("")
    needed = {ENCODER: _IN_ORDER, FIRST: [FIRST, WITH_PAST], WITH_PAST: [FIRST, WITH_PAST]}
    roles = {ENCODER, *needed.get(role, [role])}
    files = _with_an_encoder(_variants_in(file.parent), variant)
    return Layout({role: file for role, file in files.items() if role in roles})


def _variants_in(folder: Path) -> defaultdict[str, dict[str, Path]]:
    variants: defaultdict[str, dict[str, Path]] = defaultdict(dict)
    for file in sorted(folder.glob("*.onnx")):
        if match := _NAME.fullmatch(file.name):
            role, variant = match.groups("")
            variants[variant][role] = file
    return variants


def _with_an_encoder(variants: Mapping[str, dict[str, Path]], variant: str) -> dict[str, Path]:
    """A quantized decoder is often run after the plain encoder."""
    plain = variants.get("", {})
    files = {role: plain[role] for role in plain.keys() & {ENCODER}} | variants[variant]
    return {role: files[role] for role in _IN_ORDER if role in files}


def _of_genai(config: Path, file: Path | None = None) -> Layout:
    try:
        model = json.loads(config.read_bytes())["model"]
        decoder = model["decoder"]
        file = file or config.parent / decoder["filename"]
        own = {**decoder.get("inputs", {}), **decoder.get("outputs", {})}
        names = {role: name for role, name in own.items() if role not in _GENAI_CACHE}
        for layer in range(decoder["num_hidden_layers"]):
            names |= {_GENAI_CACHE[x] % layer: own[x] % layer for x in own.keys() & _GENAI_CACHE}
    except KeyError as error:
        raise UsageError(f"{config} lacks the entry {error}") from error
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise UsageError(f"cannot read {config}: {describe(error)}") from error
    if others := sorted(model.keys() & {"encoder", "vision", "speech", "embedding"}):
        raise UsageError(f"{config} has a model for {others[0]}, and only a lone decoder is read")
    if not file.is_file():
        raise UsageError(f"{config.parent} lacks {file.name}, which its {_GENAI_CONFIG} names")
    return Layout({SINGLE: file}, names)
