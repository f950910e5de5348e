import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import broken
import psutil
import pytest
import torch
from torch import nn, randn

import onnxconform as oc


def isolated(model=torch.relu, **options):
    return oc.check(model, randn(3), **{"exporter": "torchscript", "isolate": True} | options)


@pytest.mark.parametrize(
    ("options", "stage", "blame"),
    [
        ({"exporter": broken.segfault}, "the export by broken:segfault", "exporter"),
        ({"passes": [broken.segfault]}, "the pass broken:segfault", "optimizer"),
        ({"backend": lambda request: broken.segfault}, "the run by", "runtime"),
    ],
)
def test_a_crash_names_its_signal_and_stage(options, stage, blame):
    result = isolated(**options)
    assert (result.verdict, result.blame) == ("crash", blame)
    assert f"killed by SIGSEGV during {stage}" in result.message


def test_a_crash_in_the_checker():
    def sabotage(model):
        import onnx

        onnx.checker.check_model = lambda *args, **kwargs: os.abort()
        return model

    result = isolated(passes=[sabotage])
    assert (result.verdict, result.blame) == ("crash", "unknown")
    assert "SIGABRT during onnx.checker" in result.message


def test_a_hang_is_a_timeout_and_the_next_check_runs():
    result = isolated(passes=[broken.hang], timeout=3, isolate=False)
    assert (result.verdict, result.blame) == ("timeout", "optimizer")
    assert "no answer after 3 s during the pass broken:hang" in result.message
    assert isolated().ok


def test_a_crash_in_the_diagnosis_keeps_the_verdict():
    def backend(request):
        if not request.optimize:
            broken.segfault()
        return lambda feeds: [value * 3 for value in feeds.values()]

    result = isolated(backend=backend)
    assert (result.verdict, result.blame) == ("mismatch", "unknown")
    assert "the diagnosis was cut short" in result.notes[0]


def test_lambdas_and_local_classes_travel():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(3, 2)
            self.head = lambda x: self.linear(x).relu()

        def forward(self, x):
            print("not part of the protocol")
            return self.head(x)

    result = isolated(Model())
    assert result.ok
    assert oc.graph.operators(result.model)[-1] == "Relu"


def test_operators_travel_by_name():
    aten, add = torch.ops.aten, torch.ops.aten.add.Tensor
    assert isolated(lambda x: add(aten.neg(x), torch.ops.aten.relu(x))).ok


def test_usage_errors_come_back_as_such():
    with pytest.raises(oc.UsageError, match="the model itself raises"):
        isolated(nn.Linear(9, 2))
    lock = threading.Lock()
    with pytest.raises(oc.UsageError, match=r"cannot send .* pass isolate=False"):
        isolated(lambda x: x + lock.locked())


HANGING_PROGRAM = """
import pathlib, subprocess, sys, tempfile, time, torch, onnxconform as oc

def exporter(request):
    tempfile.mkstemp()
    subprocess.Popen([sys.executable, "-c", "import time; time.sleep(3600)"])
    pathlib.Path(started).touch()
    time.sleep(3600)

started = sys.argv[1]
oc.check(torch.relu, torch.ones(1), exporter=exporter, isolate=True)
"""


def wait_for(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize("stop", ["SIGINT", "SIGKILL"])
def test_nothing_is_left_behind(tmp_path, stop):
    scratch, started = tmp_path / "scratch", tmp_path / "started"
    scratch.mkdir()
    parent = subprocess.Popen(
        [sys.executable, "-c", HANGING_PROGRAM, started],
        env=os.environ | {"TMPDIR": str(scratch)},
        stderr=subprocess.DEVNULL,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    wait_for(started.exists)
    descendants = psutil.Process(parent.pid).children(recursive=True)
    assert sum("time.sleep" in process.cmdline()[-1] for process in descendants) == 1
    parent.send_signal(getattr(signal, stop))
    parent.wait()
    wait_for(lambda: all(map(has_ended, descendants)))
    assert list(Path(scratch).iterdir()) == []


def test_a_crash_that_an_earlier_check_caused_is_blamed_on_nobody():
    def poisoning(model):
        sys.poisoned = True
        return model

    def innocent(model):
        return broken.segfault(model) if hasattr(sys, "poisoned") else model

    options = {"exporter": "torchscript", "isolate": True}
    assert oc.check(torch.tanh, torch.ones(2), passes=poisoning, **options).ok
    result = oc.check(torch.tanh, torch.ones(2), passes=innocent, **options)
    assert (result.verdict, result.blame) == ("crash", "unknown")
    assert result.evidence == ("again, in a fresh process: right",)
