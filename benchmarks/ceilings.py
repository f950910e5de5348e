"""Mutation testing of the allowances: does some test fail when a limit is ten times laxer?

    python benchmarks/ceilings.py [PART OF A NAME]

Each limit is changed in a forked process, which then runs the tests of the allowances.
"""

from __future__ import annotations

import importlib
import multiprocessing
import sys
from pathlib import Path

import pytest

from onnxconform.core.quiet import quiet

TESTS = [Path(__file__).parents[1] / "tests" / x for x in ("comparison", "corpus/test_rounding.py")]
# By module and name, the factor that makes each limit laxer. Ten times is 20 dB.
LIMITS = {
    "comparison.allowances.larger_values._MARGIN": 10,
    "comparison.allowances.quantization._MOST_STEPS": 10,
    "comparison.allowances.quantization._SLACK": 10,
    "comparison.allowances.quantization._MANY": 10,
    "comparison.allowances.quantization._ONE_SIDED": 10,
    "comparison.allowances.rounding._FLOAT64_FACTOR": 10,
    "comparison.allowances.rounding._MOST_ELSEWHERE": 10,
    "comparison.allowances.rounding._LEFT_BY_CHANCE": 10,
    "comparison.allowances.float16._FURTHER_ROWS": 10,
    "comparison.float16._STEPS": 10,
    "comparison.float16._MARGIN": 10,
    "comparison.float16._OF_ITS_OWN": 10,
    "comparison.float16._OF_AN_ORDINARY_ONE": 10,
    "comparison.noise._FACTOR": 10,
    "comparison.noise._ROWS_FACTOR": 10,
    "comparison.noise._ULPS": 10,
    "comparison.accuracy._MARGIN": 10,
    "comparison.accuracy._SIZE_MARGIN": 10,
    "comparison.accuracy._ABOVE_NOISE": 10,
    "comparison.accuracy._IGNORED": 10,
    "comparison.accuracy._LUCK": 10,
    "comparison.accuracy._FEW_LABELS": 10,
    "comparison.metrics.LOSSLESS_DB": 110 / 90,
    "comparison.metrics._ROUNDING_ERROR": 10,
    "comparison.metrics._MOST_ERROR": 10,
    "comparison.metrics._LEAST_LEFT": 0.1,
    "comparison.metrics._FAR_OFF": 10,
    "comparison.metrics._FEW": 10,
    "comparison.metrics._NEGLIGIBLE": 10,
    "comparison.metrics._ABOVE_NOISE": 10,
    "pytorch.modes.rounding._ULPS": 10,
    "pytorch.modes.rounding._HALF_A_STEP": 10,
    "pytorch.modes.rounding._LEVELS": 10,
    "pytorch.modes.undefined.MASKED": 0.1,
    "graph.editing.MASKED": 0.1,
    "verifier.float16_range._MOVED": 10,
    "verifier.nudged_values._ULPS": 10,
    "verifier.coverage._FAR_LARGER": 0.1,
}


def _run_the_tests(limit: str | None) -> None:
    if limit:
        home, _, name = limit.rpartition(".")
        module = importlib.import_module(f"onnxconform.{home}")
        setattr(module, name, getattr(module, name) * LIMITS[limit])
    with quiet():
        selection = ["-k", "not harmless and not second_output"]
        sys.exit(pytest.main([*map(str, TESTS), "-xq", "-p", "no:cacheprovider", *selection]))


def status_with(limit: str | None) -> int | None:
    process = multiprocessing.get_context("fork").Process(target=_run_the_tests, args=(limit,))
    process.start()
    process.join()
    return process.exitcode


def main() -> int:
    importlib.import_module("onnxconform.api.check")  # Once, for all the forks.
    if status_with(None) != pytest.ExitCode.OK:
        sys.exit("the tests fail as it is")
    survivors = 0
    for limit in (each for each in LIMITS if all(part in each for part in sys.argv[1:])):
        is_caught = status_with(limit) == pytest.ExitCode.TESTS_FAILED
        survivors += not is_caught
        print(f"{'caught  ' if is_caught else 'SURVIVES'} {limit}", flush=True)
    return 1 if survivors else 0


if __name__ == "__main__":
    raise SystemExit(main())
