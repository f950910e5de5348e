"""A corpus against live runs: its verdicts, its speed, and ONNX's own runner on it.

The corpus and the live results are kept in the folder, and are made again only if they are missing.

Most of the 1.2 GB is probes at their largest sizes.
"""

from __future__ import annotations

import argparse
import json
import statistics
import subprocess
import sys
import time
import unittest
from pathlib import Path

import onnx.backend.test
import onnxruntime.backend
from onnx.backend.test.loader import load_model_tests

from onnxconform.results.journal import ResultsFile

TARGETS = {
    "onnxruntime": [],
    "reference": ["--backend=reference"],
    "openvino": ["--backend=openvino"],
    "onnxslim": ["--pass=onnxslim:slim"],
}


def onnxconform(*arguments: object) -> float:
    started = time.perf_counter()
    command = [sys.executable, "-m", "onnxconform", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode > 1:
        sys.exit(done.stdout + done.stderr)
    return time.perf_counter() - started


def records(file: Path) -> dict:
    return {record.key: record for record in ResultsFile.read_all(file)[0].records}


def verdicts(folder: Path, names: list[str]) -> None:
    for name in names:
        live, stored = folder / f"live_{name}.jsonl", folder / f"stored_{name}.jsonl"
        if not live.exists():
            onnxconform("run", *TARGETS[name], "--results", live)
        onnxconform("run", "--corpus", folder / "corpus", *TARGETS[name], "--results", stored)
        expected, found = records(live), records(stored)
        other = [key for key in found if found[key].verdict is not expected[key].verdict]
        missed = [key for key in other if not found[key].failed]
        failed = sum(record.failed for record in found.values())
        print(
            f"{name}: the live verdict on {len(found) - len(other):,} of {len(found):,} cases "
            f"({1 - len(other) / len(found):.2%}), of which {failed} "
            f"fail; {len(missed)} pass that fail live"
        )
        for key in other:
            print(f"  {key[0]} on {key[1]}: {found[key].verdict}, live {expected[key].verdict}")


def speed(folder: Path) -> None:
    """Against the whole live run, and against one of only the cases that the corpus has."""
    pinned, stored = folder / "cases.txt", ["--exporter=dynamo", "--corpus", folder / "corpus"]
    index = json.loads((folder / "corpus" / "index.json").read_text())
    cases = [each["case"] for each in index["cases"] if each["exporter"] in ("dynamo", "node")]
    pinned.write_text("\n".join(cases))
    times = [onnxconform("run", *stored)]
    whole = onnxconform("run", "--exporter=dynamo")
    times.append(onnxconform("run", *stored))
    same = onnxconform("run", "--exporter=dynamo", "--cases", pinned)
    times.append(onnxconform("run", *stored))
    seconds = statistics.median(times)
    print(f"the corpus of {len(cases):,} cases: {', '.join(f'{each:.1f}' for each in times)} s")
    print(f"the live run: {whole:.0f} s, {whole / seconds:.1f} times the median")
    print(f"the live run of those cases alone: {same:.0f} s, {same / seconds:.1f} times")


def runner(folder: Path) -> None:
    """Each failure is set against the verdict of `run --corpus` on onnxruntime."""
    corpus, results = folder / "corpus", folder / "stored_onnxruntime.jsonl"
    if not results.exists():
        onnxconform("run", "--corpus", corpus, "--results", results)
    known = {(r.case, r.target.exporter) for r in records(results).values() if r.known}
    index = json.loads((corpus / "index.json").read_text())
    entries = {Path(each["folder"]).name: each for each in index["cases"]}
    tests = onnx.backend.test.BackendTest(onnxruntime.backend)
    for kind in (path.name for path in corpus.iterdir() if path.is_dir()):
        for case in load_model_tests(str(corpus), kind):
            tests._add_model_test(case, "Corpus")
    own = tests.exclude("_cuda$").test_cases["OnnxBackendCorpusModelTest"]
    result = unittest.defaultTestLoader.loadTestsFromTestCase(own).run(unittest.TestResult())
    failed = [test.id().rpartition(".")[2][:-4] for test, _ in result.failures + result.errors]
    others = [n for n in failed if (entries[n]["case"], entries[n]["exporter"]) not in known]
    ran = result.testsRun - len(result.skipped)
    print(f"ONNX's runner: {ran:,} of {len(entries):,} cases run, {len(failed)} fail")
    print(f"{len(others)} of those are not known faults of onnxruntime", *others, sep="\n  ")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("parts", nargs="*", help=f"speed, runner, {', '.join(TARGETS)}; or all")
    arguments = parser.parse_args()
    folder, parts = arguments.folder, arguments.parts or [*TARGETS, "runner", "speed"]
    if not (folder / "corpus").exists():
        print(f"writing the corpus: {onnxconform('corpus', folder / 'corpus'):.0f} s")
    verdicts(folder, [name for name in parts if name in TARGETS])
    for name, part in (("runner", runner), ("speed", speed)):
        if name in parts:
            part(folder)


if __name__ == "__main__":
    main()
