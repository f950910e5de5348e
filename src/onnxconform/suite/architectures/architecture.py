"""One row of the catalog, and how its model is built. Only this module imports transformers."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

import torch
from torch import Tensor, nn

from onnxconform.pytorch.state.process import preserved_random_state, seed_from
from onnxconform.suite.architectures.examples import Input
from onnxconform.suite.support import trained


class Family(StrEnum):
    """A heading of the scoreboard."""

    ENCODER = "Text encoders"
    DECODER = "Decoders"
    SLIDING_WINDOW = "Sliding windows"
    EXPERTS = "Mixtures of experts"
    ENCODER_DECODER = "Encoder-decoders"
    VISION = "Vision"
    AUDIO = "Audio"
    MULTIMODAL = "Text and images"


class Task(StrEnum):
    """The Auto class that builds the model with its head."""

    FEATURES = "AutoModel"
    MASKED_LM = "AutoModelForMaskedLM"
    CAUSAL_LM = "AutoModelForCausalLM"
    SEQ2SEQ_LM = "AutoModelForSeq2SeqLM"
    IMAGE_CLASSES = "AutoModelForImageClassification"
    SEGMENTATION = "AutoModelForSemanticSegmentation"
    DETECTION = "AutoModelForObjectDetection"
    AUDIO_CLASSES = "AutoModelForAudioClassification"
    CTC = "AutoModelForCTC"
    TRANSCRIPTION = "AutoModelForSpeechSeq2Seq"


_WITH_A_CACHE = (Task.CAUSAL_LM, Task.SEQ2SEQ_LM, Task.TRANSCRIPTION)


@dataclass(frozen=True, eq=False)
class Architecture:
    model_type: str
    """transformers' name for it, and its part of a case id."""
    family: Family
    task: Task
    inputs: tuple[Input, ...]
    overrides: Mapping[str, Any]
    """Of its default config."""

    @property
    def is_installed(self) -> bool:
        import transformers

        return self.model_type in transformers.CONFIG_MAPPING

    @property
    def dynamic_axes(self) -> dict[str, dict[int, str]]:
        return {each.name: dict(each.axes) for each in self.inputs}

    @property
    def flags(self) -> dict[str, bool]:
        """The arguments of `forward` that are not tensors."""
        return {"use_cache": False} if self.task in _WITH_A_CACHE else {}

    def example(self) -> dict[str, Tensor]:
        """The same every time."""
        with preserved_random_state():
            seed_from(f"{self.model_type} inputs")
            return {each.name: each.draw() for each in self.inputs}

    def build(self) -> nn.Module:
        """In eval mode, and with the same weights every time."""
        import transformers

        # Configs write into the dicts that they are given, and rows share theirs.
        config = transformers.AutoConfig.for_model(self.model_type, **copy.deepcopy(self.overrides))
        with preserved_random_state():
            seed_from(self.model_type)
            model: nn.Module = getattr(transformers, self.task).from_config(config)
            return trained(_with_large_weights(model)).eval()


def _with_large_weights(model: nn.Module) -> nn.Module:
    """Each layer keeps the scale of its input.

    With transformers' own weights, a tiny model attends and routes almost evenly, and some tables
    of positions are zero. `initializer_range` does not reach all of them.
    """
    with torch.no_grad():
        for module in model.modules():
            is_convolution = isinstance(module, nn.Conv1d | nn.Conv2d)
            for weight in module.parameters(recurse=False):
                if weight.ndim > 1 and weight.requires_grad:
                    terms = weight[0].numel() if is_convolution else weight.shape[-1]
                    weight.normal_(std=terms**-0.5)
    return model
