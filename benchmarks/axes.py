"""How the CPU time of a check grows with its inputs, each of which has a dynamic axis of its own.

    python benchmarks/axes.py [torchscript] [dynamo] [verify]

Each axis gets every size, and each probe runs the whole model on both sides. The last column is
those runs alone, with no export and no comparison.
"""

from __future__ import annotations

import io
import logging
import sys
import time
import warnings
from typing import Any

import onnxruntime
import torch
from torch import nn

import onnxconform as oc

FEW, MANY = 10, 100


class Pooled(nn.Module):
    def forward(self, *features: torch.Tensor) -> torch.Tensor:
        return torch.cat([x.mean(0) for x in features])


def measured(way: str, count: int) -> tuple[float, int, float]:
    """The seconds of the check, its inputs, and the seconds of as many bare runs."""
    torch.manual_seed(0)
    model, names = Pooled().eval(), [f"x{n}" for n in range(count)]
    args = tuple(torch.randn(4, 3) for _ in names)
    axes: dict[str, Any] = {"dynamic_axes": {name: {0: f"{name}_rows"} for name in names}}
    torch.onnx.export(model, args, file := io.BytesIO(), input_names=names, dynamo=False, **axes)
    start = time.process_time()
    if way == "verify":
        result = oc.verify(file.getvalue(), model, args)
    else:
        result = oc.check(model, args, exporter=way, input_names=names, **axes)
    seconds = time.process_time() - start
    assert result.ok, result
    session = onnxruntime.InferenceSession(file.getvalue())
    feeds = {name: x.numpy() for name, x in zip(names, args, strict=True)}
    start = time.process_time()
    for _ in range(result.coverage.inputs):
        model(*args)
        session.run(None, feeds)
    return seconds, result.coverage.inputs, time.process_time() - start


def main(ways: list[str]) -> None:
    warnings.simplefilter("ignore")
    logging.disable()
    for way in ways:
        measured(way, 2)  # For the imports.
        few, many = min(measured(way, FEW) for _ in range(3)), measured(way, MANY)
        for count, (seconds, inputs, bare) in ((FEW, few), (MANY, many)):
            print(f"{way:12} {count:4} axes {seconds:6.2f} s {inputs:5} inputs {bare:6.3f} s bare")
        print(f"{way:12} {many[0] / few[0]:.0f} times as long; bare, {many[2] / few[2]:.0f} times")


if __name__ == "__main__":
    main(sys.argv[1:] or ["torchscript", "dynamo", "verify"])
