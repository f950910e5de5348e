"""A decoder's file: which steps it serves, and its inputs and outputs beside the model's."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
import torch

from onnxconform.comparison.comparators import Allclose
from onnxconform.core.errors import UsageError
from onnxconform.core.naming import some_of
from onnxconform.core.sample import Sample
from onnxconform.generation.checks import decoding, generating, options_for
from onnxconform.generation.decoder import Caching, Decoder
from onnxconform.generation.facades import BRANCH, PAST, DecodingStep, as_input, is_cross_attention
from onnxconform.generation.layouts import FIRST, WITH_PAST, Layout
from onnxconform.generation.probes import BATCH
from onnxconform.generation.prompts import PaddingSide, Prompt
from onnxconform.graph.reading import declared_dtype, declared_shape, fed_inputs, nodes
from onnxconform.graph.storage import StoredModel
from onnxconform.options.parsed import Options
from onnxconform.verifier.axes import declared_axes
from onnxconform.verifier.check import Check
from onnxconform.verifier.contract import Interface
from onnxconform.verifier.onnx_file import interface_of
from onnxconform.verifier.ports import (
    OutputSelection,
    Port,
    Side,
    chosen_outputs,
    match_inputs,
    narrowed,
)
from onnxconform.verifier.source import OnnxFile


@dataclass(frozen=True)
class DecoderFile:
    stored: StoredModel
    layout: Layout
    role: str
    options: Options

    def check_against(self, model: Any, prompt: Prompt) -> Check:
        if "input_ids" not in self._inputs or "logits" not in self._outputs:
            raise UsageError(f"{self._name} is no decoder: it must take input_ids and give logits")
        notes: list[str] = []
        padding = self._padding(DecodingStep(model), notes)
        dtypes = {name: _dtype_of(value) for name, value in self._inputs.items()}
        decoder = Decoder(model, prompt, self._caching, padding, dtypes, self.layout.names)
        decoder.step.keeps_all_logits = (declared_shape(self._outputs["logits"]) or [])[1:2] != [1]
        call, returned = decoder.first_call(decoder.openings[0]), decoder.openings[0].returned
        self._require_ports(model, call, returned)

        eager = generating(decoder, call)
        example = eager.given_sample(prompt.label, eager.example.tensors)
        eager.selection = self._selection(example)
        example = replace(example, expected=eager.selection(example.expected))
        check = Check(
            source=OnnxFile(self.stored),
            passes=self.options.resolved_passes(),
            backend=self.options.resolved_backend(),
            contract=self._interface(example),
            reference=eager,
            example=example,
            inputs=[],
            comparator=Allclose(),
            notes=notes,
        )
        return decoding(check, decoder, self.options)

    @property
    def _name(self) -> str:
        return self.layout.files[self.role].name

    @functools.cached_property
    def _inputs(self) -> dict[str, onnx.ValueInfoProto]:
        return self._by_usual_name(fed_inputs(self.stored.proto))

    @functools.cached_property
    def _outputs(self) -> dict[str, onnx.ValueInfoProto]:
        return self._by_usual_name(self.stored.proto.graph.output)

    def _by_usual_name(self, values: Collection[Any]) -> dict[str, onnx.ValueInfoProto]:
        usual = {own: name for name, own in self.layout.names.items()}
        return {usual.get(value.name, value.name): value for value in values}

    @property
    def _caching(self) -> Caching:
        if self.role == WITH_PAST:
            return Caching.AFTER_THE_PROMPT
        return Caching.ALWAYS if any(x.startswith(PAST) for x in self._inputs) else Caching.NONE

    def _padding(self, step: DecodingStep, notes: list[str]) -> PaddingSide | None:
        rows, *_ = declared_shape(self._inputs["input_ids"]) or [BATCH]
        if isinstance(rows, int) or 2 not in self.options.domain.sizes.get(BATCH, [2]):
            return None
        if step.is_encoder_decoder:
            return "left"
        # Of the mask, this operator gets only the number of tokens in each row.
        if any(node.op_type == "GroupQueryAttention" for node in nodes(self.stored.proto)):
            return "right"
        needed = ["attention_mask", *(["position_ids"] if step.takes_positions else [])]
        if lacking := [name for name in needed if name not in self._inputs]:
            notes.append(f"no padded batch was tried, since the graph takes no {lacking[0]}")
        return None if lacking else "left"

    def _require_ports(
        self, model: Any, call: Mapping[str, Any], returned: Mapping[str, Any]
    ) -> None:
        unknown = {"takes": self._inputs.keys() - call, "gives": self._outputs.keys() - returned}
        for verb, names in unknown.items():
            if names:
                raise UsageError(
                    f"{self._name} {verb} {some_of(sorted(names))}, which this "
                    f"{type(model).__name__} does not; pass its own model, "
                    "or use verify with steps and feedback"
                )
        fills_a_cache = self.role == FIRST and WITH_PAST in self.layout.files
        needed = {
            name
            for name in returned
            if fills_a_cache or as_input(name) in self._inputs
            if not (self.role == WITH_PAST and is_cross_attention(name))
        }
        if lacking := needed - self._outputs.keys():
            raise UsageError(
                f"{self._name} does not give {some_of(sorted(lacking))}, which the next step needs"
            )

    def _selection(self, example: Sample) -> OutputSelection:
        names, paths = list(self._outputs), [f'out["{name}"]' for name in self._outputs]
        compared = chosen_outputs(options_for(self.options, names).outputs, paths, names)
        if BRANCH in self._inputs:  # They are placeholders after step 1, and show in the logits.
            compared -= {n for n, name in enumerate(names) if is_cross_attention(name)}
        all_paths = [output.path for output in example.expected]
        return OutputSelection(list(map(all_paths.index, paths)), set(range(len(paths))) - compared)

    def _interface(self, example: Sample) -> Interface:
        proto, is_lenient = self.stored.proto, self.options.expects_less_precision
        takes = Side.declared(self._name, self._inputs.values(), may_be_narrowed=is_lenient)
        gives = Side.declared(self._name, self._outputs.values(), may_be_narrowed=is_lenient)
        fed = Side("the model", [Port.holding(name, x) for name, x in example.inputs.items()])
        returned = Side("the model", [Port.holding(x.path, x.value) for x in example.expected])
        halves = narrowed(takes, fed, match_inputs(takes, fed, remedy=""))
        halves += narrowed(gives, returned, range(len(gives.ports)))
        axes = [
            axis
            for axis in declared_axes(proto, {x.name: example.inputs[x.name] for x in takes.ports})
            # An empty placeholder does not have the size that it is declared with.
            if not (BRANCH in self._inputs and is_cross_attention(axis.input_name))
        ]
        return interface_of(proto, example, axes, halves)


def _dtype_of(value: onnx.ValueInfoProto) -> torch.dtype:
    """Of an input that is made from the tokens."""
    dtype = declared_dtype(value)
    is_plain = dtype is not None and dtype.kind in "bif"
    return torch.from_numpy(np.empty(0, dtype)).dtype if is_plain else torch.long
