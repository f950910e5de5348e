"""`onnxconform diff`."""

from __future__ import annotations

import argparse

from onnxconform.core.errors import UsageError, printable
from onnxconform.reports.diff import ChangeKind, as_text, between_runs, between_targets
from onnxconform.results.merged import MergedResults


def main(arguments: argparse.Namespace) -> int:
    names = (arguments.old_name, arguments.new_name)
    if not all(names) and (any(names) or arguments.new is None):
        raise UsageError("give two runs, or two names as in --from torchscript --to dynamo")
    old = MergedResults.read([arguments.old])
    new = MergedResults.read([arguments.new]) if arguments.new else old
    if all(names):
        changes = between_targets(old.records, new.records, *names)
    else:
        changes = between_runs(old.records, new.records)
    for name, version in old.versions.items():
        if new.versions.get(name, version) != version:
            print(printable(f"{name} {version} -> {new.versions[name]}"))
    print(as_text(changes))
    for warning in dict.fromkeys((*old.warnings, *new.warnings)):
        print(printable(f"warning: {warning}"))
    has_regressed = any(change.kind is ChangeKind.REGRESSION for change in changes)
    return 1 if has_regressed or old.gaps or new.gaps else 0
