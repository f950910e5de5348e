"""`onnxconform run`, `list` and `corpus`: pytest, on the shipped suite or a corpus."""

from __future__ import annotations

import argparse
import difflib
import importlib.util
from collections.abc import Generator
from pathlib import Path

import pytest

from onnxconform.core.errors import UsageError, unknown_name
from onnxconform.core.machine import processes_for, share_the_cores
from onnxconform.isolation.processes import has_run_nothing, share_imports
from onnxconform.options.keywords import PYTEST_FLAGS
from onnxconform.plugin.tiers import NODES, SWEEP, TIERS

_PACKAGE = Path(__file__).parents[1]
# For `--lf`. pytest would put it in the installed package, or mix it with the project's own.
_CACHE = ".onnxconform_cache"
_FOR_EXPORTING = ("torch.onnx", "onnxconform.plugin.fixture")
_FOR_ANY_RUN = ("onnxconform.plugin.reporter", "onnxconform.corpus.running", NODES.package)


def main(arguments: argparse.Namespace) -> int:
    arguments.onnx_list = arguments.command == "list"
    workers = 1 if arguments.onnx_list else _worker_count(arguments)
    is_of_a_corpus = bool(getattr(arguments, "onnx_corpus", None))
    tiers = [tier for tier in TIERS if getattr(arguments, tier.key)]
    exports = not is_of_a_corpus and tiers != [NODES]
    if exports and importlib.util.find_spec("torch") is None:
        raise UsageError(f"{arguments.command} needs torch; install it, or run a corpus or --nodes")
    packages = [tier.package for tier in tiers] or ["onnxconform.suite"]
    for tier in tiers:
        tier.require_installed()
    # The sweep has failures by the thousand, which are for a report to show.
    brevity = ["--tb=no", "-rN"] if SWEEP in tiers else []
    command = [
        f"--config-file={_PACKAGE / 'cli' / 'pytest.ini'}",
        f"--rootdir={_PACKAGE / ('suite' if exports else 'plugin')}",
        f"--confcutdir={_PACKAGE}",
        *([] if is_of_a_corpus else ["--pyargs", *packages]),
        *brevity,
        f"--override-ini=cache_dir={Path.cwd() / _CACHE}",
        *_xdist_options(arguments, workers),
        *(each for flag in PYTEST_FLAGS for each in flag.as_given(arguments, "--onnx-")),
        *arguments.extra,
    ]
    _refuse_misspelt(arguments.extra)
    if has_run_nothing():
        share_the_cores(workers)  # Now, since torch reads this as it is imported.
        share_imports((*_FOR_EXPORTING, *_FOR_ANY_RUN) if exports else _FOR_ANY_RUN)
    from onnxconform.cli.xdist_workers import WorkerPlanner

    status = pytest.main(command, [_OneLineErrors(), WorkerPlanner()])
    if status == pytest.ExitCode.NO_TESTS_COLLECTED:
        raise UsageError("the selection leaves no case to run")
    return 0 if status == pytest.ExitCode.OK else 1 if status == pytest.ExitCode.TESTS_FAILED else 2


def _worker_count(arguments: argparse.Namespace) -> int:
    without_xdist = any(argument.endswith("no:xdist") for argument in arguments.extra)
    usual = "1" if without_xdist or arguments.onnx_no_isolation else "auto"
    return processes_for(arguments.workers or usual)


def _xdist_options(arguments: argparse.Namespace, workers: int) -> list[str]:
    if any(argument.partition("=")[0] == "--tx" for argument in arguments.extra):
        return ["--dist=worksteal"]
    return ["-n", str(workers), "--dist=worksteal"] if workers > 1 else []


class _OneLineErrors:
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self) -> Generator[None, int, int]:
        try:
            return (yield)
        except pytest.UsageError as error:
            raise UsageError(" ".join(map(str, error.args))) from error


def _refuse_misspelt(extra: list[str]) -> None:
    """pytest would answer a slip in one of our options with its own usage text."""
    own = [f"--{flag.name}" for flag in PYTEST_FLAGS]
    for flag in (argument.partition("=")[0] for argument in extra if argument.startswith("--")):
        if flag in own:
            raise UsageError(f"{flag} is not an option of this command")
        if difflib.get_close_matches(flag, own, cutoff=0.8):
            raise unknown_name("option", flag, own)
