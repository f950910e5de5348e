"""`check` and `run_model_test`: a model's export against the model itself."""

from __future__ import annotations

import dataclasses
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any, Unpack

from onnxconform.api.torch_model import (
    TorchModel,
    notes_on_hidden_tensors,
    reading_arguments,
    require_own_output_names,
)
from onnxconform.bundles.export_script import export_script
from onnxconform.bundles.scripts import ReproScript, ScriptDraft, graph_script, rerun_script
from onnxconform.bundles.writing import Bundler
from onnxconform.comparison.comparators import Allclose, Comparator
from onnxconform.core import naming
from onnxconform.core.compare import Output
from onnxconform.core.errors import UsageError
from onnxconform.core.result import Result, about
from onnxconform.core.sample import Sample
from onnxconform.core.verdicts import RUNTIME_BLAMES
from onnxconform.execution.runner import run_task
from onnxconform.execution.task import RunPolicy, Task
from onnxconform.exporters.cache.sharing import SharedWork, SharingGroup, shared_work
from onnxconform.exporters.cache.warm import modules_for, start_up
from onnxconform.exporters.dynamo import DynamoExporter
from onnxconform.exporters.interface import (
    Exporter,
    default_opset_of,
    packages_of,
    resolve_exporter,
)
from onnxconform.exporters.names import NamedExport
from onnxconform.exporters.torchscript import TorchScriptExporter
from onnxconform.isolation.supervisor import Requirements
from onnxconform.options.keywords import EXPORT_ONLY, CheckOptions
from onnxconform.options.parsed import Options, chosen_comparator, chosen_probes
from onnxconform.probes.domain import as_far_as_needed, domain_for
from onnxconform.pytorch.calls.arguments import Call, is_scripted
from onnxconform.pytorch.dynamic_shapes import (
    dynamic_axes_of,
    dynamic_numbers,
    flat_shapes,
    named_axes,
)
from onnxconform.pytorch.eager import Eager
from onnxconform.pytorch.pickling import fingerprint
from onnxconform.pytorch.state.process import as_for_a_check
from onnxconform.pytorch.state.settings import TorchSettings
from onnxconform.pytorch.wrappers import as_module, weight_names
from onnxconform.verifier.axes import DynamicAxis
from onnxconform.verifier.check import Check
from onnxconform.verifier.contract import Interface
from onnxconform.verifier.ports import OutputSelection, chosen_outputs
from onnxconform.verifier.workspace import Reproducer, Workspace

_OF_THE_TARGET = ("opset_version", "keep_initializers_as_inputs")
_NUMBERED = re.compile(r"output_\d")


def check(
    model: Any,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    **options: Unpack[CheckOptions],
) -> Result:
    """Export a module or function, run it, and compare its outputs with eager PyTorch's.

    Returns a `Result` whatever the verdict. Raises `UsageError` for the caller's own mistakes.
    """
    parsed = Options.parse(options)
    return run_task(export_task(model, args, kwargs, parsed), parsed.policy)


def run_model_test(
    model: Any,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    **options: Unpack[CheckOptions],
) -> Result:
    """Like `check`, but raises `ConformanceError` unless it is a pass, and warns of its notes."""
    __tracebackhide__ = True
    result = check(model, args, kwargs, **options)
    result.raise_for_failure()
    result.warn_of_notes()
    return result


def export_task(
    model: Any,
    args: Any,
    kwargs: Any,
    options: Options,
    *,
    comparing: type[Comparator] | None = Allclose,
    warm: bool = True,
    group: SharingGroup | None = None,
    is_plain: bool = True,
) -> Task:
    """With `comparing=None`, the model is exported and checked, but not run.

    It `is_plain` if `check` does the same with this model, these arguments and these options.
    """
    subject = TorchModel.of(model, args, kwargs, options)
    is_plain &= comparing is Allclose
    can_be_stored = is_plain and not subject.is_streamed
    return Task(
        partial(export_check, subject, comparing=comparing, warm=warm, group=group),
        conditions=as_for_a_check,
        requirements=lambda: subject.requirements(exporter_requirements(options)),
        leave_bundle=Bundler(
            subject.name,
            lambda: [*packages_of(resolve_exporter(options.exporter)), *options.packages],
            partial(_script, subject, can_be_stored),
        ),
        can_be_repeated=not subject.is_streamed,
        is_plain=can_be_stored,
        hint="or run oc.fix, which searches for an export that is right" if is_plain else "",
    )


def exporter_requirements(options: Options) -> Requirements:
    exporter = resolve_exporter(options.exporter)
    return Requirements(
        modules=[__name__, *modules_for(options.exporter)],
        tools=[exporter],
        warm_up=None if isinstance(exporter, TorchScriptExporter) else start_up,
    )


def export_check(
    subject: TorchModel,
    workspace: Workspace,
    *,
    comparing: type[Comparator] | None = Allclose,
    warm: bool = True,
    group: SharingGroup | None = None,
) -> Check:
    options = subject.options
    exporter = resolve_exporter(options.exporter)
    opset = options.opset_version or default_opset_of(exporter)
    passes, backend = options.resolved_passes(), options.resolved_backend()
    model = as_module(subject.model, options.state_dict)
    flatten = options.flatten and not is_scripted(model)
    call = Call.of(model, subject.args, subject.kwargs, options.input_names if flatten else ())
    weights = weight_names(model)
    taken = {*options.output_names, *(() if flatten else weights)}
    input_names = call.input_names(options.input_names, taken)

    workspace.report(Eager.activity)
    eager = Eager(model, call, input_names, training=options.training)
    example = eager.given_sample("the example", call.tensors)
    eager.initialize_lazy_buffers()
    fixed_inputs = {} if flatten else call.traced_extras(model)
    others = {*weights, *fixed_inputs}
    output_names = _output_names(options, input_names, others, example.expected, is_scripted(model))
    paths = [output.path for output in example.expected]
    ignored = set(range(len(paths))) - chosen_outputs(options.outputs, paths, output_names)
    if ignored:
        eager.selection = OutputSelection(ignored=ignored)
        example = dataclasses.replace(example, expected=eager.selection(example.expected))
    given = subject.given(eager, example)
    ranks = {n: out.value.ndim for n, out in zip(output_names, example.expected, strict=False)}
    axes, dynamic_settings = _dynamic_axes(options, eager, ranks, flatten)

    settings = dynamic_settings | {
        "opset_version": opset,
        "input_names": input_names,
        "output_names": output_names or None,
        "do_constant_folding": options.do_constant_folding,
        "keep_initializers_as_inputs": options.keep_initializers_as_inputs,
        "training": options.training,
        "export_options": dict(options.export_options),
    }
    extras = [output.name for output in example.expected if output.name]
    chosen = {*options.output_names, *extras}
    notes = notes_on_hidden_tensors(call, "the export")
    if flatten and not isinstance(exporter, TorchScriptExporter):
        notes += _notes_on_repeated_tensors(call)
    notes += _notes_on_dynamic_numbers(options, model, call, flatten)
    comparator = (comparing or Allclose)(options.tolerance)
    postprocess = subject.postprocess(eager, example) if comparing else None
    if comparing is Allclose:
        comparator = chosen_comparator(options, example.expected, output_names, notes, postprocess)
    aliases = dict(zip(call.input_names((), ()), input_names, strict=True))
    domain = domain_for(options.domain, axes, example.inputs, aliases)
    probes = chosen_probes(options, domain, reading_arguments(eager))
    named = dynamic_settings["dynamic_axes"] or {}
    shared = _shared_work(subject, exporter, example, group, warm)
    eager.remembered = shared.runs if shared else None
    # The caller's own names are the exporter's to get right, unless they are a weight's too.
    guarded = {name for name in output_names if name not in chosen and not _NUMBERED.match(name)}
    guarded |= weights.intersection([*input_names, *output_names]) if flatten else set()
    source = NamedExport(eager, exporter, settings, flatten, bool(extras), warm, shared, guarded)
    # To confirm a failure without shortcuts, a stream or calibration data would be read again.
    reads_data_once = subject.is_streamed or (passes and options.accept is not None)
    return Check(
        source=source.without_shortcuts() if reads_data_once else source,
        passes=passes,
        backend=backend,
        contract=Interface(
            opset=opset,
            example=example,
            fixed_inputs=fixed_inputs,
            output_names={n: name for n, name in enumerate(output_names) if name in chosen},
            dynamic_axes=as_far_as_needed(axes, domain),
            all_outputs=output_names if ignored else (),
            named_by_caller={(name, axis) for name in output_names for axis in named.get(name, ())},
            initializers_as_inputs=options.keep_initializers_as_inputs,
        ),
        reference=eager,
        example=example,
        inputs=[given, *probes] if comparing else [],
        comparator=comparator,
        masking=subject.masking(eager),
        postprocess=postprocess,
        notes=notes,
    )


def _script(
    subject: TorchModel,
    is_plain: bool,
    result: Result,
    reproducer: Reproducer | None,
    policy: RunPolicy,
) -> ReproScript | None:
    """A stored graph stays wrong when its exporter is mended, so that script exports again."""
    by_a_pass = reproducer and reproducer.given_to_the_passes(result)
    is_of_the_graph = by_a_pass or result.blame in RUNTIME_BLAMES
    # A replay would have to do without `postprocess`.
    if reproducer and (subject.options.postprocess or not is_of_the_graph):
        if is_plain:
            draft = ScriptDraft(subject.options, result.verdict, policy.timeout)
            return export_script(
                subject.model, subject.args, subject.kwargs, draft, result, reproducer
            )
        if policy.rerun:
            return rerun_script(result, reproducer, policy)
    return graph_script(subject.options, result, reproducer, policy)


def _shared_work(
    subject: TorchModel, exporter: Exporter, example: Sample, group: SharingGroup | None, warm: bool
) -> SharedWork | None:
    # Another exporter may do anything to the model, or to torch, depending on the opset.
    captures = group and group.spans_targets and warm and type(exporter) is DynamoExporter
    digest = _digest(subject, exporter, example, group) if group else None
    return shared_work(group, digest, captures=bool(captures))


def _digest(
    subject: TorchModel, exporter: Exporter, example: Sample, group: SharingGroup
) -> str | None:
    """All that the exporter is given; and the outputs, for state that pickling leaves out."""
    names = (*sorted(EXPORT_ONLY), "input_names", "output_names", "training", "state_dict")
    settings = [getattr(subject.options, name) for name in names if name not in _OF_THE_TARGET]
    outputs = [
        (out.path, out.is_compared, out.value.shape, out.value.tobytes())
        for out in example.expected
    ]
    request = (
        subject.model,
        subject.args,
        subject.kwargs,
        settings,
        TorchSettings.current(),
        outputs,
    )
    return fingerprint(request, [exporter], with_patches=not group.is_settled)


def _output_names(
    options: Options,
    input_names: Sequence[str],
    others: Collection[str],
    outputs: Sequence[Output],
    scripted: bool,
) -> list[str]:
    """Dynamo names an unnamed output after an input that it equals, which is invalid."""
    names = list(options.output_names)
    extras = [output.name for output in outputs if output.name]
    own = len(outputs) - len(extras)
    if len(names) > own:
        raise UsageError(f"{len(names)} output_names were given for {own} outputs")
    require_own_output_names(names, outputs)
    if taken := {*names, *input_names}.intersection(extras):
        raise UsageError(f"as_output({min(taken)!r}): an input or output has that name already")
    if scripted:  # A list that it returns is one output, so the count is not known.
        return names
    paths = {n: outputs[n].path for n in range(len(names), own)}
    return [*names, *naming.output_names(paths, {*names, *extras, *input_names, *others}), *extras]


def _notes_on_dynamic_numbers(options: Options, model: Any, call: Call, flatten: bool) -> list[str]:
    shapes = options.dynamic_shapes
    paths = [] if shapes is None else dynamic_numbers(shapes, model, call)
    if paths and flatten:
        raise UsageError(
            f"dynamic_shapes marks the Python integer {paths[0]} as dynamic, but only tensors "
            "become inputs; pass it as a tensor, or pass flatten=False"
        )
    return [
        about("the integer ", path, " is dynamic, but no other value was tried") for path in paths
    ]


def _notes_on_repeated_tensors(call: Call) -> list[str]:
    """The export that is checked gets a copy for each."""
    paths: defaultdict[int, list[str]] = defaultdict(list)
    for leaf in call.tensor_leaves:
        paths[id(leaf.value)].append(leaf.path)
    advice = "; this graph has an input for each, but your own export may keep only one of them"
    repeated = (" and ".join(each) for each in paths.values() if len(each) > 1)
    return [about("one tensor is given for ", names, advice) for names in repeated]


def _dynamic_axes(
    options: Options, eager: Eager, output_ranks: dict[str, int], flatten: bool
) -> tuple[list[DynamicAxis], dict[str, Any]]:
    """The axes, and the fields of an `ExportRequest` that ask for them."""
    inputs = dict(zip(eager.input_names, eager.example.tensors, strict=True))
    named = named_axes(options.dynamic_axes or {}, inputs, output_ranks)
    specs: dict[str, Any] = {name: named.get(name, {}) for name in inputs}
    if (shapes := options.dynamic_shapes) is not None:
        flat = flat_shapes(shapes, eager.copies.model, eager.example)
        specs = dict(zip(inputs, flat, strict=True))
        shapes = tuple(spec or None for spec in specs.values()) if flatten else shapes
    return list(dynamic_axes_of(specs)), {"dynamic_axes": named or None, "dynamic_shapes": shapes}
