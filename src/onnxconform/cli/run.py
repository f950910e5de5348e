"""`onnxconform run`: pytest, on the shipped suite."""

from __future__ import annotations

import argparse
import difflib
from collections.abc import Iterator
from pathlib import Path

import pytest

from onnxconform.core.errors import UsageError, unknown_name
from onnxconform.core.machine import usable_cores
from onnxconform.plugin.options import OPTIONS
from onnxconform.plugin.tiers import SWEEP, TIERS

_PACKAGE = Path(__file__).parents[1]
# For `--lf`. pytest would put it in the installed package, or mix it with the project's own.
_CACHE = ".onnxconform_cache"


def main(arguments: argparse.Namespace) -> int:
    without_xdist = any(argument.endswith("no:xdist") for argument in arguments.extra)
    alone = without_xdist or arguments.onnx_no_isolation
    workers = arguments.workers or str(1 if alone else usable_cores())
    if not workers.isdecimal() and workers not in ("auto", "logical"):
        raise UsageError(f"-n takes a number of processes, not {workers!r}")
    if any(argument.partition("=")[0] == "--tx" for argument in arguments.extra):
        spreading = ["--dist=worksteal"]
    else:
        spreading = [] if workers in ("0", "1") else ["-n", workers, "--dist=worksteal"]
    tiers = [tier for tier in TIERS if getattr(arguments, tier.key)]
    packages = [tier.package for tier in tiers] or ["onnxconform.suite"]
    for tier in tiers:
        tier.require_installed()
    # The sweep has failures by the thousand, which are for a report to show.
    brevity = ["--tb=no", "-rN"] if SWEEP in tiers else []
    command = [
        f"--config-file={_PACKAGE / 'cli' / 'pytest.ini'}",
        *(f"--rootdir={_PACKAGE / 'suite'}", f"--confcutdir={_PACKAGE}", "--pyargs", *packages),
        *brevity,
        f"--override-ini=cache_dir={Path.cwd() / _CACHE}",
        *spreading,
        *_plugin_flags(arguments),
        *arguments.extra,
    ]
    _refuse_misspelt(arguments.extra)
    status = pytest.main(command)
    if status == pytest.ExitCode.NO_TESTS_COLLECTED:
        raise UsageError("the selection leaves no case to run")
    return 0 if status == pytest.ExitCode.OK else 1 if status == pytest.ExitCode.TESTS_FAILED else 2


def _plugin_flags(arguments: argparse.Namespace) -> Iterator[str]:
    for option in OPTIONS:
        value = getattr(arguments, option.key)
        if value is True:
            yield f"--onnx-{option.name}"
        elif value:
            values = value if isinstance(value, list) else [value]
            yield from (f"--onnx-{option.name}={each}" for each in values)


def _refuse_misspelt(extra: list[str]) -> None:
    """pytest would answer a slip in one of our options with its own usage text."""
    own = [f"--{option.name}" for option in OPTIONS]
    for flag in (argument.partition("=")[0] for argument in extra if argument.startswith("--")):
        if difflib.get_close_matches(flag, own, cutoff=0.8):
            raise unknown_name("option", flag, own)
