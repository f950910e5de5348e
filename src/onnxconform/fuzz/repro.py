"""A finding as code: a script for an upstream report, and a test to paste into a project."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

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
from onnxconform.options.parsed import Options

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
    if setup.options["keep_initializers_as_inputs"]:
        keywords["keep_initializers_as_inputs"] = True
    return keywords


def _tuple_of(arrays: list[Array]) -> str:
    listed = ", ".join(map(tensor_code, arrays))
    return f"({listed},)" if len(arrays) == 1 else f"({listed})"
