"""How many of the suite's known failures `fix` mends, whether its graphs are right, and how fast.

    python benchmarks/fixing.py [--results FILE] [pytest's options, such as -k atan2]

It takes the checks that fail with the blame on an exporter or its optimizer, at the default opset.
Each graph that `fix` returns, and the one that its code writes, is then run in a plain session on
fresh inputs. A mismatch is also given to `fix` with its exporter kept. `check` and `fix` are timed
in turn, in one warm worker. This file is the pytest plugin that does that, too.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import pytest

import onnxconform as oc
from onnxconform.baselines.entries import shipped_baselines
from onnxconform.core.target import USUAL_OPSET, Target

COMMAND = (sys.executable, "-m", "onnxconform")
RESULTS = "ONNXCONFORM_FIXES"
KEEPING_THE_EXPORTER = ("settings", "rewrite", "example", "runtime", "opset")


@pytest.fixture(autouse=True)
def fixing(request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> None:
    real = oc.Conform._check

    def check(
        conform: oc.Conform, model: Any, args: Any, kwargs: Any, given: Any, *rest: Any
    ) -> Any:
        try:
            return real(conform, model, args, kwargs, given, *rest)
        except oc.ConformanceError as error:
            if error.result.blame in (oc.Blame.EXPORTER, oc.Blame.OPTIMIZER):
                defaults = {**conform._defaults, "opset_version": None, "artifacts": None}
                record = measured(model, args, kwargs, defaults | given)
                record |= {"case": request.node.name, "verdict": error.result.verdict}
                with Path(os.environ[RESULTS]).open("a") as file:
                    print(json.dumps(record), file=file)
            pytest.skip("measured")

    monkeypatch.setattr(oc.Conform, "_check", check)


def measured(model: Any, args: Any, kwargs: Any, options: dict[str, Any]) -> dict[str, Any]:
    start = time.perf_counter()
    failure = oc.check(model, args, kwargs, **options)
    middle = time.perf_counter()
    result = oc.fix(model, args, kwargs, **options)
    record = {"check": middle - start, "fix": time.perf_counter() - middle}
    record |= outcome(result, model, args, kwargs, options)
    if failure.verdict is oc.Verdict.MISMATCH:
        record["kept"] = record["ok"]
        if "exporter (dynamo=" in str(result):
            kept = oc.fix(model, args, kwargs, remedies=KEEPING_THE_EXPORTER, **options)
            record["kept"] = kept.ok
            record["when kept"] = outcome(kept, model, args, kwargs, options)
    return record


def outcome(result: oc.Result, model: Any, args: Any, kwargs: Any, options: Any) -> dict[str, Any]:
    from plain_runs import disagreement, graph_written_by

    if not result.fixes:
        return {"ok": False, "report": str(result)}
    found = {"ok": True, "fixes": [fix.summary for fix in result.fixes]}
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        found["graph"] = disagreement(result.model, model, args, kwargs, options)
        try:
            written = graph_written_by(result.fixes[0].code, model, args, kwargs, options)
            found["code"] = disagreement(written, model, args, kwargs, options)
        except Exception as error:
            found["code"] = f"it raises {error!r:.300}"
    return found


def run(results: Path, extra: list[str]) -> None:
    entries = [entry for baseline in shipped_baselines() for entry in baseline.entries]
    cases = subprocess.check_output([*COMMAND, "list"], text=True).splitlines()
    here = Path(__file__).resolve().parent
    path = os.pathsep.join(
        [str(here), str(here.parent / "tests"), os.environ.get("PYTHONPATH", "")]
    )
    for exporter in ("torchscript", "dynamo"):
        target, chosen = Target(exporter, USUAL_OPSET), results.with_suffix(".cases")
        failing = (case for case in cases if any(e.applies_to(case, target) for e in entries))
        chosen.write_text("\n".join(failing))
        options = ["--exporter", exporter, "--cases", str(chosen), "--no-baseline", "-p", "fixing"]
        with results.with_suffix(f".{exporter}.log").open("w") as log:
            environment = os.environ | {RESULTS: str(results), "PYTHONPATH": path}
            subprocess.run([*COMMAND, "run", *options, *extra], env=environment, stdout=log)


def summarise(records: list[dict[str, Any]]) -> None:
    mended = [each for each in records if each["ok"]]
    graphs = [x for each in records for x in (each, each.get("when kept")) if x and x["ok"]]
    for record in records:
        for each in filter(None, (record, record.get("when kept"))):
            for part in filter(each.get, ("graph", "code")):
                print(f"  {record['case']}, its {part}: {each[part]}")
    for exporter in ("torchscript", "dynamo"):
        if own := [each for each in records if f"[{exporter}" in each["case"]]:
            print(f"{exporter}: {figures(own)}")
    print(f"both: {figures(records)}")
    print(f"fixes: {dict(Counter(x.split()[0] for each in mended for x in each['fixes']))}")
    for part in ("graph", "code"):
        agreeing = sum(not each[part] for each in graphs)
        print(f"fresh inputs agree, by its {part}: {agreeing} of {len(graphs)}")


def figures(records: list[dict[str, Any]]) -> str:
    kept = [each["kept"] for each in records if "kept" in each]
    ratio = statistics.median(each["fix"] / each["check"] for each in records)
    return (
        f"mended {sum(each['ok'] for each in records)} of {len(records)}, "
        f"and {sum(kept)} of {len(kept)} mismatches with their exporter; "
        f"the median search takes {ratio:.1f} times its failing check"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, help="keep a line for each case in this file")
    arguments, for_pytest = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as scratch:
        lines = (arguments.results or Path(scratch, "fixes.jsonl")).resolve()
        lines.write_text("")
        run(lines, for_pytest)
        summarise(list(map(json.loads, lines.read_text().splitlines())))
