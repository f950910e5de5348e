"""`onnxconform diff`."""

from __future__ import annotations

import argparse

from onnxconform.core.errors import UsageError, printable
from onnxconform.reports.diff import Kind, as_text, between_exporters, between_runs
from onnxconform.reports.merging import Run


def main(arguments: argparse.Namespace) -> int:
    exporters = (arguments.old_exporter, arguments.new_exporter)
    if not all(exporters) and (any(exporters) or arguments.new is None):
        raise UsageError("give two runs, or two exporters as in --from torchscript --to dynamo")
    old = Run.read([arguments.old])
    new = Run.read([arguments.new]) if arguments.new else old
    if all(exporters):
        changes = between_exporters(old.records, new.records, *exporters)
    else:
        changes = between_runs(old.records, new.records)
    for name, version in old.versions.items():
        if new.versions.get(name, version) != version:
            print(printable(f"{name} {version} -> {new.versions[name]}"))
    print(as_text(changes))
    for warning in dict.fromkeys((*old.warnings, *new.warnings)):
        print(printable(f"warning: {warning}"))
    return 1 if any(change.kind is Kind.REGRESSION for change in changes) else 0
