"""How well `onnxconform fuzz` finds planted faults, and what one of its programs costs.

    python benchmarks/fuzzing.py [planted] [torchscript] [dynamo] [--seed S] [--in-exporter]

The faults are drawn at random from the pairs that no graph of the suite has. So that a program
can have the pair, the first operator is one that ends at least five of the suite's graphs, and the
second one that begins as many.

Nine of 15 misses had Loop, Range, Identity or ConstantOfShape, which the fuzzer seldom
reaches. Under TorchScript half the time is inside torch.onnx.export, as a program is several times
as long as the plain loop's models.
"""

from __future__ import annotations

import argparse
import functools
import itertools
import json
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path

import onnx
import planted
import speed

FAULTS, PROGRAMS = 40, 4000
_FEWEST_GRAPHS = 5
_TIMED_PROGRAMS = {"torchscript": 4000, "dynamo": 1000}


def onnxconform(*arguments: object, **variables: object) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        [sys.executable, "-m", "onnxconform", *map(str, arguments)],
        cwd=Path(__file__).parent,
        env=os.environ | {name: str(value) for name, value in variables.items()},
        capture_output=True,
        text=True,
    )


def suite_with(function: str, folder: Path, **variables: object) -> set[str]:
    """The cases that fail in a new way under this pass."""
    results = folder / f"{function}.jsonl"
    options = ["--exporter=torchscript", f"--pass=planted:{function}", f"--results={results}"]
    onnxconform("run", *options, **variables)
    records = map(json.loads, results.read_text().splitlines()[1:])
    return {
        r["case"] for r in records if r["verdict"] not in ("pass", "skipped") and not r["known"]
    }


def drawn_faults(folder: Path, seed: int) -> str:
    log = folder / "pairs.jsonl"
    failing_anyway = suite_with("take_notes", folder, **{planted.LOG: log})
    graphs = list(map(json.loads, log.read_text().splitlines()))
    in_the_suite = {tuple(pair) for graph in graphs for pair in graph["pairs"]}
    producers, consumers = (_common(graphs, end) for end in ("last", "first"))
    missing = [pair for pair in itertools.product(producers, consumers) if pair not in in_the_suite]
    faults = planted.written(random.Random(seed).sample(missing, FAULTS))
    print(f"  the suite has {len(in_the_suite)} pairs of adjacent operators")
    caught = suite_with("plant", folder, **{planted.PAIRS: faults}) - failing_anyway
    print(f"  {FAULTS} faults of {len(missing):,} possible; {len(caught)} cases catch one")
    return faults


def _common(graphs: list[dict[str, list[str]]], end: str) -> list[str]:
    counts = Counter(operator for graph in graphs for operator in graph[end])
    return sorted(operator for operator, count in counts.items() if count >= _FEWEST_GRAPHS)


def find_planted(seed: int, in_exporter: bool, faults: str | None) -> None:
    print(f"planted faults, {PROGRAMS:,} programs")
    with tempfile.TemporaryDirectory() as home:
        folder = Path(home)
        faults = faults or drawn_faults(folder, seed)
        target = ["--exporter=torchscript", "--pass=planted:plant"]
        run = onnxconform(
            "fuzz",
            *(["--exporter=planted:Exporter"] if in_exporter else target),
            *(f"--programs={PROGRAMS}", f"--seed={seed}", f"--artifacts={folder / 'found'}"),
            **{planted.PAIRS: faults},
        )
        _print_summary(run)
        lengths: defaultdict[str, list[int]] = defaultdict(list)
        for model in folder.glob("found/*/model.onnx"):
            body = re.search(r"def forward.*?\n(.*?) +return", _script_of(model), re.DOTALL)
            for fault in planted.planted_in(onnx.load(model)):
                lengths[fault].append(body[1].count("\n"))
    count, findings = len(faults.split()), Counter(map(len, lengths.values()))
    print(f"  found {len(lengths)} of {count} ({len(lengths) / count:.0%})")
    print(f"  median of {statistics.median(itertools.chain(*lengths.values()))} statements")
    print("  findings for one fault:", *(f"{n} ({k} times)" for n, k in sorted(findings.items())))
    print("  missed:", *(fault for fault in faults.split() if fault not in lengths))
    print(f"  to plant the same again: --faults '{faults}'")


def _print_summary(run: subprocess.CompletedProcess[str]) -> None:
    if not (summary := re.search(r"^\S+: [\d,]+ programs and .*", run.stdout, re.M | re.S)):
        sys.exit(run.stderr)
    print(summary[0].rstrip())


def _script_of(model: Path) -> str:
    return model.with_name("repro.py").read_text()


def _seconds_by_the_plain_loop(exporter: str) -> float:
    rounds = 1 if exporter == "dynamo" else 60  # Its time swings by a third within seconds.
    side = functools.partial(speed.plain_loop, dynamo=exporter == "dynamo")
    [total] = speed.total_seconds({"plain loop": side}, rounds)
    return total / (rounds * len(list(speed.small_models())))


def cost(exporter: str, seed: int) -> None:
    """The whole command with one worker: its start, shrinking, diagnosis and bundles included."""
    programs = _TIMED_PROGRAMS[exporter]
    print(f"{exporter}, {programs:,} programs")
    before = _seconds_by_the_plain_loop(exporter)
    with tempfile.TemporaryDirectory() as folder:
        options = [f"--exporter={exporter}", f"--programs={programs}", f"--seed={seed}", "-n=1"]
        start = time.perf_counter()
        run = onnxconform("fuzz", *options, f"--artifacts={folder}")
        each = (time.perf_counter() - start) / programs
    _print_summary(run)
    plain = (before + _seconds_by_the_plain_loop(exporter)) / 2
    print(f"  {each * 1000:.1f} ms a program, {each / plain:.2f} times a check by the plain loop")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="planted|torchscript|dynamo")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--in-exporter", action="store_true", help="plant them there, not in a pass"
    )
    parser.add_argument("--faults", help="such as 'Div>Div Relu>Tanh', in place of a draw")
    chosen = parser.parse_args()
    for part in chosen.parts or ("planted", *_TIMED_PROGRAMS):
        if part == "planted":
            find_planted(chosen.seed, chosen.in_exporter, chosen.faults)
        else:
            cost(part, chosen.seed)
