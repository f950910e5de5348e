"""The peak memory that a check adds to a loaded model of 400 MB, as a multiple of its weights.

    python benchmarks/memory.py [layers transformer matrix embedding] [torchscript dynamo verify]

Each figure is from a fresh process, which has first done the same with a tiny model, so that the
imports do not count. Of a pair, the first counts all that is resident. The second leaves out the
pages of mapped files, which the system takes back when it needs them; it is sampled, and so may
miss a short peak. By hand, the model is exported unless the file is given, and both sides run once.
It needs Linux.
"""

from __future__ import annotations

import logging
import multiprocessing
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from subprocess import PIPE
from typing import Any, NamedTuple

import onnxruntime
import torch
from torch import nn

import onnxconform as oc

WAYS = ("torchscript", "dynamo", "verify")
NAMES: dict[str, Any] = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}}
# A thread would not run while native code holds the interpreter's lock.
_SAMPLING = """
import os, pathlib, select, sys
status, peak = pathlib.Path(f"/proc/{os.getppid()}/status"), 0
while not select.select([sys.stdin], [], [], 0.002)[0]:
    peak = max(peak, int(status.read_text().partition("RssAnon:")[2].split()[0]))
print(peak)
"""
_SAMPLER = [sys.executable, "-c", _SAMPLING]


class Activation(nn.Module):
    def __init__(self, is_faulty: bool = False) -> None:
        super().__init__()
        self.is_faulty = is_faulty

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x.sigmoid() if self.is_faulty and torch.onnx.is_in_onnx_export() else x.tanh()


def layers(scale: int, is_faulty: bool) -> tuple[nn.Module, torch.Tensor]:
    width = 16 * scale
    pairs = ((nn.Linear(width, width), Activation(is_faulty and n == 90)) for n in range(96))
    return nn.Sequential(*(each for pair in pairs for each in pair)), torch.randn(2, 4, width)


def transformer(scale: int, is_faulty: bool) -> tuple[nn.Module, torch.Tensor]:
    width = 16 * scale
    blocks = (nn.TransformerEncoderLayer(width, 8, 4 * width, batch_first=True) for _ in range(8))
    return nn.Sequential(*blocks, Activation(is_faulty)), torch.randn(2, 4, width)


def matrix(scale: int, is_faulty: bool) -> tuple[nn.Module, torch.Tensor]:
    width = 157 * scale
    return nn.Sequential(nn.Linear(width, width), Activation(is_faulty)), torch.randn(2, width)


def embedding(scale: int, is_faulty: bool) -> tuple[nn.Module, torch.Tensor]:
    table = nn.Embedding(1536 * scale, 16 * scale)
    model = nn.Sequential(table, nn.Linear(16 * scale, 16), Activation(is_faulty))
    return model, torch.randint(1000, (2, 4))


SHAPES = {shape.__name__: shape for shape in (layers, transformer, matrix, embedding)}
TINY, LARGE = 1, 64


class Subject(NamedTuple):
    shape: str
    way: str
    is_faulty: bool
    folder: Path

    def build(self, scale: int) -> tuple[nn.Module, torch.Tensor]:
        torch.manual_seed(0)
        model, x = SHAPES[self.shape](scale, self.is_faulty)
        return model.eval(), x

    def file(self, scale: int) -> Path:
        return self.folder / f"{scale}.onnx"


Side = Callable[[Subject, nn.Module, torch.Tensor, Path], None]


def by_hand(subject: Subject, model: nn.Module, x: torch.Tensor, file: Path) -> None:
    if subject.way != "verify":
        torch.onnx.export(model, (x,), file, dynamo=subject.way == "dynamo", verbose=False, **NAMES)
    [actual] = onnxruntime.InferenceSession(file).run(None, {"x": x.numpy()})
    torch.testing.assert_close(torch.from_numpy(actual), model(x), rtol=1e-3, atol=1e-4)


def checked(subject: Subject, model: nn.Module, x: torch.Tensor, file: Path) -> None:
    if subject.way == "verify":
        result = oc.verify(file, model, x)
    else:
        result = oc.check(model, x, exporter=subject.way, **NAMES)
    is_located = result.verdict == "mismatch" and "memory.py" in result.location
    assert is_located if subject.is_faulty else result.ok, result


def _write_files(subject: Subject) -> None:
    for scale in (TINY, LARGE):
        model, x = subject.build(scale)
        torch.onnx.export(model, (x,), subject.file(scale), dynamo=False, **NAMES)


def _measured(side: Side, subject: Subject) -> str:
    side(subject, *subject.build(TINY), subject.file(TINY))
    model, x = subject.build(LARGE)
    with subprocess.Popen(_SAMPLER, stdin=PIPE, stdout=PIPE) as sampler:
        Path("/proc/self/clear_refs").write_text("5")  # The peak starts anew.
        resident, own, start = _status("VmHWM"), _status("RssAnon"), time.process_time()
        side(subject, model, x, subject.file(LARGE))
        seconds, resident = time.process_time() - start, _status("VmHWM") - resident
        own = int(sampler.communicate()[0]) - own
    weights = sum(weight.nbytes for weight in model.parameters()) / 1024
    return f"{resident / weights:.1f} / {own / weights:.1f} {seconds:3.0f} s"


def _status(field: str) -> int:
    """In KiB."""
    return int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0])


def _hush() -> None:
    warnings.simplefilter("ignore")
    logging.disable()


def _in_a_fresh_process(function: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _hush) as process:
        return process.submit(function, *args).result()


def _cell(side: Side, shape: str, way: str, is_faulty: bool) -> str:
    with tempfile.TemporaryDirectory() as folder:
        subject = Subject(shape, way, is_faulty, Path(folder))
        if way == "verify":
            _in_a_fresh_process(_write_files, subject)
        return _in_a_fresh_process(_measured, side, subject)


def main(chosen: list[str]) -> None:
    print(f"{'peak and CPU time':23}", *(f"{x:>17}" for x in ("by hand", "pass", "diagnosis")))
    for shape in [name for name in SHAPES if name in chosen] or SHAPES:
        for way in [name for name in WAYS if name in chosen] or WAYS:
            columns = ((by_hand, False), (checked, False), (checked, True))
            cells = (f"{_cell(side, shape, way, is_faulty):>17}" for side, is_faulty in columns)
            print(f"{shape:11} {way:11}", *cells, flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
