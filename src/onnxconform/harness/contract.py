"""Whether the exporter delivered what it was asked for."""

from __future__ import annotations

from collections.abc import Iterator

import onnx

from onnxconform.core.errors import UsageError
from onnxconform.core.result import Failure, Verdict
from onnxconform.graph.reading import (
    IR_WITH_PLAIN_INITIALIZERS,
    STANDARD_DOMAINS,
    declared_shape,
    fed_inputs,
    nodes,
    opset_of,
)
from onnxconform.harness.samples import Sample
from onnxconform.harness.trial import Trial


def require_contract(trial: Trial, model: onnx.ModelProto) -> None:
    if not model.HasField("graph"):
        return  # The checker has better words for this.
    breaches = [
        *_opset(trial, model),
        *_inputs(trial, model),
        *_output_names(trial, model),
        *_dynamic_axes(trial, model),
        *_initializer_style(trial, model),
    ]
    if breaches:
        raise Failure(Verdict.IGNORED_REQUEST, "\n".join(breaches))


def require_fit(trial: Trial, model: onnx.ModelProto, sample: Sample) -> None:
    """It is the caller's mistake to change the size of an axis that was left static."""
    if misfit := next(_misfits(trial, model, sample), None):
        raise UsageError(f"{sample.label} does not fit: {misfit}; name that axis in dynamic_axes")


def _opset(trial: Trial, model: onnx.ModelProto) -> Iterator[str]:
    delivered = opset_of(model)
    if delivered is None and all(node.domain not in STANDARD_DOMAINS for node in nodes(model)):
        return
    if delivered != trial.opset:
        yield f"asked for opset {trial.opset}, got opset {delivered}"


def _inputs(trial: Trial, model: onnx.ModelProto) -> Iterator[str]:
    feeds = trial.feeds(model, trial.example)
    for value in fed_inputs(model):
        if value.name not in feeds:
            yield f"the graph has an input {value.name!r}; asked for {trial.input_names}"
            continue
        dtype = feeds[value.name].dtype
        declared = value.type.tensor_type.elem_type
        if declared and (other := onnx.helper.tensor_dtype_to_np_dtype(declared)) != dtype:
            yield f"input {value.name!r} is declared {other}, but is {dtype}"
    yield from _misfits(trial, model, trial.example)


def _misfits(trial: Trial, model: onnx.ModelProto, sample: Sample) -> Iterator[str]:
    feeds = trial.feeds(model, sample)
    for value in fed_inputs(model):
        declared = declared_shape(value)
        if declared is None or value.name not in feeds:
            continue
        shape = list(feeds[value.name].shape)
        if len(declared) != len(shape) or any(
            isinstance(size, int) and size != actual
            for size, actual in zip(declared, shape, strict=True)
        ):
            yield f"input {value.name!r} is declared with shape {declared}, but has {shape}"


def _output_names(trial: Trial, model: onnx.ModelProto) -> Iterator[str]:
    # A missing output is no matter of names: the comparison reports it.
    if len(model.graph.output) >= len(trial.example.expected):
        chosen = {*trial.options.output_names, *(output.name for output in trial.example.expected)}
        for asked, value in zip(trial.output_names, model.graph.output, strict=False):
            if asked in chosen and value.name != asked:
                yield f"asked for an output named {asked!r}, got {value.name!r}"


def _dynamic_axes(trial: Trial, model: onnx.ModelProto) -> Iterator[str]:
    shapes = {value.name: declared_shape(value) or [] for value in fed_inputs(model)}
    for axis in trial.dynamic_axes:
        size = dict(enumerate(shapes.get(axis.input_name, []))).get(axis.axis)
        if axis.required and isinstance(size, int):
            yield f"axis {axis.axis} of {axis.input_name!r} is fixed at {size}, not dynamic"


def _initializer_style(trial: Trial, model: onnx.ModelProto) -> Iterator[str]:
    if model.ir_version < IR_WITH_PLAIN_INITIALIZERS:
        return
    as_inputs = trial.options.keep_initializers_as_inputs
    inputs = {value.name for value in model.graph.input}
    if wrong := [t.name for t in model.graph.initializer if (t.name in inputs) != as_inputs]:
        should = "should" if as_inputs else "should not"
        yield f"initializers {should} be among the graph's inputs: {', '.join(wrong[:5])}"
