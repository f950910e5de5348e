"""How long whole runs take: beside the imports, beside release 0.2, and with a second worker.

    python benchmarks/runs.py [start] [matrix] [default] [workers] [--every N]

Release 0.2 comes from git, and runs on the same installed stack. Both sides run its tests only.

The default run has one target for each exporter, so no capture is shared. Half of its time is
torch's tracing for the dynamo exporter, which is what is being tested.
"""

from __future__ import annotations

import argparse
import compileall
import io
import os
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

HERE = Path(__file__).resolve().parent
RELEASE = "2b003cb"
RUN = ("-m", "onnxconform", "run")
MATRIX = ("--exporter", "dynamo", "--opset", "18-23", "--initializers", "both")
ONE_CASE = ("--exporter", "torchscript", "-k", "TestIndexing::test_slice[closed]")
RELEASED_CASES = HERE.parent / "tests" / "released" / "0.2" / "cases.txt"


class Bench:
    def __init__(self, home: Path, every: int) -> None:
        self.home, self.every = home, every
        self.now, self.released = HERE.parent / "src", home / "src"
        archive = subprocess.check_output(["git", "archive", RELEASE], cwd=HERE.parent)
        with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
            tar.extractall(home, filter="data")
        (home / "model_defs").rename(self.released / "onnxconform" / "model_defs")
        for source in (self.now, self.released):
            compileall.compile_dir(source, quiet=1)
            self.python(source, *RUN, *ONE_CASE)  # So that pytest has compiled the suite too.

    def python(self, source: Path, *arguments: str) -> tuple[float, str]:
        """The seconds that it takes, and what it prints."""
        environment = os.environ | {"PYTHONPATH": str(source), "PYTHONDONTWRITEBYTECODE": ""}
        start = time.perf_counter()
        printed = subprocess.check_output(
            [sys.executable, *arguments], cwd=self.home, env=environment, text=True
        )
        return time.perf_counter() - start, printed

    def timed(self, label: str, source: Path, *options: str) -> float:
        seconds, printed = self.python(source, *RUN, *options)
        print(f"  {label:12} {seconds:6.1f} s   {printed.splitlines()[-1].strip('= ')}", flush=True)
        return seconds

    def against_the_release(self, options: Sequence[str], every: int) -> None:
        cases = RELEASED_CASES.read_text("utf-8").splitlines()
        (self.home / "chosen").write_text("\n".join(cases[::every]), "utf-8")
        options = (*options, "--cases", "chosen")
        then, now = (
            self.timed("0.2", self.released, *options),
            self.timed("now", self.now, *options),
        )
        print(f"  it is {then / now:.2f} times as fast as 0.2")


def start(bench: Bench) -> None:
    print("one TorchScript case, and `import torch, onnx, onnxruntime`: medians of 7, in turns")
    commands = (*RUN, *ONE_CASE), ("-c", "import torch, onnx, onnxruntime")
    rounds = [[bench.python(bench.now, *command)[0] for command in commands] for _ in range(7)]
    case, imports = map(statistics.median, zip(*rounds, strict=True))
    print(f"  {case:.2f} s against {imports:.2f} s: {case / imports:.2f} times")


def matrix(bench: Bench) -> None:
    print(f"run {' '.join(MATRIX)}, on one case in {bench.every}")
    bench.against_the_release(MATRIX, bench.every)


def default(bench: Bench) -> None:
    print("run")
    bench.against_the_release((), every=1)


def workers(bench: Bench) -> None:
    print("run, with all of today's cases")
    one, two = (bench.timed(f"-n {count}", bench.now, "-n", str(count)) for count in (1, 2))
    print(f"  two workers are {one / two:.2f} times as fast as one")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (start, matrix, default, workers)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="|".join(parts))
    # A prime, so that it does not keep in step with a test's parameters.
    parser.add_argument("--every", type=int, default=11, help="the matrix takes every Nth case")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder), arguments.every)
        for name in arguments.parts or parts:
            parts[name](bench)
