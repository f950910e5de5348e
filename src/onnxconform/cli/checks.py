"""What `check`, `verify` and `compare` have in common: from their flags to a check's options."""

from __future__ import annotations

import argparse
import functools
import itertools
import operator
from collections.abc import Callable, Mapping
from typing import Any

from onnxconform.core.errors import printable
from onnxconform.core.shell import command_line
from onnxconform.execution.runner import run_task
from onnxconform.execution.task import RunPolicy, Task
from onnxconform.options.flags import comma_separated
from onnxconform.options.keywords import flags_of
from onnxconform.options.parsed import Options


def options_from(arguments: argparse.Namespace, defaults: Mapping[str, Any]) -> dict[str, Any]:
    """The flags come before `defaults`, but add to their sizes and values. The matrix is left."""
    options = {"isolate": True, **defaults}
    for name, flag in flags_of().items():
        texts = flag.texts(arguments)
        # As under pytest, `--artifacts "$UNSET"` is not the current folder.
        if flag.scope == "matrix" or not texts or (flag.scope == "run" and not texts[0]):
            continue
        values = list(map(flag.value_of, texts))
        if isinstance(values[0], dict):
            options[name] = functools.reduce(operator.or_, values, dict(options.get(name) or {}))
        else:
            options[name] = list(itertools.chain(*values)) if flag.is_repeated else values[0]
    return options


def run_on_each_backend(
    arguments: argparse.Namespace,
    task_for: Callable[[Options], Task],
    defaults: Mapping[str, Any],
    keywords: Any,
) -> int:
    """Print each result, and return the exit status. `keywords` are those that the task takes."""
    given = options_from(arguments, defaults)
    if passes := comma_separated(arguments.onnx_pass):
        given["passes"] = passes
    command = command_line(["onnxconform", *arguments.argv])
    policy = RunPolicy(debugging=arguments.onnx_no_isolation, command=command)
    backends = comma_separated(arguments.onnx_backend) or (None,)
    providers = comma_separated(arguments.onnx_provider) or (None,)
    status = 0
    for backend, provider in itertools.product(backends, providers):
        chosen = {"backend": backend, "providers": provider}
        options = Options.parse(given | {name: x for name, x in chosen.items() if x}, keywords)
        result = run_task(task_for(options), options.applied_to(policy))
        if len(backends) * len(providers) > 1:
            print(printable(f"== {' on '.join(filter(None, (backend, provider)))}"))
        print(result)
        status |= not result.ok
    return status
