"""`onnxconform check`: one model over a matrix of targets."""

from __future__ import annotations

import argparse
import dataclasses
import sys
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from onnxconform.core.errors import UsageError, describe, headline
from onnxconform.core.loading import load_object
from onnxconform.core.result import Result
from onnxconform.core.shell import command_line
from onnxconform.core.target import Target
from onnxconform.harness.job import Job
from onnxconform.harness.options import Options, parse_seconds
from onnxconform.harness.running import run_job
from onnxconform.plugin.matrix import Matrix
from onnxconform.plugin.options import MATRIX_OPTIONS
from onnxconform.pytorch.state import seed_from
from onnxconform.reports.table import plain_table

_LONGEST_REASON = 160


def main(arguments: argparse.Namespace) -> int:
    built = _build(arguments.builder)
    model, args, kwargs = built.pop("model"), built.pop("args", ()), built.pop("kwargs", None)
    given = {option.name: getattr(arguments, option.key) for option in MATRIX_OPTIONS}
    matrix = _with_defaults(Matrix.from_options(given), given, Options.parse(built), built)
    matrix.require_usable()
    print("\n".join(matrix.description()), end="\n\n")
    overrides: dict[str, Any] = {"isolate": built.get("isolate", True)}
    if arguments.onnx_timeout:
        overrides["timeout"] = parse_seconds(arguments.onnx_timeout)
    if arguments.onnx_artifacts:
        overrides["artifacts"] = arguments.onnx_artifacts
    results: dict[Target, Result] = {}
    for cell in matrix.cells():
        if sys.stderr.isatty():
            print(f"\r\x1b[Kchecking {cell.target}", end="\r", file=sys.stderr, flush=True)
        options = {**built, **cell.options, **overrides}
        if "providers" in built and not given["provider"]:
            options["providers"] = built["providers"]
        flags = (f"--{name}={value}" for name, value in cell.flags)
        job = Job(
            model,
            args,
            kwargs,
            Options.parse(options),
            title=f"{arguments.builder}-{cell.target}",
            command=command_line(["onnxconform", "check", arguments.builder, *flags]),
            export_key=str(cell.target.exported) if matrix.shares_exports else None,
            warm=not arguments.onnx_cold,
            debugging=arguments.onnx_no_isolation,
        )
        results[cell.target] = dataclasses.replace(run_job(job), model=None)
    _print(results)
    return 0 if all(result.ok for result in results.values()) else 1


def _build(reference: str) -> dict[str, Any]:
    builder = load_object(reference)
    if not callable(builder):
        raise UsageError(f"{reference} is not a function; write it as models.py:build")
    seed_from(reference.rpartition(":")[2])
    try:
        built = builder()
    except Exception as error:
        raise UsageError(f"{reference} raises {headline(describe(error))}") from error
    if isinstance(built, Mapping) and "model" in built:
        return dict(built)
    if isinstance(built, tuple | list) and len(built) in (2, 3):
        return dict(zip(("model", "args", "kwargs"), built, strict=False))
    raise UsageError(f"{reference} must return (model, args), or a dict with the key 'model'")


def _with_defaults(
    matrix: Matrix, given: Mapping[str, Any], options: Options, built: Mapping[str, Any]
) -> Matrix:
    """What the builder chose holds unless the command line says otherwise."""
    style = "inputs" if options.keep_initializers_as_inputs else "constants"
    choices: list[tuple[str, str, str, Any]] = [
        ("exporter", "exporter", "exporters", (options.exporter,)),
        ("opset_version", "opset", "opsets", (options.opset_version,)),
        ("keep_initializers_as_inputs", "initializers", "initializers", (style,)),
        ("passes", "pass", "passes", tuple(options.passes)),
        ("backend", "backend", "backends", (options.backend,)),
    ]
    changes = {
        field: value
        for option, flag, field, value in choices
        if built.get(option) is not None and not given[flag]
    }
    return dataclasses.replace(matrix, **changes)


def _print(results: Mapping[Target, Result]) -> None:
    targets_by_report: defaultdict[str, list[str]] = defaultdict(list)
    for target, result in results.items():
        if result.details:
            targets_by_report[str(result)].append(str(target))
    for report, targets in targets_by_report.items():
        print(f"== {', '.join(targets)}\n{report}\n")
    rows = [
        (
            str(target),
            result.verdict,
            result.blame or "",
            headline(result.message)[:_LONGEST_REASON],
        )
        for target, result in results.items()
    ]
    print(plain_table(("target", "verdict", "blame", "reason"), rows))
