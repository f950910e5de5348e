"""`onnxconform report`."""

from __future__ import annotations

import argparse
import codecs
import os
import re
from pathlib import Path

from onnxconform.core.errors import UsageError, printable
from onnxconform.core.files import open_stream, replace_text
from onnxconform.reports.html import page
from onnxconform.reports.markdown import markdown
from onnxconform.reports.summary import in_one_line
from onnxconform.reports.terminal import operator_table, verdicts_and_causes
from onnxconform.results.journal import is_results_file
from onnxconform.results.merged import MergedResults

_A_PAGE = re.compile(rb"(?s)<!doctype html>.*sha256-.*<title>ONNX conformance</title>")
_A_SUMMARY = re.compile(rb"# ONNX conformance\s+[\d,]+ results: ")


def main(arguments: argparse.Namespace) -> int:
    run = MergedResults.read(arguments.results)
    by_operator = arguments.by == "operator"
    if arguments.html:
        _write(arguments.html, page(run), _A_PAGE)
    if arguments.markdown:
        _write(arguments.markdown, markdown(run, by_operator=by_operator), _A_SUMMARY)
    if run.records:
        if by_operator:
            tables = operator_table(run.records, run.translatable)
        else:
            tables = verdicts_and_causes(run.records, verbose=arguments.verbose)
        print(printable("\n".join(tables)), end="\n\n")
    lines = [run.stack, in_one_line(run.records), *(f"warning: {each}" for each in run.warnings)]
    print(printable("\n".join(lines)))
    return 1 if run.gaps or any(record.is_new or record.stale for record in run.records) else 0


def _write(path: Path, text: str, kind: re.Pattern[bytes]) -> None:
    """A slip such as `--html *.jsonl` must not cost the user a file."""
    try:
        # GitHub collects in this file all that a step wants to show.
        is_summary = path == Path(os.environ.get("GITHUB_STEP_SUMMARY", ""))
        if stream := path.open("ab") if is_summary else open_stream(path):
            with stream:
                stream.write(text.encode())
        elif not path.exists() or kind.match(start := _start_of(path)) or not start:
            replace_text(path, text)
        elif is_results_file(path):
            raise UsageError(f"{path} is a results file, and was left as it is")
        else:
            raise UsageError(f"{path} exists and is not such a report; it was left as it is")
    except BrokenPipeError:
        raise
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from error


def _start_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(1000).removeprefix(codecs.BOM_UTF8)
