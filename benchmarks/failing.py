"""Whether failing scales as passing does: a diagnosis, a recording, and a large wrong output.

python benchmarks/failing.py [diagnosis] [recording] [memory]

A diagnosis blames and locates one wrong node in the middle of a chain of residual blocks. A
runtime's fault is found by bisection, so its time grows a little faster than the graph.
"""

from __future__ import annotations

import argparse
import dataclasses
import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import onnx
import torch
from onnx import helper, numpy_helper
from torch import nn

import onnxconform as oc
from onnxconform.backends.onnxruntime import LoadedModel, load
from onnxconform.baselines.recording import record_baseline
from onnxconform.core.target import Target
from onnxconform.diagnosis.diagnose import diagnose
from onnxconform.execution import pipeline
from onnxconform.results.records import Record

WIDTH, NODES_A_BLOCK = 16, 4
LARGE = (25_000, 1_000)


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(WIDTH, WIDTH) / 4)
        self.gain = nn.Parameter(torch.randn(WIDTH) / 30)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + torch.tanh(x @ self.weight) * self.gain


def graph_of(blocks: nn.Sequential) -> onnx.ModelProto:
    """Built directly, since an exporter takes minutes for so many nodes."""
    nodes, weights = [], []
    for n, block in enumerate(blocks):
        for name, weight in block.named_parameters():
            weights.append(numpy_helper.from_array(weight.detach().numpy(), f"{name}{n}"))
        nodes += [
            helper.make_node("MatMul", [f"x{n}", f"weight{n}"], [f"a{n}"]),
            helper.make_node("Tanh", [f"a{n}"], [f"b{n}"], f"tanh{n}"),
            helper.make_node("Mul", [f"b{n}", f"gain{n}"], [f"c{n}"]),
            helper.make_node("Add", [f"x{n}", f"c{n}"], [f"x{n + 1}"]),
        ]
    x, y = ([helper.make_tensor_value_info(f"x{n}", 1, (4, WIDTH))] for n in (0, len(blocks)))
    graph = helper.make_graph(nodes, "blocks", x, y, weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10)


def with_a_sigmoid(model: onnx.ModelProto, name: str | None = None) -> onnx.ModelProto:
    """In the place of the Tanh of that name, or else of the middle one."""
    changed = onnx.ModelProto.FromString(model.SerializeToString())
    tanhs = [node for node in changed.graph.node if node.op_type == "Tanh"]
    for node in [n for n in tanhs if n.name == name] if name else [tanhs[len(tanhs) // 2]]:
        node.op_type = "Sigmoid"
    return changed


def diagnosis_seconds(nodes: int) -> dict[str, float]:
    torch.manual_seed(0)
    blocks = nn.Sequential(*(Block() for _ in range(nodes // NODES_A_BLOCK)))
    right, x, middle = graph_of(blocks), torch.randn(4, WIDTH), len(blocks) // 2
    wrong = with_a_sigmoid(right)

    def backend(request: oc.BackendRequest) -> LoadedModel:
        path = request.path.with_suffix(".changed")
        onnx.save(with_a_sigmoid(request.model, f"tanh{middle}"), path)
        return load(dataclasses.replace(request, path=path))

    checks = {
        "a graph against PyTorch": lambda: oc.verify(wrong, blocks, x, probe=False),
        "a graph against another": lambda: oc.compare(right, wrong, {"x0": x.numpy()}, probe=False),
        "a runtime": lambda: oc.verify(right, blocks, x, backend=backend, probe=False),
    }
    seconds = []

    def timed(*arguments: Any) -> oc.Result:
        start = time.perf_counter()
        result = diagnose(*arguments)
        seconds.append(time.perf_counter() - start)
        return result

    with mock.patch.object(pipeline, "diagnose", timed):
        for check in checks.values():
            location = check().location
            assert f"submodule {middle} " in location or f"tanh{middle}" in location, location
    return dict(zip(checks, seconds, strict=True))


def diagnosis() -> None:
    print("seconds to blame and locate one wrong node, of 1,000 and of 10,000")
    diagnosis_seconds(100)  # For the imports.
    small, large = diagnosis_seconds(1_000), diagnosis_seconds(10_000)
    for name in small:
        print(f"  {name:26} {small[name]:6.2f} {large[name]:6.2f}  {large[name] / small[name]:.1f}")


def recording_seconds(count: int, tests: int) -> float:
    """To record that many failures anew, then again, and then when half of them are mended."""
    target, verdict = Target("dynamo", 20), oc.Verdict.MISMATCH
    cases = [f"TestMine::test_{n % tests}[{n}]" for n in range(count)]
    failed = [Record(c, target, verdict, oc.Blame.EXPORTER, message="values differ") for c in cases]
    mended = [*failed[::2], *(Record(case, target, oc.Verdict.PASS) for case in cases[1::2])]

    with tempfile.TemporaryDirectory() as folder:
        start, runs = time.perf_counter(), (failed, failed, mended)
        changes = [record_baseline(Path(folder, "known.toml"), run, cases) for run in runs]
        seconds = time.perf_counter() - start
    assert changes == [(count, 0), (0, 0), (0, count // 2)], changes
    return seconds


def recording() -> None:
    print("seconds to record 2,000 and 20,000 failures, again, and with half of them mended")
    for name, tests in (("an entry for each", sys.maxsize), ("all in one entry", 1)):
        small, large = (recording_seconds(count, tests) for count in (2_000, 20_000))
        print(f"  {name:26} {small:6.2f} {large:6.2f}  {large / small:.1f}")


def peak_memory(layers: int, is_wrong: bool, probe: bool) -> float:
    """In MiB."""
    model = nn.Sequential(*(nn.Tanh() for _ in range(layers)))
    options = {"exporter": "torchscript", "passes": [with_a_sigmoid] * is_wrong, "probe": probe}
    result = oc.check(model, torch.randn(LARGE), **options)
    assert f"submodule {layers // 2} " in result.location if is_wrong else result.ok, result
    unit = 2**20 if sys.platform == "darwin" else 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / unit


def memory() -> None:
    print("peak MiB of a process that checks an output of 100 MB, right and wrong")
    for layers, probe in ((1, True), (1, False), (8, False)):
        peaks = []
        for is_wrong in (False, True):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                peaks.append(process.submit(peak_memory, layers, is_wrong, probe).result())
        name = f"{layers} layers, probe={probe}"
        print(f"  {name:26} {peaks[0]:6.0f} {peaks[1]:6.0f}  {peaks[1] / peaks[0]:.2f}", flush=True)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (diagnosis, recording, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="|".join(parts))
    for name in parser.parse_args().parts or parts:
        parts[name]()
