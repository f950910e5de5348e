"""`--precision float16`: do right float16 runtimes pass, and do wrong kernels still fail?

    onnxconform corpus FOLDER --exporter torchscript --shard 1/3
    python benchmarks/precision.py FOLDER [right] [wrong]

A runtime is held to the cases that it passes in float32. A planted fault counts where it gives a
mismatch in float32.
"""

from __future__ import annotations

import sys
from collections import Counter
from pathlib import Path

from onnxconform.core.errors import headline
from onnxconform.core.result import Result
from onnxconform.core.verdicts import Verdict
from onnxconform.corpus.reading import Corpus
from onnxconform.corpus.running import stored_task
from onnxconform.execution.runner import run_task
from onnxconform.execution.task import RunPolicy
from onnxconform.options.parsed import Options
from onnxconform.testdata.folders import StoredCase

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import halves


def judged(case: StoredCase, backend: object, precision: str = "float32") -> Result:
    options = Options({"backend": backend, "precision": precision})
    return run_task(stored_task(case.folder, options), RunPolicy(diagnose=False))


def tell(title: str, results: dict[str, Result], unwanted: Verdict) -> None:
    verdicts = Counter(result.verdict.value for result in results.values())
    print(f"{title}: of {len(results)}, " + ", ".join(f"{n} {x}" for x, n in verdicts.items()))
    for case, result in results.items():
        if result.verdict is unwanted:
            print(f"  {case} {headline(result.message)}", flush=True)


def main(folder: str, *parts: str) -> None:
    stored = Corpus.read(Path(folder)).cases
    cases = [case for case in stored if judged(case, halves.in_float32).ok]
    for runtime in halves.RIGHT if "right" in parts or not parts else ():
        is_numpy = runtime is halves.in_numpy
        own = [case for case in cases if not is_numpy or judged(case, "reference").ok]
        for precision in ("float32", "float16"):
            results = {case.case: judged(case, runtime, precision) for case in own}
            shown = Verdict.MISMATCH if precision == "float16" else Verdict.SKIPPED
            tell(f"{runtime.__name__}, judged as {precision}", results, shown)
    for fault in halves.FAULTS if "wrong" in parts or not parts else ():
        wide, narrow = halves.with_fault(fault, halves.in_float32), halves.with_fault(fault)
        caught = [case for case in cases if judged(case, wide).verdict is Verdict.MISMATCH]
        tell(fault, {case.case: judged(case, narrow, "float16") for case in caught}, Verdict.PASS)


if __name__ == "__main__":
    main(*sys.argv[1:])
