"""Time and peak memory of `check` on a model past 2 GB, beside exporting and running it by hand.

    python benchmarks/big_model.py [torchscript] [dynamo]

It needs Linux or macOS, about 16 GB of memory and 5 GB of temporary disk.
"""

from __future__ import annotations

import logging
import multiprocessing
import resource
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import onnxruntime
import torch
from torch import nn

import onnxconform as oc

WIDTH, LAYERS = 4096, 34
WEIGHT_BYTES = LAYERS * (WIDTH + 1) * WIDTH * 4
Side = Callable[[nn.Module, torch.Tensor, str], None]


def by_hand(model: nn.Module, x: torch.Tensor, exporter: str) -> None:
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        path = str(Path(folder, "model.onnx"))
        dynamo = exporter == "dynamo"
        torch.onnx.export(model, (x,), path, input_names=["x"], dynamo=dynamo, verbose=False)
        [actual] = onnxruntime.InferenceSession(path).run(None, {"x": x.numpy()})
        torch.testing.assert_close(torch.from_numpy(actual), model(x), rtol=1e-3, atol=1e-5)


def with_check(model: nn.Module, x: torch.Tensor, exporter: str) -> None:
    oc.run_model_test(model, x, exporter=exporter)


def _measured(side: Side, exporter: str) -> tuple[float, int]:
    warnings.simplefilter("ignore")
    logging.disable()
    torch.manual_seed(0)
    model = nn.Sequential(*(m for _ in range(LAYERS) for m in (nn.Linear(WIDTH, WIDTH), nn.Tanh())))
    start = time.perf_counter()
    side(model.eval(), torch.randn(2, WIDTH), exporter)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return time.perf_counter() - start, peak * (1 if sys.platform == "darwin" else 1024)


def main(exporters: list[str]) -> None:
    print(f"weights: {WEIGHT_BYTES / 1e9:.2f} GB")
    for exporter in exporters:
        peaks = []
        for side in (by_hand, with_check):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                seconds, peak = process.submit(_measured, side, exporter).result()
            peaks.append(peak)
            print(f"{exporter:12} {side.__name__:11} {seconds:5.0f} s, peak {peak / 1e9:5.1f} GB")
        print(
            f"{exporter:12} check adds {(peaks[1] - peaks[0]) / WEIGHT_BYTES:.1f} times the weights"
        )


if __name__ == "__main__":
    main(sys.argv[1:] or ["torchscript", "dynamo"])
