"""`onnxconform check`: one model over a matrix of targets."""

from __future__ import annotations

import argparse
import dataclasses
import sys
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from onnxconform.api.check import export_task
from onnxconform.cli.builders import build
from onnxconform.cli.checks import options_from
from onnxconform.core.errors import headline
from onnxconform.core.result import Result
from onnxconform.core.shell import command_line
from onnxconform.core.target import Target
from onnxconform.execution.runner import run_task
from onnxconform.execution.task import RunPolicy
from onnxconform.exporters.cache.sharing import SharingGroup
from onnxconform.options.keywords import MATRIX_FLAGS, flags_of
from onnxconform.options.matrix import Matrix
from onnxconform.options.parsed import Options
from onnxconform.reports.terminal import plain_table

_LONGEST_REASON = 160


def main(arguments: argparse.Namespace) -> int:
    model, args, kwargs, built = build(arguments.builder)
    given = {flag.name: getattr(arguments, flag.key) for flag in MATRIX_FLAGS}
    chosen = options_from(arguments, built)
    given["precision"] = chosen.get("precision")
    matrix = _with_defaults(Matrix.from_options(given), given, Options.parse(chosen), built)
    matrix.require_usable(isolated=not arguments.onnx_no_isolation)
    print("\n".join(matrix.description()), end="\n\n")
    given_flags = [x for flag in flags_of(scope="check").values() for x in flag.as_given(arguments)]
    results: dict[Target, Result] = {}
    for cell in matrix.cells():
        if sys.stderr.isatty():
            print(f"\r\x1b[Kchecking {cell.target}", end="\r", file=sys.stderr, flush=True)
        options = {**chosen, **cell.options}
        if "providers" in built and not given["provider"]:
            options["providers"] = built["providers"]
        flags = [*(f"--{name}={value}" for name, value in cell.flags), *given_flags]
        parsed = Options.parse(options)
        shares = matrix.shares_exports or matrix.shares_captures(cell)
        group = SharingGroup(arguments.builder, spans_targets=True) if shares else None
        task = export_task(model, args, kwargs, parsed, warm=not arguments.onnx_cold, group=group)
        policy = RunPolicy(
            debugging=arguments.onnx_no_isolation,
            title=f"{arguments.builder}-{cell.target}",
            command=command_line(["onnxconform", "check", arguments.builder, *flags]),
        )
        result = run_task(task, parsed.applied_to(policy))
        results[cell.target] = dataclasses.replace(result, tested=None)
    _print(results)
    return 0 if all(result.ok for result in results.values()) else 1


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
