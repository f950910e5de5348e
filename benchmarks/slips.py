"""How many realistic slips in onnxscript `run --uses` and `fuzz --uses` catch.

    python benchmarks/slips.py [NAME ...] [--only run|fuzz] [--no-clean]
    python benchmarks/slips.py [NAME ...] --witness

Each slip of slips.toml is planted alone in a copy of onnxscript. A command catches it by exiting
with 1 within two minutes, provided that it exits with 0 on a clean copy.

--witness shows that the slips are real, by torch.onnx.export and onnxruntime alone.
"""

from __future__ import annotations

import argparse
import ast
import compileall
import contextlib
import functools
import importlib.util
import logging
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
import tomllib
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
FOLDERS = {"translation": "function_libs/torch_lib/ops", "rule": "rewriter/rules/common"}
COMMANDS = ("run", "fuzz")
SECONDS = 120
RIGHT = "right"


@dataclass(frozen=True)
class Slip:
    name: str
    kind: str
    file: str
    old: str
    new: str
    uses: list[str]
    witness: str
    within: str | None = None

    def plant(self, package: Path) -> None:
        path = package / FOLDERS[self.kind] / self.file
        lines = path.read_text("utf-8").splitlines(keepends=True)
        span = slice(None)
        if self.within:
            nodes = ast.parse("".join(lines)).body
            named = [node for node in nodes if getattr(node, "name", None) == self.within]
            span = slice(named[0].lineno - 1, named[0].end_lineno) if named else slice(0)
        text = "".join(lines[span])
        if (count := text.count(self.old)) != 1:
            sys.exit(
                f"{self.name}: {self.old!r} occurs {count} times in {self.within or self.file}"
            )
        lines[span] = [text.replace(self.old, self.new)]
        path.write_text("".join(lines), "utf-8")
        # Or else a syntax error would count as caught.
        if not compileall.compile_file(path, force=True, quiet=1):
            sys.exit(f"{self.name}: {self.file} no longer compiles")


@contextlib.contextmanager
def copy_of_onnxscript(slip: Slip | None) -> Iterator[Path]:
    """A folder to put first on the path. The metadata is still that of the installed package."""
    installed = Path(importlib.util.find_spec("onnxscript").origin).parent
    with tempfile.TemporaryDirectory() as folder:
        package = shutil.copytree(installed, Path(folder, "onnxscript"))
        if slip:
            slip.plant(package)
        yield Path(folder)


def plain_export(witness: str) -> str:
    """RIGHT, or how the witness's export goes wrong."""
    import onnxruntime
    import torch

    torch.manual_seed(0)
    names: dict[str, Any] = {"torch": torch, "nn": torch.nn, "F": torch.nn.functional}
    exec(witness, names)
    inputs = tuple(names["inputs"])

    class Model(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.inner = names["model"]

        def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
            return self.inner(*inputs)

    model, shapes = Model().eval(), None
    if "dynamic" in names:
        shapes = [tuple(dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for axes in names["dynamic"])]
    expected = model(*inputs).detach()
    try:
        program = torch.onnx.export(
            model, inputs, dynamo=True, dynamic_shapes=shapes, verbose=False
        )
        session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
        feed = {put.name: x.numpy() for put, x in zip(session.get_inputs(), inputs, strict=True)}
        got = torch.from_numpy(session.run(None, feed)[0])
    except Exception as error:
        return textwrap.shorten(f"{type(error).__name__}: {error}", 80)
    if got.shape != expected.shape:
        return f"shape {list(got.shape)} for {list(expected.shape)}"
    if not torch.allclose(got, expected, rtol=1e-4, atol=1e-4):
        return f"off by {(got - expected).abs().max():.2g}"
    return RIGHT


def plain_exports(witnesses: Sequence[str], slip: Slip | None) -> list[str]:
    """Export in a fork, which has torch already and imports onnxscript from the copy."""
    assert "onnxscript" not in sys.modules
    fork = multiprocessing.get_context("fork")
    with (
        copy_of_onnxscript(slip) as folder,
        ProcessPoolExecutor(1, fork, sys.path.insert, (0, str(folder))) as pool,
    ):
        return list(pool.map(plain_export, witnesses))


def show_witnesses(slips: Sequence[Slip]) -> bool:
    for module in ("torch._dynamo", "torch.export._trace"):
        importlib.import_module(module)
    # Each fork would repeat the exporter's notices between the rows.
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore", FutureWarning)
    real = 0
    print(f"{'slip':48}{'without':9}with")
    for slip, clean in zip(slips, plain_exports([s.witness for s in slips], None), strict=True):
        [planted] = plain_exports([slip.witness], slip)
        real += clean == RIGHT != planted
        print(f"{slip.name:48}{clean:7}  {planted}", flush=True)
    print(f"{real} of {len(slips)} are real")
    return real == len(slips)


@dataclass(frozen=True)
class Outcome:
    status: int | None  # None if it ran out of time.
    findings: int
    seconds: float

    def __str__(self) -> str:
        return {None: "timeout", 0: "missed", 1: "caught"}.get(self.status, f"exit {self.status}")


def onnxconform(command: str, uses: Sequence[str], slip: Slip | None) -> Outcome:
    options = ["--exporter", "dynamo", *(f"--uses={operator}" for operator in uses)]
    with copy_of_onnxscript(slip) as folder, tempfile.TemporaryDirectory() as home:
        path = os.pathsep.join(map(str, (folder, HERE.parent / "src")))
        log = Path(home, "log")
        start = time.perf_counter()
        with log.open("w") as output:
            process = subprocess.Popen(
                [sys.executable, "-m", "onnxconform", command, *options],
                cwd=home,
                env=os.environ | {"PYTHONPATH": path},
                stdout=output,
                stderr=output,
                start_new_session=True,  # So that its workers can be stopped with it.
            )
        try:
            status = process.wait(SECONDS)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        findings = sum(line.startswith("== Fuzz::") for line in log.read_text().splitlines())
        return Outcome(status, findings, time.perf_counter() - start)


@functools.cache
def clean_status(command: str, uses: tuple[str, ...]) -> int | None:
    return onnxconform(command, uses, None).status


def show_catches(slips: Sequence[Slip], commands: Sequence[str], with_clean: bool) -> bool:
    caught: dict[str, list[str]] = {}
    green = True
    heads = "".join(f"{command:9}{'seconds':>7}  " for command in commands)
    print(f"{'slip':48}{heads}findings  clean", flush=True)
    for slip in slips:
        outcomes = {command: onnxconform(command, slip.uses, slip) for command in commands}
        clean = {c: clean_status(c, tuple(slip.uses)) for c in commands} if with_clean else {}
        green &= all(status == 0 for status in clean.values())
        caught[slip.name] = [
            c for c in commands if outcomes[c].status == 1 and clean.get(c, 0) == 0
        ]
        cells = "".join(f"{outcome!s:9}{outcome.seconds:7.0f}  " for outcome in outcomes.values())
        findings = outcomes["fuzz"].findings if "fuzz" in outcomes else "-"
        statuses = " ".join("timeout" if s is None else str(s) for s in clean.values())
        print(f"{slip.name:48}{cells}{findings:>8}  {statuses or '-'}", flush=True)
    for kind in (*FOLDERS, "all"):
        if rows := [caught[slip.name] for slip in slips if kind in (slip.kind, "all")]:
            each = ", ".join(f"{c} {sum(c in row for row in rows)}" for c in commands)
            count = sum(map(bool, rows))
            print(f"{kind}: {count} of {len(rows)} caught, {count / len(rows):.0%} ({each})")
    if not green:
        print("a command that is not green on a clean copy counts as catching nothing")
    return green


if __name__ == "__main__":
    listed = tomllib.loads((HERE / "slips.toml").read_text("utf-8"))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="by default every slip")
    parser.add_argument("--witness", action="store_true", help="show that the slips are real")
    parser.add_argument("--only", choices=COMMANDS, help="leave out the other command")
    parser.add_argument("--no-clean", action="store_true", help="skip the runs without a slip")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in listed]:
        parser.error(f"slips.toml has no {', '.join(unknown)}")
    chosen = [Slip(name, **listed[name]) for name in arguments.names or listed]
    if arguments.witness:
        sys.exit(not show_witnesses(chosen))
    commands = [arguments.only] if arguments.only else COMMANDS
    sys.exit(not show_catches(chosen, commands, not arguments.no_clean))
