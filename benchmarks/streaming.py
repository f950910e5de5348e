"""Peak memory of a check over 1,000 batches, beside that over 100.

    python benchmarks/streaming.py

Each batch has 1 MB of inputs and 1 MB of outputs, so keeping them would add about 2 GB. It needs
Linux or macOS, and exits with 1 if a ratio is above 1.2.
"""

from __future__ import annotations

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import onnx
import psutil
import torch
from torch import nn

import onnxconform as oc

FEW, MANY, LIMIT = 100, 1000, 1.2
SHAPE = (2048, 128)


def tanh_as_sigmoid(model: onnx.ModelProto) -> onnx.ModelProto:
    model.graph.node[-1].op_type = "Sigmoid"
    return model


SETTINGS: dict[str, dict[str, Any]] = {
    "element-wise": {},
    "element-wise, isolated": {"isolate": True},
    "accept, isolated": {"isolate": True, "accept": oc.Accuracy(sqnr_db=60)},
    "every batch fails": {"accept": oc.Accuracy(sqnr_db=60), "passes": [tanh_as_sigmoid]},
}


def peak_memory(batches: int, options: dict[str, Any]) -> int:
    """In bytes, of the caller's process and the worker's together."""
    model = nn.Sequential(nn.Linear(SHAPE[1], SHAPE[1]), nn.Tanh())
    data = (torch.randn(SHAPE) for _ in range(batches))
    options = {"exporter": "torchscript", "probe": False, "test_with_inputs": data, **options}
    result = oc.check(model, torch.randn(SHAPE), **options)
    assert result.coverage.inputs == batches + 1, result
    assert result.ok != ("passes" in options), result
    # The worker's parent is the fork server, so `getrusage` here would not count it.
    others = max(map(_peak, psutil.Process().children(recursive=True)), default=0)
    return _peak(psutil.Process()) + others


def _peak(process: psutil.Process) -> int:
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024


def main() -> int:
    ratios = []
    for name, options in SETTINGS.items():
        peaks = []
        for batches in (FEW, MANY):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                peaks.append(process.submit(peak_memory, batches, options).result())
        few, many = (peak / 2**20 for peak in peaks)
        ratios.append(many / few)
        print(f"{name:24} {FEW}: {few:4.0f} MiB  {MANY}: {many:4.0f} MiB  ratio {ratios[-1]:.3f}")
    return int(max(ratios) > LIMIT)


if __name__ == "__main__":
    sys.exit(main())
