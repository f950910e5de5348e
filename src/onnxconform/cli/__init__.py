"""The `onnxconform` command."""

from __future__ import annotations

import argparse
import importlib
import io
import os
import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from types import ModuleType
from typing import NoReturn

from onnxconform.core.errors import NO_SPACE, UsageError, describe, printable, unknown_name
from onnxconform.core.packages import version_of
from onnxconform.isolation.processes import share_imports
from onnxconform.options.flags import (
    COLD,
    CORPUS,
    NO_ISOLATION,
    RECORDING,
    RESUME,
    SELECTING,
    SHARD,
    STRICT,
    Flag,
)
from onnxconform.options.keywords import (
    EXPORT_ONLY,
    MATRIX_FLAGS,
    CheckOptions,
    CompareOptions,
    flags_of,
)

USAGE_ERROR = 2
_INTERRUPTED, _PIPE_CLOSED = 130, 141


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(message)


def main(argv: Sequence[str] | None = None) -> int:
    """Exit status: 0 if all is as expected, 1 for an unexpected verdict, 2 for a usage error."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        argv = sys.argv[1:] if argv is None else argv
        arguments, extra = _parser().parse_known_args(argv)
        if extra and arguments.module != "run":
            raise _refusal(arguments, extra[0])
        _refuse_a_file_as_builder(getattr(arguments, "builder", ""))
        arguments.argv, arguments.extra = argv, extra
        status: int = _module_of(arguments).main(arguments)
        sys.stdout.flush()  # Now, while an error in writing can still be told in one line.
        return status
    except UsageError as error:
        print(f"onnxconform: {printable(str(error))}", file=sys.stderr)
        return USAGE_ERROR
    except MemoryError as error:
        print(f"onnxconform: there is not enough memory: {describe(error)}", file=sys.stderr)
        return USAGE_ERROR
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:  # As under `| head`. Python would complain again when it flushes.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _PIPE_CLOSED
    except OSError as error:
        if error.errno not in NO_SPACE:
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        print(f"onnxconform: {printable(str(error))}", file=sys.stderr)
        return USAGE_ERROR


def _module_of(arguments: argparse.Namespace) -> ModuleType:
    """Imported late, since `compare` and `replay` must work where torch is not installed."""
    command, module = arguments.command, f"{__name__}.{arguments.module}"
    try:
        if arguments.isolates:
            share_imports([module])
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        raise UsageError(f"{command} needs torch; install it, or use compare or replay") from error


def _refusal(arguments: argparse.Namespace, argument: str) -> UsageError:
    given, command = argument.partition("=")[0], arguments.command
    for_exporting = [COLD, *(flag for name, flag in flags_of().items() if name in EXPORT_ONLY)]
    if command in ("verify", "compare") and any(given == f"--{x.name}" for x in for_exporting):
        return UsageError(
            f"{given} is for exporting, and {command} takes a file as it is; leave it out"
        )
    return unknown_name("argument", argument, re.findall(r"--[\w-]+", arguments.usage()))


def _refuse_a_file_as_builder(written: str) -> None:
    if written.lower().endswith(".onnx"):
        raise UsageError(
            f"{written} is an ONNX file, where a function that builds a PyTorch model belongs; use "
            "`onnxconform verify MODEL.onnx models.py:build` or `onnxconform compare A.onnx B.onnx`"
        )


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="onnxconform", description="Conformance tests for PyTorch-to-ONNX export."
    )
    parser.add_argument("--version", action="version", version=str(version_of("onnxconform")))
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(
        name: str,
        summary: str,
        flags: Iterable[Flag] = (),
        module: str = "",
        isolates: bool = False,
    ) -> argparse.ArgumentParser:
        """It calls `main` of the module, which by default has the command's name.

        If it runs isolated checks, that module is imported once for all their processes.
        """
        sub = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        sub.set_defaults(module=module or name, isolates=isolates, usage=sub.format_usage)
        for flag in flags:
            sub.add_argument(f"--{flag.name}", **flag.argparse_settings)
        return sub

    timeout, artifacts = flags_of()["timeout"], flags_of()["artifacts"]
    selecting = [*MATRIX_FLAGS, *SELECTING]
    running = [*selecting, timeout, NO_ISOLATION, COLD, *RECORDING, STRICT]
    to_pytest = "Other options, such as -k, go to pytest."
    for_a_run = [*running, flags_of()["precision"], artifacts, RESUME, CORPUS]
    run = command("run", f"Run the suite, or a corpus. {to_pytest}", for_a_run)
    command(
        "list", f"Print the ids of the selected cases. {to_pytest}", [*selecting, CORPUS], "run"
    )
    corpus = command("corpus", f"Write the suite as ONNX test data. {to_pytest}", running, "run")
    corpus.add_argument("onnx_write_corpus", metavar="DIR")

    for_exports = [*flags_of(CheckOptions).values(), NO_ISOLATION, COLD]
    for_files = [*flags_of(CompareOptions).values(), NO_ISOLATION]
    check = command("check", "Check one model on each target.", for_exports, isolates=True)
    verify = command(
        "verify", "Check an ONNX file against its PyTorch model.", for_files, isolates=True
    )
    verify.add_argument("model", metavar="MODEL", help="an ONNX file, or a folder of decoders")
    verify.add_argument(
        "--steps", type=int, metavar="N", help="decode N tokens; for a folder, by default 16"
    )
    for_a_search = [x for name, x in flags_of().items() if name != "diagnose"] + [NO_ISOLATION]
    fix = command("fix", "Search for an export that is right.", for_a_search, isolates=True)
    fix.add_argument("-o", "--output", metavar="MODEL.onnx", help="save the graph if it is right")
    fix.add_argument(
        "--remedies",
        action="append",
        metavar="KINDS",
        help="try only these: settings,rewrite,example,precision,runtime,opset,exporter",
    )
    for sub in (check, verify, fix):
        sub.add_argument(
            "builder",
            metavar="BUILDER",
            help="file.py:function or module:function, which returns (model, args), "
            "(model, args, kwargs), or a dict of run_model_test's arguments",
        )

    compare = command("compare", "Check one ONNX file against another.", for_files, isolates=True)
    compare.add_argument("reference", metavar="REFERENCE.onnx")
    compare.add_argument("candidate", metavar="CANDIDATE.onnx")
    compare.add_argument(
        "--inputs",
        action="append",
        metavar="PATH",
        help="an .npz, .npy or .pb file, or a folder of ONNX test data; by default generated",
    )

    aim = Flag.repeated("uses", "OP", "aim at this operator: aten.baddbmm or BatchNormalization")
    fuzzing = [*MATRIX_FLAGS, aim, artifacts, timeout, COLD, SHARD, *RECORDING]
    fuzz = command("fuzz", "Search for new faults with random programs.", fuzzing, isolates=True)
    length = fuzz.add_mutually_exclusive_group()
    length.add_argument(
        "--programs", metavar="N", help="for each target; by default 1000, or up to 600 if aimed"
    )
    length.add_argument("--minutes", metavar="M", help="in all, shared among the targets")
    fuzz.add_argument("--seed", type=int, default=0, metavar="S", help="by default 0")
    for sub in (run, corpus, fuzz):
        sub.add_argument("-n", dest="workers", metavar="N", help="processes; by default one a core")

    replay = command(
        "replay",
        "Run a failure's bundle, or other ONNX test data.",
        [timeout, NO_ISOLATION],
        isolates=True,
    )
    replay.add_argument("folder", metavar="FOLDER")
    replay.add_argument(
        "--backend", metavar="NAME", help="by default the one that failed, if built in"
    )
    replay.add_argument("--provider", action="append", metavar="NAME")
    replay.add_argument(
        "--pass",
        dest="passes",
        action="append",
        metavar="MODULE:ATTR",
        help="apply it to the model that went into the passes",
    )
    replay.add_argument("--no-optimize", action="store_true", help="run the graph as it is")

    report = command("report", "Merge results files, and print their table.")
    report.add_argument("results", nargs="+", type=Path, metavar="RESULTS", help="files or folders")
    report.add_argument("--by", choices=("target", "operator"), default="target")
    report.add_argument(
        "-v", "--verbose", action="store_true", help="by class too, and with every cause"
    )
    report.add_argument("--html", type=Path, metavar="FILE", help="write a self-contained page")
    report.add_argument("--markdown", type=Path, metavar="FILE", help="write a summary for CI")

    diff = command("diff", "Show what differs between two runs, or two targets.")
    diff.add_argument("old", type=Path, metavar="OLD", help="a results file, or a folder of them")
    diff.add_argument("new", type=Path, metavar="NEW", nargs="?", help="by default the same")
    for flag, side in (("--from", "old_name"), ("--to", "new_name")):
        about = "an exporter, a pass (or none), a backend, a provider or a whole target"
        diff.add_argument(flag, dest=side, metavar="NAME", help=about)
    return parser
