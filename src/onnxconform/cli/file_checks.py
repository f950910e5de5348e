"""What `onnxconform verify` and `onnxconform compare` have in common."""

from __future__ import annotations

import argparse
import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any

from onnxconform.cli import domain_flags
from onnxconform.core.accuracy import Accuracy
from onnxconform.core.errors import printable, unknown_name
from onnxconform.core.shell import command_line
from onnxconform.execution.policy import RunPolicy
from onnxconform.execution.runner import run_task
from onnxconform.execution.task import Task
from onnxconform.options.flags import comma_separated
from onnxconform.options.keywords import Options, parse_seconds

Preparation = Callable[[dict[str, Any]], tuple[Task, Options]]


def run_on_each_backend(
    arguments: argparse.Namespace, prepare: Preparation, defaults: Mapping[str, Any]
) -> int:
    """Print each result, and return the exit status. The command line comes before `defaults`."""
    given = {
        "passes": comma_separated(arguments.onnx_pass) or None,
        "rtol": arguments.rtol,
        "atol": arguments.atol,
        "accept": None if arguments.accept is None else Accuracy.parse(arguments.accept),
        "where": arguments.where and functools.partial(_input_named, arguments.where),
        "artifacts": arguments.onnx_artifacts,
        "timeout": arguments.onnx_timeout and parse_seconds(arguments.onnx_timeout),
        "probe": False if arguments.no_probe else None,
        "diagnose": False if arguments.no_diagnose else None,
        **domain_flags.options_from(arguments, defaults),
    }
    command = command_line(["onnxconform", *arguments.argv])
    policy = RunPolicy(debugging=arguments.onnx_no_isolation, command=command)
    backends = comma_separated(arguments.onnx_backend) or (None,)
    providers = comma_separated(arguments.onnx_provider) or (None,)
    status = 0
    for backend, provider in itertools.product(backends, providers):
        chosen = given | {"backend": backend, "providers": provider}
        chosen = {name: value for name, value in chosen.items() if value is not None}
        task, options = prepare({"isolate": True, **defaults, **chosen})
        result = run_task(task, options.applied_to(policy))
        if len(backends) * len(providers) > 1:
            print(printable(f"== {' on '.join(filter(None, (backend, provider)))}"))
        print(result)
        status |= not result.ok
    return status


def _input_named(name: str, inputs: Mapping[str, Any]) -> Any:
    if name not in inputs:
        raise unknown_name("input", name, inputs)
    return inputs[name]
