"""`onnxconform report`."""

from __future__ import annotations

import argparse
from pathlib import Path

from onnxconform.core.errors import UsageError, printable
from onnxconform.core.files import replace_text
from onnxconform.reports.html import page
from onnxconform.reports.markdown import markdown
from onnxconform.reports.merging import Run
from onnxconform.reports.summary import in_one_line
from onnxconform.reports.terminal import operator_table, verdicts_and_causes
from onnxconform.results.journal import is_results_file


def main(arguments: argparse.Namespace) -> int:
    run = Run.read(arguments.results)
    by_operator = arguments.by == "operator"
    if arguments.html:
        _write(arguments.html, page(run))
    if arguments.markdown:
        _write(arguments.markdown, markdown(run, by_operator=by_operator))
    if run.records:
        if by_operator:
            tables = operator_table(run.records, run.translatable)
        else:
            tables = verdicts_and_causes(run.records, verbose=arguments.verbose)
        print(printable("\n".join(tables)), end="\n\n")
    lines = [run.stack, in_one_line(run.records), *(f"warning: {each}" for each in run.warnings)]
    print(printable("\n".join(lines)))
    return 1 if run.gaps or any(record.is_new or record.stale for record in run.records) else 0


def _write(path: Path, text: str) -> None:
    try:
        # `report --html *.jsonl` must not cost the user the first of those.
        if path.is_file() and is_results_file(path):
            raise UsageError(f"{path} is a results file, and was left as it is")
        if path.exists() and not path.is_file():  # Such as /dev/stdout.
            path.write_text(text, encoding="utf-8")
        else:
            replace_text(path, text)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from error
