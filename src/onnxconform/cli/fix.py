"""`onnxconform fix`: a graph that is right, and the code that makes it."""

from __future__ import annotations

import argparse
from typing import Any

from onnxconform.api.fix import fix
from onnxconform.cli.builders import build
from onnxconform.cli.checks import options_from
from onnxconform.core.errors import UsageError, printable
from onnxconform.core.target import INITIALIZER_STYLES, parse_opsets
from onnxconform.options.flags import comma_separated
from onnxconform.options.keywords import flags_of


def main(arguments: argparse.Namespace) -> int:
    model, args, kwargs, built = build(arguments.builder)
    options = options_from(arguments, built) | _target(arguments)
    if arguments.onnx_no_isolation:
        options |= {"isolate": False, "timeout": None}
    if arguments.remedies:
        options["remedies"] = comma_separated(arguments.remedies)
    result = fix(model, args, kwargs, **options)
    print(result)
    if result.fixes:
        print("\n# This makes the same graph from the builder's `model`, `args` and `kwargs`.")
        print(printable(result.fixes[0].code), end="")
    if result.ok and arguments.output:
        result.save(arguments.output)
    return 0 if result.ok else 1


def _target(arguments: argparse.Namespace) -> dict[str, Any]:
    """The flags with which other commands span a matrix."""
    options: dict[str, Any] = {}
    for name, flag in flags_of(scope="matrix").items():
        given: list[Any] = list(comma_separated(flag.texts(arguments)))
        if name == "opset_version" and given:
            given = list(parse_opsets(",".join(given)))
        elif name == "keep_initializers_as_inputs":
            if unknown := set(given) - set(INITIALIZER_STYLES):
                raise UsageError(f"--initializers must be constants or inputs, not {min(unknown)}")
            given = [style == "inputs" for style in given]
        if len(given) > 1 and name != "passes":
            raise UsageError(f"fix makes one graph, so give --{flag.name} one value")
        if given:
            options[name] = given if name == "passes" else given[0]
    return options
