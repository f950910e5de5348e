"""Mutation testing of the suite: how many planted faults does some case catch?

    python benchmarks/sensitivity.py [--exporter NAME] [--keep FOLDER [-k CASES | --reuse]]

The suite is exported once. Each fault of faults.py is then planted in one passing case's graph
after another, until a mutant that loads gives other outputs than that graph did, by the suite's
own comparison, on one of the case's inputs. Random models are compared in dtype and shape, and
what survives that is planted in a run of their cases.
"""

from __future__ import annotations

import argparse
import importlib.util
import multiprocessing.connection
import re
import tempfile
import tomllib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from enum import Enum
from pathlib import Path
from typing import Any

import harvest
import onnx
from faults import Fault, faults_in, says_the_default
from harvest import Specimen
from second_chance import caught_by_the_suite

from onnxconform.backends.interface import Backend
from onnxconform.core.compare import Output, compare
from onnxconform.core.failure import Failure
from onnxconform.core.machine import usable_cores
from onnxconform.core.quiet import quiet
from onnxconform.core.tolerance import Tolerance
from onnxconform.graph import operators
from onnxconform.graph.storage import StoredModel

OPSETS = {"torchscript": 20, "dynamo": 20}
# Where each exporter's translations are, and how they spell an operator.
TRANSLATIONS = {
    "torchscript": ("torch", "onnx/_internal/torchscript_exporter", r'\.op\(\s*"([A-Z]\w+)"'),
    "dynamo": ("onnxscript", "function_libs/torch_lib/ops", r"\bop\d*\.([A-Z]\w+)\("),
}
SURVIVORS = tomllib.loads(Path(__file__).with_name("survivors.toml").read_text())
_SECONDS_PER_MUTANT = 20


class Fate(Enum):
    NEVER_LOADS = 0
    SAYS_THE_DEFAULT = 1
    SURVIVES = 2
    CAUGHT = 3


def fate_in(fault: Fault, specimen: Specimen, scratch: Path) -> Fate:
    if (mutant := fault.planted_in(specimen.model)) is None:
        return Fate.NEVER_LOADS
    if says_the_default(fault, specimen.model):
        return Fate.SAYS_THE_DEFAULT
    try:
        session = Backend.resolve("onnxruntime").load(StoredModel.of(mutant, scratch))
    except Failure:
        return Fate.NEVER_LOADS
    for feeds, outputs in specimen.runs:
        try:
            actual = session.run(feeds)
        except Failure:
            return Fate.CAUGHT
        flat = [x for output in outputs for x in (output if isinstance(output, list) else [output])]
        difference = compare([Output("", value) for value in flat], actual, Tolerance())
        if difference and not (specimen.is_random and difference.misses):
            return Fate.CAUGHT
    return Fate.SURVIVES


def _try_each(fault: Fault, candidates: Sequence[Specimen], scratch: Path, pipe: Any) -> None:
    with quiet():
        for specimen in candidates:
            pipe.send(fate_in(fault, specimen, scratch))


def fate_of(fault: Fault, candidates: Sequence[Specimen]) -> Fate:
    """In a forked process, since a mutant may crash the runtime or never end."""
    fates = [Fate.NEVER_LOADS]
    while (left := candidates[len(fates) - 1 :]) and Fate.CAUGHT not in fates:
        context = multiprocessing.get_context("fork")
        answers, pipe = context.Pipe(duplex=False)
        with tempfile.TemporaryDirectory() as scratch:
            process = context.Process(target=_try_each, args=(fault, left, Path(scratch), pipe))
            process.start()
            for _ in left:
                multiprocessing.connection.wait([answers, process.sentinel], _SECONDS_PER_MUTANT)
                if not answers.poll():  # It is not known to have loaded, so it does not count.
                    fates.append(Fate.NEVER_LOADS)
                    break
                fates.append(answers.recv())
                if fates[-1] is Fate.CAUGHT:
                    break
            process.kill()
            process.join()
    return max(fates, key=lambda fate: fate.value)


def reason_for(fault: Fault, section: str) -> str | None:
    reasons = (entry for entry in SURVIVORS.get(section, ()) if str(fault) in entry["faults"])
    return next((entry["reason"] for entry in reasons), None)


def unreached(exporter: str, found: Sequence[Specimen]) -> Iterator[str]:
    package, folder, spelling = TRANSLATIONS[exporter]
    spec = importlib.util.find_spec(package)
    assert spec is not None
    sources = (Path(str(spec.origin)).parent / folder).rglob("*.py")
    emitted = {name for file in sources for name in re.findall(spelling, file.read_text("utf-8"))}
    reached = {name for specimen in found for name in operators(specimen.model)}
    return (name for name in sorted(emitted - reached) if onnx.defs.has(name, OPSETS[exporter]))


def report(exporter: str, found: Sequence[Specimen], only: str) -> bool:
    candidates: defaultdict[Fault, list[Specimen]] = defaultdict(list)
    for specimen in found:
        for fault in faults_in(specimen.model):
            if re.search(only, str(fault)):
                candidates[fault].append(specimen)
    with ThreadPoolExecutor(usable_cores()) as pool:
        fates = dict(
            zip(candidates, pool.map(fate_of, candidates, candidates.values()), strict=True)
        )
    by_distribution = {
        fault: [specimen.test for specimen in candidates[fault] if specimen.is_random]
        for fault, fate in fates.items()
        if fate is Fate.SURVIVES and fault.operator.startswith(harvest.RANDOM)
    }
    if by_distribution:
        noticed = caught_by_the_suite(exporter, OPSETS[exporter], by_distribution)
        fates |= dict.fromkeys(noticed, Fate.CAUGHT)
    by_fate = {fate: sorted(fault for fault in fates if fates[fault] is fate) for fate in Fate}
    caught, defaults = len(by_fate[Fate.CAUGHT]), len(by_fate[Fate.SAYS_THE_DEFAULT])
    by_reason: defaultdict[str, list[str]] = defaultdict(list)
    harmless = defaults
    for fault in by_fate[Fate.SURVIVES]:
        if reason := reason_for(fault, "by_specification"):
            harmless += 1
            by_reason[f"left out: {reason}"].append(str(fault))
        else:
            reason = reason_for(fault, "in_these_graphs") or "NOT EXPLAINED"
            by_reason[f"counted as missed: {reason}"].append(str(fault))
    total = len(fates) - len(by_fate[Fate.NEVER_LOADS])
    print(f"\n{exporter}, opset {OPSETS[exporter]}: {len(found)} passing cases")
    print(
        f"  left out: {defaults} faults that drop an attribute which only ever states its default"
    )
    for reason, faults in sorted(by_reason.items()):
        print(f"  {reason}", *faults, sep="\n      ")
    print(f"  operators that no passing case reaches: {', '.join(unreached(exporter, found))}")
    print(f"  caught {caught} of {total - harmless} faults: {caught / (total - harmless):.1%}")
    print(f"  with nothing left out, {caught} of {total}: {caught / total:.1%}")
    return not any("NOT EXPLAINED" in reason for reason in by_reason)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--exporter", choices=list(OPSETS), action="append")
    parser.add_argument("--keep", type=Path, help="keep the exports in this folder")
    parser.add_argument("--reuse", action="store_true", help="export nothing; use those kept")
    parser.add_argument("-k", default="", help="export only these cases, adding to those kept")
    parser.add_argument("--only", default="", help="plant only faults that match this pattern")
    arguments = parser.parse_args()
    explained = []
    with tempfile.TemporaryDirectory() as temporary:
        for exporter in arguments.exporter or OPSETS:
            folder = (arguments.keep or Path(temporary)).resolve() / exporter
            if not arguments.reuse:
                harvest.gather(folder, exporter, OPSETS[exporter], arguments.k)
            found = harvest.specimens(folder, exporter, OPSETS[exporter])
            explained.append(report(exporter, found, arguments.only))
    return 0 if all(explained) else 1


if __name__ == "__main__":
    raise SystemExit(main())
