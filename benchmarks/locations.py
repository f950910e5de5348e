"""How often a failure of a real exporter or runtime gets a line, and the right one.

    python benchmarks/locations.py [known] [reported] [embedded] [--results FOLDER]

`known` runs the suite's known failures without their baselines. It leaves `wrong_structure` and
scripted models out of the share that has a line. `reported` runs the models in tests/reported,
whose faulty lines are model-labelled. `embedded` puts further operators behind each example of
docs/silent-errors.md, and counts a line among those as wrong.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import re
import runpy
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

import onnxconform as oc
from onnxconform.baselines.entries import shipped_baselines
from onnxconform.core.target import USUAL_OPSET, Target
from onnxconform.execution.runner import LINE_OF_THE_CHECK

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
from reported import builders, faulty_line
from written_examples import program

COMMAND = (sys.executable, "-m", "onnxconform")
LINE = re.compile(r"\nlocation:\n  [^<\n]+?:\d+: ")


def failures_without_baselines(folder: Path) -> Iterator[dict[str, Any]]:
    entries = [entry for baseline in shipped_baselines() for entry in baseline.entries]
    cases = subprocess.check_output([*COMMAND, "list"], text=True).splitlines()
    for exporter in ("torchscript", "dynamo"):
        target, chosen = Target(exporter, USUAL_OPSET), folder / f"{exporter}.txt"
        failing = (case for case in cases if any(e.applies_to(case, target) for e in entries))
        chosen.write_text("\n".join(failing))
        results = folder / f"{exporter}.jsonl"
        options = ["--exporter", exporter, "--cases", str(chosen), "--results", str(results)]
        subprocess.run([*COMMAND, "run", "--no-baseline", *options], stdout=subprocess.DEVNULL)
        records = map(json.loads, results.read_text().splitlines())
        yield from (r for r in records if r.get("verdict") not in (None, "pass", "skipped"))


def known(folder: Path) -> None:
    counts: Counter[str] = Counter()
    longest = 0
    for record in failures_without_baselines(folder):
        report = f"{record['verdict']} (blame: {record['blame']}): {record['message']}"
        longest = max(longest, len(report))
        if record["verdict"] == "wrong_structure" or "script" in record["case"].lower():
            counts["left out"] += 1
        elif not LINE.search(report):
            counts["no line"] += 1
            print(f"  no line: {record['case']} under {record['exporter']}: {record['verdict']}")
        else:
            counts["the test's line" if LINE_OF_THE_CHECK in report else "a line in the model"] += 1
        counts["named as a known fault"] += "\nknown fault: " in report
    lined = counts["the test's line"] + counts["a line in the model"]
    print(f"known failures: {dict(counts)}")
    print(f"  {lined / (lined + counts['no line']):.1%} have a line; longest report {longest:,}")


def reported(_: Path) -> None:
    counts: Counter[str] = Counter()
    longest = 0
    for build in builders():
        torch.manual_seed(0)
        pair = build()
        result = oc.check(pair.wrong, pair.args, **{"exporter": "torchscript", **pair.options})
        longest = max(longest, len(str(result)))
        if result.location.startswith(faulty_line(build)):
            counts["right"] += 1
        else:
            counts["wrong" if LINE.search(str(result)) else "no line"] += 1
            print(f"  {build.__name__}: {result.location!r}")
    print(f"reported faults: {dict(counts)}; longest report {longest:,}")


class Followed(torch.nn.Module):
    def __init__(self, model: torch.nn.Module, is_long: bool) -> None:
        super().__init__()
        self.model, self.is_long = model, is_long

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        y = self.model(*inputs)
        if not self.is_long:
            return y * 3
        twice = torch.cat([y.flatten()] * 2)
        return (twice.double() / 4).sin() + twice


def embedded(_: Path) -> None:
    tests = runpy.run_path(str(Path(__file__).parents[1] / "tests/suite/test_silent_errors.py"))
    counts: Counter[str] = Counter()
    for number, row in enumerate(tests["rows"]()):
        entry, exporter, opset = row.values
        if not entry.fits_installed_versions or "scripted" in entry.reason:
            continue
        example = program(tests["GENERATOR"]["REASON"].fullmatch(entry.reason)["example"])
        example.model = Followed(example.model, is_long=bool(number % 2))
        with contextlib.suppress(oc.UsageError):  # Its result is nothing that can be multiplied.
            result = example.checked(exporter=exporter, opset_version=opset)
            if result.verdict == "mismatch":
                is_wrong = result.location.startswith(__file__)
                counts["wrong" if is_wrong else "right" if result.location else "no line"] += 1
    print(f"examples with operators behind them: {dict(counts)}")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (known, reported, embedded)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="|".join(parts))
    parser.add_argument("--results", type=Path, help="keep the results files in this folder")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.parts or parts:
            parts[name](arguments.results or Path(scratch))
