"""`verify`: an ONNX model that exists already, against its PyTorch model."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Unpack

import numpy as np
import onnx

from onnxconform.api.torch_model import (
    TorchModel,
    notes_on_hidden_tensors,
    reading_arguments,
    require_own_output_names,
)
from onnxconform.bundles.writing import Bundler
from onnxconform.core.compare import Output, in_graph_form
from onnxconform.core.errors import UsageError
from onnxconform.core.naming import aliases
from onnxconform.core.result import Result, about
from onnxconform.core.sample import NamedValues
from onnxconform.core.tolerance import Array
from onnxconform.execution.runner import run_task
from onnxconform.execution.task import Task
from onnxconform.graph.reading import fed_inputs
from onnxconform.graph.storage import ModelSource
from onnxconform.isolation.supervisor import Requirements
from onnxconform.options.keywords import VerifyOptions
from onnxconform.options.parsed import Options, chosen_comparator, chosen_probes
from onnxconform.probes.domain import domain_for
from onnxconform.pytorch.calls.arguments import Call, identifiers
from onnxconform.pytorch.calls.outputs import to_numpy
from onnxconform.pytorch.eager import Eager
from onnxconform.pytorch.state.process import as_for_a_check
from onnxconform.pytorch.wrappers import as_module
from onnxconform.verifier.axes import declared_axes
from onnxconform.verifier.check import Check
from onnxconform.verifier.onnx_file import file_name_of, interface_of, name_for, open_model
from onnxconform.verifier.ports import (
    OutputSelection,
    Port,
    Side,
    chosen_outputs,
    lacking_outputs,
    match_inputs,
    narrowed,
    paired_outputs,
)
from onnxconform.verifier.source import OnnxFile
from onnxconform.verifier.workspace import Workspace

_FILE, _MODEL = "the ONNX model", "the PyTorch model"
_REMEDY = "pass a tensor for each input, and say in input_names which is which"


def verify(
    onnx_model: ModelSource,
    model: Any,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    **options: Unpack[VerifyOptions],
) -> Result:
    """Run an ONNX file, its bytes or a ModelProto, and compare its outputs with eager PyTorch's.

    Returns a `Result` whatever the verdict. Raises `UsageError` for the caller's own mistakes.
    """
    parsed = Options.parse(options, VerifyOptions)
    return run_task(verify_task(onnx_model, model, args, kwargs, parsed), parsed.policy)


def verify_task(
    onnx_model: ModelSource, model: Any, args: Any, kwargs: Any, options: Options
) -> Task:
    subject = TorchModel.of(model, args, kwargs, options)
    return Task(
        partial(_build, onnx_model, subject),
        conditions=as_for_a_check,
        requirements=lambda: subject.requirements(Requirements()),
        leave_bundle=Bundler.for_a_graph(options, name_for(onnx_model)),
        can_be_repeated=not subject.is_streamed,
    )


def _build(onnx_model: ModelSource, subject: TorchModel, workspace: Workspace) -> Check:
    options = subject.options
    stored = open_model(onnx_model, _FILE, workspace.scratch)
    passes, backend = options.resolved_passes(), options.resolved_backend()
    model = as_module(subject.model, options.state_dict)
    call = Call.of(model, subject.args, subject.kwargs, options.input_names)
    notes = notes_on_hidden_tensors(call, "every run")
    halves: list[str] = []
    names, fixed = _match_inputs(stored.proto, model, call, options, notes, halves)

    workspace.report(Eager.activity)
    eager = Eager(model, call, names, training=options.training)
    example = eager.given_sample("the example", call.tensors)
    eager.selection = _match_outputs(stored.proto, example.expected, options, notes, halves)
    example = dataclasses.replace(example, expected=eager.selection(example.expected))
    axes = declared_axes(stored.proto, example.inputs)
    own_names = dict(zip(call.input_names((), ()), names, strict=True))
    domain = domain_for(options.domain, axes, example.inputs, own_names)
    output_names = [value.name for value in stored.proto.graph.output]
    postprocess = subject.postprocess(eager, example)
    comparator = chosen_comparator(options, example.expected, output_names, notes, postprocess)
    return Check(
        source=OnnxFile(stored),
        file_name=file_name_of(onnx_model),
        passes=passes,
        backend=backend,
        contract=interface_of(stored.proto, example, axes, halves, fixed),
        reference=eager,
        example=example,
        inputs=[
            subject.given(eager, example),
            *chosen_probes(options, domain, reading_arguments(eager)),
        ],
        comparator=comparator,
        masking=subject.masking(eager),
        postprocess=postprocess,
        notes=notes,
    )


def _match_inputs(
    proto: onnx.ModelProto,
    model: Any,
    call: Call,
    options: Options,
    notes: list[str],
    halves: list[str],
) -> tuple[list[str], NamedValues]:
    """The graph's name for each tensor of the call, and what it takes besides.

    Inputs that it takes in float16 in place of float32 are added to `halves`.
    """
    given, is_lenient = options.input_names, options.expects_less_precision
    graph = Side.declared(_FILE, fed_inputs(proto), may_be_narrowed=is_lenient)
    taken = [port.name for port in graph.ports]
    names = call.input_names(given, ())
    # `input_0` says only where an argument stands, and a graph may count from elsewhere.
    trusted = set(taken) <= set(names)
    tensors = {}
    for position, (name, leaf) in enumerate(zip(names, call.tensor_leaves, strict=True)):
        is_numbered = position >= len(given) and not trusted and re.fullmatch(r"input_\d+", name)
        array = _as_the_graph_takes(to_numpy(leaf.value), graph)
        tensors[leaf.path] = (
            Port.holding(f"argument {position}", array)
            if is_numbered
            else Port.holding(name, array, aliases(leaf.path))
        )
    # Tracing makes inputs of numbers and of defaults too.
    extras = call.traced_extras(model)
    if len(taken - extras.keys()) <= len(tensors):
        extras = {path: value for path, value in extras.items() if path in taken}
    ports = tensors | {path: Port(path, shape=np.shape(x)) for path, x in extras.items()}
    paths = [path for path in call.traced_inputs(model) if path in ports]
    if given:
        paths = list(ports)
    side = Side(_MODEL, [ports[path] for path in paths])
    positions = match_inputs(graph, side, _REMEDY)
    halves += narrowed(graph, side, positions)
    in_graph = {paths[position]: name for position, name in zip(positions, taken, strict=True)}
    lacking = [path for path in tensors if path not in in_graph]
    notes += [about(f"{_FILE} has no input for ", path) for path in lacking]
    in_graph |= dict(zip(lacking, identifiers(lacking, taken), strict=True))
    fixed = {in_graph[path]: value for path, value in extras.items() if path in in_graph}
    return [in_graph[path] for path in tensors], fixed


def _match_outputs(
    proto: onnx.ModelProto,
    outputs: Sequence[Output],
    options: Options,
    notes: list[str],
    halves: list[str],
) -> OutputSelection:
    given, is_lenient = options.output_names, options.expects_less_precision
    if len(given) > len(outputs):
        raise UsageError(f"{len(given)} output_names were given for {len(outputs)} outputs")
    require_own_output_names(given, outputs)
    if any(value.type.HasField("sequence_type") for value in proto.graph.output):
        # Its items can only be taken in their order.
        chosen = chosen_outputs(options.outputs, [output.path for output in outputs], given)
        return OutputSelection(ignored=set(range(len(outputs))) - chosen)
    ports = []
    for position, output in enumerate(outputs):
        names = given[position : position + 1] or (output.name, *aliases(output.path[3:]))
        dtype = None if output.is_number else output.value.dtype
        ports.append(Port(output.path, dtype, output.value.shape, names))
    model = Side(_MODEL, ports)
    graph = Side.declared(_FILE, proto.graph.output, may_be_narrowed=is_lenient)
    selection = paired_outputs(graph, model, options.outputs, may_lack_some=True)
    halves += narrowed(graph, model, selection.order or ())
    notes += [
        about(f"{_FILE} has no output for ", path)
        for path in lacking_outputs(graph, model, selection, options.outputs)
    ]
    return selection


def _as_the_graph_takes(array: Array, graph: Side) -> Array:
    has_that_dtype = any(port.dtype == array.dtype for port in graph.ports)
    return array if has_that_dtype else in_graph_form(array, array.real.dtype)
