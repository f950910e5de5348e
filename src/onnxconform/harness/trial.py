"""A job made ready: its names resolved, its model run once, its options made plain."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch

from onnxconform.backends.interface import Backend, Feeds
from onnxconform.core.errors import UsageError
from onnxconform.core.result import Blame
from onnxconform.core.tolerance import Tolerance
from onnxconform.exporters.interface import ExportRequest, default_opset_of, resolve_exporter
from onnxconform.graph.reading import fed_inputs
from onnxconform.harness.job import Job, Progress, Stage
from onnxconform.harness.passes import Pass
from onnxconform.harness.samples import Sample, given_sample, tensors_like
from onnxconform.pytorch.annotations import return_extra_outputs
from onnxconform.pytorch.arrays import in_graph_form, to_numpy
from onnxconform.pytorch.axes import dynamic_axes_of, flat_shapes, named_axes
from onnxconform.pytorch.call import Call, identifiers, is_scripted
from onnxconform.pytorch.copying import holds_state
from onnxconform.pytorch.subject import Subject, as_module


class Trial:
    def __init__(self, job: Job, scratch: Path, report: Callable[[Progress], None]) -> None:
        options = self.options = job.options
        self.job = job
        self.scratch = scratch
        self.report = report
        self.exporter = resolve_exporter(options.exporter)
        self.opset = options.opset_version or default_opset_of(self.exporter)
        self.passes = [Pass.resolve(spec) for spec in options.passes]
        self.backend = Backend.resolve(options.backend, options.providers)
        self.tolerance = Tolerance(options.rtol, options.atol)

        model = as_module(job.model, options.state_dict)
        self._scripted = is_scripted(model)
        self.flatten = options.flatten and not self._scripted
        call = Call.of(model, job.args, job.kwargs, options.input_names if self.flatten else ())
        self.subject = Subject(model, call, training=options.training)
        weights: Iterable[str] = () if self.flatten else getattr(model, "state_dict", dict)()
        self.input_names = call.input_names(options.input_names, {*options.output_names, *weights})
        self._numbers = {} if self.flatten else call.traced_numbers(model)

        self.enter("the eager run", Blame.MODEL)
        self.example = given_sample(self.subject, "the example", call.tensors)
        self.given_samples = [self.example]
        self.output_names = self._output_names()
        for number, args in enumerate(options.test_with_inputs):
            label = f"test_with_inputs[{number}]"
            tensors = tensors_like(call, args, label)
            self.given_samples.append(given_sample(self.subject, label, tensors))

        inputs = dict(zip(self.input_names, call.tensors, strict=True))
        self._named_axes = named_axes(options.dynamic_axes or {}, inputs, self._output_ranks())
        specs: dict[str, Any] = {name: self._named_axes.get(name, {}) for name in inputs}
        if options.dynamic_shapes is not None:
            specs = dict(zip(inputs, flat_shapes(options.dynamic_shapes, call), strict=True))
        self._flat_shapes = tuple(spec or None for spec in specs.values())
        self.dynamic_axes = list(dynamic_axes_of(specs))

    @property
    def notes(self) -> list[str]:
        """Arguments that the caller may take for inputs, though the export has them fixed."""
        return [
            f"{leaf.path} is a {type(leaf.value).__name__}, whose values are fixed in the export; "
            "to have them as inputs, pass tensors, or register its type as a pytree"
            for leaf in self.subject.example.leaves
            if not torch.is_tensor(leaf.value) and not callable(leaf.value)
            if holds_state(leaf.value)
        ]

    @property
    def target(self) -> dict[str, Any]:
        """By name, for the record."""
        return {
            "exporter": self.exporter.name,
            "opset": self.opset,
            "passes": [onnx_pass.name for onnx_pass in self.passes],
            "backend": self.backend.name,
            "providers": [name for name, _ in self.backend.providers],
        }

    def enter(self, stage: str, suspect: Blame) -> None:
        self.report(Stage(stage, suspect))

    def export_request(self) -> ExportRequest:
        options, subject = self.options, self.subject
        model, call = (
            subject.flat_copy(self.input_names) if self.flatten else subject.faithful_copy()
        )
        if any(output.name for output in self.example.expected):
            return_extra_outputs(model)
        shapes = options.dynamic_shapes
        return ExportRequest(
            model=model,
            args=call.args,
            kwargs=call.kwargs,
            opset_version=self.opset,
            input_names=list(self.input_names),
            scratch=self._empty_folder(),
            output_names=list(self.output_names) or None,
            dynamic_axes={name: dict(axes) for name, axes in self._named_axes.items()} or None,
            dynamic_shapes=self._flat_shapes if self.flatten and shapes is not None else shapes,
            do_constant_folding=options.do_constant_folding,
            keep_initializers_as_inputs=options.keep_initializers_as_inputs,
            training=options.training,
            export_options=dict(options.export_options),
        )

    def feeds(self, model: onnx.ModelProto, sample: Sample) -> Feeds:
        """Values for those of the graph's inputs that have a name which was asked for."""
        tensors = dict(zip(self.input_names, sample.tensors, strict=True))
        feeds = {}
        for value in fed_inputs(model):
            element_type = value.type.tensor_type.elem_type
            dtype = onnx.helper.tensor_dtype_to_np_dtype(element_type) if element_type else None
            if value.name in tensors:
                feeds[value.name] = in_graph_form(to_numpy(tensors[value.name]), dtype)
            elif value.name in self._numbers:
                feeds[value.name] = np.array(self._numbers[value.name], dtype)
        return feeds

    def _empty_folder(self) -> Path:
        """The scratch folder itself at first: making and removing another takes 4% of a check."""
        return (
            Path(tempfile.mkdtemp(dir=self.scratch))
            if any(self.scratch.iterdir())
            else self.scratch
        )

    def _output_names(self) -> list[str]:
        """Dynamo names an unnamed output after an input that it equals, which is invalid."""
        names, outputs = list(self.options.output_names), self.example.expected
        extras = [output.name for output in outputs if output.name]
        own = len(outputs) - len(extras)
        if len(names) > own:
            raise UsageError(f"{len(names)} output_names were given for {own} outputs")
        if taken := {*names, *self.input_names}.intersection(extras):
            raise UsageError(f"as_output({min(taken)!r}): an input or output has that name already")
        if self._scripted:  # A list that it returns is one output, so the count is not known.
            return names
        unnamed = (f"output_{n}" for n in range(len(names), own))
        return [*names, *identifiers(unnamed, {*names, *extras, *self.input_names}), *extras]

    def _output_ranks(self) -> dict[str, int]:
        named = zip(self.output_names, self.example.expected, strict=False)
        return {name: output.value.ndim for name, output in named}
