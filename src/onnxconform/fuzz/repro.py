"""A finding as code: a script for an upstream report, and a test to paste into a project."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
import onnx_ir

from onnxconform.bundles.scripts import (
    SECONDS_FOR_A_HANG,
    ReproScript,
    ScriptDraft,
    from_anywhere,
    rendered,
    search_folder,
)
from onnxconform.core.tolerance import Array
from onnxconform.core.verdicts import DEATHS, Verdict
from onnxconform.exporters.interface import BUILT_IN
from onnxconform.fuzz.bench import Gross, Setup, options_of
from onnxconform.fuzz.exploration import Failing
from onnxconform.fuzz.listing import Listing, tensor_code
from onnxconform.fuzz.subgraphs import Subgraph
from onnxconform.options.parsed import Options

GRAPH_FILE = "graph.py"
_USUAL = {
    "passes": (),
    "backend": "onnxruntime",
    "providers": "cpu",
    "keep_initializers_as_inputs": False,
}


def script_for(listing: Listing, setup: Setup, failing: Failing) -> ReproScript:
    options = setup.options
    draft = ScriptDraft(Options.parse(options), failing.verdict, SECONDS_FOR_A_HANG / 2)
    specs = (options["exporter"], *options["passes"], options["backend"])
    draft.folders += (search_folder(spec.rpartition(":")[0]) for spec in specs)
    arguments = _check_arguments(listing, options)
    if options["exporter"] in BUILT_IN:
        example, *others = map(_tuple_of, listing.calls)
        script = draft.plain(
            "export",
            (Gross().bounds(np.ones(1, dtype)) for dtype in failing.output_dtypes),
            source=listing.module,
            example=example,
            others=others,
            keywords=_export_keywords(listing, setup),
            passes=draft.passes(),
            # A breach of any other clause of the contract keeps the model from taking its inputs.
            breach=failing.verdict is Verdict.IGNORED_REQUEST and failing.signature.kind,
        )
    else:  # Such an exporter is called with a request of onnxconform's.
        script = draft.render("check", source=listing.module, arguments=arguments)
    if failing.verdict in DEATHS:
        arguments.append(f"timeout={SECONDS_FOR_A_HANG}")
    folders = dict.fromkeys(filter(None, draft.folders))
    test = rendered("test", source=listing.module, arguments=arguments, folders=folders)
    return replace(script, test=test)


def graph_file(script: ReproScript, part: Subgraph, setup: Setup) -> ReproScript:
    """The script, with another beside it that has this graph as text and needs no torch."""
    draft = ScriptDraft(Options.parse(setup.options), part.verdict, SECONDS_FOR_A_HANG / 2)
    model, names = _plainly_named(part.model)
    expected = [output.value for output in part.sample.expected]
    graph = draft.plain(
        "text_graph",
        (Gross().bounds(np.ones(1, x.dtype)) for x in expected),
        text=onnx.printer.to_text(model).replace("\\", "\\\\").replace('"""', '""\\"'),
        inputs={names[name]: _array_code(x) for name, x in part.sample.inputs.items()},
        expected=list(map(_array_code, expected)),
        passes=draft.passes(),
    )
    return replace(script, files={**script.files, **graph.files, GRAPH_FILE: graph.code.encode()})


def _plainly_named(model: onnx.ModelProto) -> tuple[onnx.ModelProto, dict[str, str]]:
    """Without the exporter's names and notes, which may not parse; and each value's new name."""
    editable = onnx_ir.from_proto(model)
    graph = editable.graph
    nodes = list(onnx_ir.traversal.RecursiveGraphIterator(graph))
    results = [value for node in nodes for value in node.outputs if value.name]
    groups = {"x": graph.inputs, "w": graph.initializers.values(), "v": results}
    values = {x: f"{letter}_{n}" for letter, group in groups.items() for n, x in enumerate(group)}
    names = {value.name or "": name for value, name in values.items()}
    for value, name in values.items():
        value.name = name
    for node in nodes:
        node.name = None
    graph.name = "smallest"
    return onnx_ir.to_proto(editable), names


def _array_code(value: Array) -> str:
    if not value.size:
        return f"np.zeros({value.shape}, {value.dtype.name!r})"
    numbers = value.astype(str).astype(float) if value.dtype.kind == "f" else value
    written = re.sub(r"\b(inf|nan)\b", r"np.\1", str(numbers.tolist()))
    return f"np.array({written}, {value.dtype.name!r})"


def _check_arguments(listing: Listing, given: Mapping[str, Any]) -> list[str]:
    example, *others = map(_tuple_of, listing.calls)
    options = {**given, **options_of(listing), "passes": tuple(map(from_anywhere, given["passes"]))}
    options |= {name: from_anywhere(given[name]) for name in ("exporter", "backend")}
    return [
        "Model()",
        example,
        *(f"test_with_inputs=[{other}]" for other in others),
        *(f"{name}={x!r}" for name, x in options.items() if x != _USUAL.get(name, ...)),
    ]


def _export_keywords(listing: Listing, setup: Setup) -> dict[str, Any]:
    is_dynamo = setup.options["exporter"] == "dynamo"
    keywords: dict[str, Any] = {
        "dynamo": is_dynamo,
        "opset_version": setup.target.opset,
        "input_names": listing.input_names,
        "output_names": [f"output_{n}" for n in range(len(listing.program.outputs))],
    }
    if (axes := listing.dynamic_axes) and is_dynamo:
        keywords["dynamic_shapes"] = tuple(map(axes.get, listing.input_names))
    elif axes:
        keywords["dynamic_axes"] = axes
    if not listing.program.is_optimized:
        keywords["optimize" if is_dynamo else "do_constant_folding"] = False
    if setup.options["keep_initializers_as_inputs"]:
        keywords["keep_initializers_as_inputs"] = True
    return keywords


def _tuple_of(arrays: list[Array]) -> str:
    listed = ", ".join(map(tensor_code, arrays))
    return f"({listed},)" if len(arrays) == 1 else f"({listed})"
