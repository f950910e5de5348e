"""How fast `check` and `compare` are beside the tools that they replace, and whether they leak.

    python benchmarks/speed.py [dynamo] [torchscript] [polygraphy] [memory]

Each side runs in a process of its own, on the same models, and is timed after its first call.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import io
import itertools
import logging
import multiprocessing
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

import onnxruntime
import psutil
import torch
import torch.onnx.testing
from small_models import small_models

import onnxconform as oc

Side = Callable[[torch.nn.Module, torch.Tensor], object]

# As lenient as `check` is by default, so that every side passes every model.
TOLERANCE = {"rtol": 1e-3, "atol": 1e-5}
BATCH = 13


def plain_loop(model: torch.nn.Module, x: torch.Tensor, *, dynamo: bool) -> None:
    if dynamo:
        program = torch.onnx.export(model, (x,), dynamo=True, verbose=False)
        exported = program.model_proto.SerializeToString()
    else:
        torch.onnx.export(model, (x,), stream := io.BytesIO(), dynamo=False)
        exported = stream.getvalue()
    session = onnxruntime.InferenceSession(exported)
    [actual] = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    torch.testing.assert_close(torch.from_numpy(actual), model(x), **TOLERANCE)


def torchs_own(model: torch.nn.Module, x: torch.Tensor) -> None:
    program = torch.onnx.export(model, (x,), dynamo=True, verbose=False)
    torch.onnx.testing.assert_onnx_program(program, **TOLERANCE)


@functools.cache
def _models() -> list[tuple[torch.nn.Module, torch.Tensor]]:
    warnings.simplefilter("ignore")
    logging.disable()
    return list(small_models())


def _timed(side: Side, batch: slice) -> float:
    models = _models()[batch]
    start = time.perf_counter()
    for model, x in models:
        side(model, x)
    return time.perf_counter() - start


def total_seconds(sides: dict[str, Side], rounds: int) -> list[float]:
    """The sides take turns, a few models at a time, so that a busy spell slows all alike."""
    count = len(list(small_models()))
    batches = [slice(start, start + BATCH) for start in range(0, count, BATCH)] * rounds
    totals = dict.fromkeys(sides, 0.0)
    with contextlib.ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        processes = {label: stack.enter_context(ProcessPoolExecutor(1, spawn)) for label in sides}
        for label, side in sides.items():
            processes[label].submit(_timed, side, slice(1)).result()
        for batch, (label, side) in itertools.product(batches, sides.items()):
            totals[label] += processes[label].submit(_timed, side, batch).result()
    for label, total in totals.items():
        print(f"  {label:24} {total / (count * rounds) * 1000:7.1f} ms a check")
    return list(totals.values())


def dynamo() -> None:
    print(f"dynamo, {len(list(small_models()))} models")
    sides = {
        "check": oc.run_model_test,
        "plain loop": functools.partial(plain_loop, dynamo=True),
        "assert_onnx_program": torchs_own,
    }
    ours, plain, own = total_seconds(sides, rounds=1)
    print(f"  check is {plain / ours:.1f} times as fast as the plain loop")
    print(f"  check is {own / ours:.1f} times as fast as assert_onnx_program")


def torchscript() -> None:
    print("torchscript, the same models 10 times")
    check = functools.partial(oc.run_model_test, exporter="torchscript")
    sides = {
        "check, probe=False": functools.partial(check, probe=False),
        "check": check,
        "plain loop": functools.partial(plain_loop, dynamo=False),
    }
    bare, probing, plain = total_seconds(sides, rounds=10)
    print(f"  check takes {bare / plain:.2f} times the plain loop's time with probe=False")
    print(f"  check takes {probing / plain:.2f} times the plain loop's time with probes")


def polygraphy() -> None:
    from polygraphy.backend.onnxrt import OnnxrtRunner, SessionFromOnnx
    from polygraphy.comparator import Comparator, CompareFunc
    from polygraphy.logger import G_LOGGER

    G_LOGGER.module_severity = G_LOGGER.ERROR
    print("a transformer encoder of 4 layers against its optimized copy: medians of 9, in turns")
    layer = torch.nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True)
    model, x = torch.nn.TransformerEncoder(layer, 4).eval(), torch.randn(4, 128, 256)
    with tempfile.TemporaryDirectory() as folder:
        files = [f"{folder}/{name}.onnx" for name in ("plain", "optimized")]
        for file, optimize in zip(files, (False, True), strict=True):
            options = {"optimize": optimize, "external_data": False, "verbose": False}
            torch.onnx.export(model, (x,), file, input_names=["x"], **options)
        inputs = {"x": x.numpy()}

        def theirs() -> bool:
            runners = [OnnxrtRunner(SessionFromOnnx(file, providers=["cpu"])) for file in files]
            runs = Comparator.run(runners, data_loader=[inputs])
            simple = CompareFunc.simple(**TOLERANCE)
            return bool(Comparator.compare_accuracy(runs, compare_func=simple))

        def seconds(side: Callable[[], bool]) -> float:
            start = time.perf_counter()
            assert side()
            return time.perf_counter() - start

        sides = {
            "Polygraphy": theirs,
            "compare": lambda: oc.compare(*files, inputs, probe=False).ok,
        }
        rounds = [list(map(seconds, sides.values())) for _ in range(9)]
    medians = list(map(statistics.median, zip(*rounds, strict=True)))
    for label, median in zip(sides, medians, strict=True):
        print(f"  {label:24} {median * 1000:7.0f} ms  {median / medians[0]:.2f}")


def memory() -> None:
    print("resident memory of the worker, with two dynamo checks to each of torchscript")
    checks = zip(
        itertools.cycle(small_models()), itertools.cycle(["dynamo", "dynamo", "torchscript"])
    )
    resident = []
    for total, count in ((200, 200), (2000, 1800)):
        for (model, x), exporter in itertools.islice(checks, count):
            oc.run_model_test(model, x, exporter=exporter, isolate=True)
        resident.append(max(child.memory_info().rss for child in psutil.Process().children(True)))
        print(f"  after {total} checks: {resident[-1] / 2**20:.0f} MiB")
    print(f"  it grew by {resident[1] / resident[0] - 1:.1%}")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (dynamo, torchscript, polygraphy, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="|".join(parts))
    for name in parser.parse_args().parts or parts:
        parts[name]()
