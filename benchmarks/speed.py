"""How fast `check` is beside the loops that it replaces, how it scales, and whether it leaks.

    python benchmarks/speed.py [dynamo] [torchscript] [workers] [memory]

Each side runs in a process of its own, on the same models, and is timed after its first call.
"""

from __future__ import annotations

import argparse
import functools
import io
import itertools
import logging
import multiprocessing
import statistics
import subprocess
import sys
import time
import timeit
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


def _timed(side: Side, rounds: int) -> float:
    warnings.simplefilter("ignore")
    logging.disable()
    models = list(small_models())
    side(*models[0])
    seconds = timeit.repeat(
        lambda: [side(*case) for case in models], "gc.enable()", number=1, repeat=rounds
    )
    return statistics.median(seconds) / len(models)


def seconds_per_check(label: str, side: Side, rounds: int = 1) -> float:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        seconds = process.submit(_timed, side, rounds).result()
    print(f"  {label:34} {seconds * 1000:7.1f} ms a check")
    return seconds


def dynamo() -> None:
    print(f"dynamo, {len(list(small_models()))} models")
    ours = seconds_per_check("check", oc.run_model_test)
    plain = seconds_per_check("plain loop", functools.partial(plain_loop, dynamo=True))
    own = seconds_per_check("assert_onnx_program", torchs_own)
    print(f"  check is {plain / ours:.1f} times as fast as the plain loop")
    print(f"  check is {own / ours:.1f} times as fast as assert_onnx_program")


def torchscript() -> None:
    print("torchscript, the median of 20 rounds of the same models")
    check = functools.partial(oc.run_model_test, exporter="torchscript")
    bare = seconds_per_check("check, probe=False", functools.partial(check, probe=False), 20)
    probing = seconds_per_check("check", check, 20)
    plain = seconds_per_check("plain loop", functools.partial(plain_loop, dynamo=False), 20)
    print(f"  check takes {bare / plain:.2f} times the plain loop's time with probe=False")
    print(f"  check takes {probing / plain:.2f} times the plain loop's time with probes")


def workers() -> None:
    print("onnxconform run --exporter dynamo -k 'not TestRNN'")
    seconds = []
    for count in (1, 2):
        command = ["run", "--exporter", "dynamo", "-k", "not TestRNN", "-n", str(count)]
        start = time.perf_counter()
        subprocess.run(
            [sys.executable, "-m", "onnxconform", *command], check=True, capture_output=True
        )
        seconds.append(time.perf_counter() - start)
        print(f"  -n {count}: {seconds[-1]:.0f} s")
    print(f"  two workers are {seconds[0] / seconds[1]:.2f} times as fast as one")


def memory() -> None:
    print("resident memory of the worker, with two dynamo checks to each of torchscript")
    checks = zip(
        itertools.cycle(small_models()), itertools.cycle(["dynamo", "dynamo", "torchscript"])
    )
    resident = []
    for total, count in ((200, 200), (2000, 1800)):
        for (model, x), exporter in itertools.islice(checks, count):
            oc.run_model_test(model, x, exporter=exporter, isolate=True)
        resident.append(max(child.memory_info().rss for child in psutil.Process().children()))
        print(f"  after {total} checks: {resident[-1] / 2**20:.0f} MiB")
    print(f"  it grew by {resident[1] / resident[0] - 1:.1%}")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (dynamo, torchscript, workers, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="|".join(parts))
    for name in parser.parse_args().parts or parts:
        parts[name]()
