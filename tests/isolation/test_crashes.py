"""Exporters and backends that die, or damage their process, in awkward ways."""

import errno
import os
import subprocess
import sys
import time
from pathlib import Path

import broken
import cloudpickle
import pytest
import torch
from commands import onnxconform, results_in
from torch import randn

import onnxconform as oc
from onnxconform.core.verdicts import KnownFailure
from onnxconform.isolation.crash_log import crash_log, how_it_died
from onnxconform.isolation.supervisor import WorkerLost

RUST = "thread '<unnamed>' panicked at src/lib.rs:7:5:\nindex out of bounds: the len is 3\n"
CPP = "terminate called after throwing an instance of 'std::out_of_range'\n  what():  no axis 9\n"


def crash(exporter):
    result = oc.check(torch.relu, randn(3), exporter=exporter, timeout=100, diagnose=False)
    assert (result.verdict, result.blame) == ("crash", "exporter")
    return result.message


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("escapes", [False, True])
def test_a_child_that_outlives_its_crashed_parent(escapes):
    def export(request):
        if not os.fork():
            if escapes:
                os.setsid()
            time.sleep(20 if escapes else 3600)
            os._exit(0)
        broken.segfault()

    assert "SIGSEGV" in crash(export)


@pytest.mark.parametrize("panic", [RUST, CPP], ids=["rust", "c++"])
def test_the_message_of_a_panic_is_kept(panic):
    def export(request):
        frames = "".join(f"  {n}: frame\n" for n in range(80))
        print("noise " * 500_000, "\n" + panic + frames, file=sys.stderr, flush=True)
        os.abort()

    message = crash(export)
    assert panic in message
    assert "79: frame" in message
    assert len(message) < 2000


def test_the_fault_handler_of_windows(tmp_path):
    report = "Windows fatal exception: access violation\r\n\r\nCurrent thread 0x1:\r\n"
    frames = "".join(f'  File "{name}.py", line 1 in f\r\n' for name in "abcdefghij")
    (log := tmp_path / "log").write_bytes(f"loading\r\n{report}{frames}".encode())
    lines = crash_log(log).splitlines()
    assert lines == ["loading", *(f'  File "{name}.py", line 1 in f' for name in "abc")]


def test_a_backend_that_dies_on_its_first_model(tmp_path):
    backend = f"--backend={broken.__file__}:segfault"
    done = onnxconform("run", backend, "-k", "TestNodes::test_log", "--results=r", cwd=tmp_path)
    assert done.returncode == 1
    assert {(x["verdict"], x["blame"]) for x in results_in(tmp_path / "r").values()} == {
        ("crash", "runtime")
    }


def test_an_exporter_or_a_pass_that_changes_directory(tmp_path, monkeypatch):
    def export(request):
        os.chdir(request.scratch)
        return broken.sound(request)

    def wandering(source, destination):
        os.chdir(Path(source).parent)
        Path(source).rename(destination)

    monkeypatch.chdir(tmp_path)
    passes = [wandering, broken.negate]
    result = oc.check(torch.exp, randn(3), exporter=export, passes=passes, artifacts="bundles")
    assert Path.cwd() == tmp_path
    assert (tmp_path / result.bundle / "model.onnx").exists()


@pytest.mark.parametrize("isolate", [False, True])
@pytest.mark.parametrize("part", ["exporter", "passes", "backend"])
def test_nobody_is_blamed_for_a_full_disk(part, isolate):
    def write(_):
        raise RuntimeError("cannot save") from OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with pytest.raises(oc.UsageError, match="No space left on device; make room there"):
        oc.check(torch.relu, randn(3), **{"exporter": "torchscript", part: write}, isolate=isolate)


def test_an_error_that_only_speaks_of_a_full_disk_is_a_failure():
    def export(request):
        raise RuntimeError(os.strerror(errno.ENOSPC))

    assert oc.check(torch.relu, randn(3), exporter=export).verdict == "export_error"


@pytest.mark.skipif(sys.platform != "linux", reason="it limits the size of files")
def test_but_not_if_no_file_can_be_written():
    def export(request):
        import resource

        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 14, 1 << 14))
        raise RuntimeError("unexpected pos 64 vs 0")

    code = cloudpickle.dumps(lambda: oc.check(torch.relu, torch.ones(3), exporter=export))
    command = [sys.executable, "-c", "import pickle, sys; pickle.load(sys.stdin.buffer)()"]
    done = subprocess.run(command, input=code, capture_output=True)
    assert b"File too large; make room there" in done.stderr


@pytest.mark.parametrize("isolate", [False, True])
@pytest.mark.parametrize(("copies", "depth"), [(1, 5000), (2, 60)], ids=["deep", "wide"])
def test_arguments_beyond_the_limits(isolate, copies, depth):
    nested = randn(1)
    for _ in range(depth):
        nested = [nested] * copies
    with pytest.raises(oc.UsageError, match=r"nested 100 levels at most|more than 100,000 values"):
        oc.check(lambda x: torch.ones(1), (nested,), isolate=isolate)


def test_a_result_that_contains_itself():
    def model(x):
        out = [x]
        out.append(out)
        return out

    with pytest.raises(oc.UsageError, match="nested 100 levels at most"):
        oc.check(model, randn(1))


@pytest.mark.parametrize(
    ("status", "printed", "name"),
    [
        (3221225620, "", "SIGFPE"),
        (0xC0000005, "", "SIGSEGV"),
        (0xC0000409, "", "SIGABRT"),
        (3, "Fatal Python error: Aborted", "SIGABRT"),
    ],
)
def test_a_crash_on_windows_has_the_same_words_and_old_baselines_match(
    tmp_path, status, printed, name
):
    (log := tmp_path / "log").write_text(printed)
    message = WorkerLost(oc.Verdict.CRASH, *how_it_died(status, log)).during("the run")
    for words in (f"was killed by {name}", f"exited with status {status}", "exited with status .+"):
        known = KnownFailure(oc.Verdict.CRASH, f"^the process {words} during the run")
        assert known.matches(oc.Verdict.CRASH, message)
    log.write_text("")
    assert how_it_died(3, log) == ("the process exited with status 3", "")
