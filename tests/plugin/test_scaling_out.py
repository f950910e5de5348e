import collections
import contextlib
import json
import os
import socket
import subprocess
import sys
import time

import psutil
import pytest

from onnxconform.cli import main
from onnxconform.results.merged import MergedResults

TS = "--onnx-exporter=torchscript"
TESTS = """
import os, pathlib, time, pytest, torch, onnxconform as oc

@pytest.mark.parametrize("shift", range(9))
def test_roll(conform, shift):
    print(shift, file=open("calls", "a"))
    if shift == 6 and pathlib.Path("hang").exists():
        time.sleep(3600)
    conform(lambda x: x.roll(shift, 0), torch.randn(3), isolate=False)

@oc.min_opset(18)
def test_late(conform): pass

def test_plain(): print("plain", file=open("calls", "a"))
"""


def outcomes(*paths):
    run = MergedResults.read(paths)
    assert run.warnings == []
    return [(r.case, r.target, r.verdict, r.blame, r.message, r.repeat) for r in run.records]


def calls(project):
    found = (project.path / "calls").read_text().split()
    (project.path / "calls").unlink()
    return found


def test_four_shards_merged_equal_the_whole_run(project):
    project.makepyfile(test_mine=TESTS)
    options = (TS, "--onnx-opset=17,18")
    project.runpytest_inprocess(*options, "--onnx-results=whole")
    whole = collections.Counter(calls(project))
    shards = [project.path / f"shard{number}" for number in range(1, 5)]
    for number, path in enumerate(shards, 1):
        project.runpytest_inprocess(*options, f"--onnx-results={path}", f"--onnx-shard={number}/4")
    assert outcomes(*shards) == outcomes(project.path / "whole")
    assert collections.Counter(calls(project)) == whole
    assert [len(MergedResults.read([path]).records) for path in shards] == [5, 5, 5, 5]
    assert MergedResults.read(shards[1:]).gaps == [
        f"shard 1/4 is missing from the run of {shards[1]}"
    ]


def test_the_targets_of_a_case_stay_in_one_shard(project):
    project.makepyfile("def test_a(conform): pass\ndef test_b(conform): pass")
    run = project.runpytest_inprocess(TS, "--onnx-opset=9-12", "--onnx-shard=2/2", "--co", "-q")
    assert [line.count("test_b") for line in run.outlines if "::" in line] == [1] * 4


def test_a_shard_does_not_depend_on_the_order_of_collection(project):
    project.makepyfile(test_mine=TESTS)

    def collected():
        lines = project.runpytest_inprocess("--collect-only", "-q", "--onnx-shard=2/3").outlines
        return {line for line in lines if "::" in line}

    forwards = collected()
    project.makeconftest("def pytest_collection_modifyitems(items): items.reverse()")
    assert collected() == forwards
    assert len(forwards) == 7


@pytest.mark.parametrize("workers", ["-n0", "-n1"])
def test_a_killed_run_loses_nothing_and_is_resumed(project, workers):
    project.makepyfile(test_mine=TESTS)
    results, options = project.path / "r", (TS, "--onnx-results=r", "--onnx-resume")
    (project.path / "hang").touch()
    process = psutil.Popen([sys.executable, "-m", "pytest", *options], stdout=subprocess.DEVNULL)
    try:
        while (
            not (project.path / "calls").exists() or "6" not in (project.path / "calls").read_text()
        ):
            assert process.poll() is None
            time.sleep(0.05)
    finally:
        process.kill()
        process.wait()
    (project.path / "hang").unlink()
    calls(project)
    assert MergedResults.read([results]).gaps == [
        f"{results} has 6 of 10 results: the run was cut short, or tests raised errors of their own"
    ]
    before = results.read_bytes()
    results.write_bytes(before + b'{"case": "test_mi')
    resumed = project.runpytest_inprocess(*options, workers)
    assert calls(project) == ["6", "7", "8", "plain"]
    assert results.read_bytes().startswith(before)
    whole = project.runpytest_inprocess(TS, "--onnx-results=whole")
    assert resumed.parseoutcomes()["failed"] == whole.parseoutcomes()["failed"] > 0
    assert outcomes(results) == outcomes(project.path / "whole")


def test_only_the_same_run_is_resumed(project):
    project.makepyfile(test_mine=TESTS)
    results, options = project.path / "r", (TS, "--onnx-results=r", "--onnx-resume")
    project.runpytest_inprocess(*options, "-k", "late")
    before = results.read_text()
    other = project.runpytest_inprocess(*options)
    assert other.ret == pytest.ExitCode.USAGE_ERROR
    other.stdout.fnmatch_lines(["*other cases, targets or shards*"])
    assert results.read_text() == before
    results.write_text(before.replace('"torch": "', '"torch": "0.', 1))
    project.runpytest_inprocess(*options, "-k", "late").stderr.fnmatch_lines(["*with torch 0.*"])
    results.write_text(before.replace('"torch": "', '"removed": "1", "torch": "', 1))
    project.runpytest_inprocess(*options, "-k", "late").stderr.fnmatch_lines(["*with removed 1*"])


@pytest.mark.parametrize(
    ("option", "problem"),
    [
        *((f"--onnx-shard={written}", "unknown shard") for written in ("0/4", "5/4", "2", "a/b")),
        ("--onnx-resume", "name the results file"),
        ("--onnx-samples=2", "options of the sweep"),
        ("--onnx-sweep --onnx-samples=0", "above 0"),
        ("--onnx-sweep --onnx-dtype=float", "did you mean 'float"),
    ],
)
def test_bad_options(project, option, problem):
    result = project.runpytest_inprocess(*option.split())
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    assert problem in result.stderr.str()


@contextlib.contextmanager
def socket_worker(folder):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    command = [sys.executable, "-u", "-m", "execnet.script.socketserver", address]
    environment = os.environ | {"TMPDIR": str(folder)}
    with subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.PIPE) as server:
        try:
            assert any(b"Entering Accept loop" in line for line in server.stdout)
            yield address
        finally:
            server.kill()


def test_a_remote_worker_gets_the_baseline_and_sends_results_and_bundles(pytester, tmp_path):
    pytester.makefile(
        ".toml",
        known="""
        format = 1
        [[known]]
        cases = "TestIndexing::test_slice[open_stop]"
        passes = ["mine:negate"]
        verdict = "mismatch"
        reason = "It is negated."
        """,
    )
    (tmp_path / "mine.py").write_text(
        "def negate(model):\n"
        "    model.graph.node[-1].output[0], name = 'x0', model.graph.node[-1].output[0]\n"
        "    model.graph.node.add(op_type='Neg', input=['x0'], output=[name])\n"
        "    return model\n"
    )
    pytester.makepyfile(mine=(tmp_path / "mine.py").read_text())
    options = ["--exporter=torchscript", "--pass=mine:negate", "--baseline=known.toml"]
    options += ["--results=r", "--artifacts=out", "-k", "TestIndexing and test_slice and open_st"]
    with socket_worker(tmp_path) as address:
        run = pytester.run(
            sys.executable, "-m", "onnxconform", "run", f"--tx=socket={address}", *options
        )
    run.assert_outcomes(failed=1, xfailed=1)
    [bundle] = (pytester.path / "out").iterdir()
    assert not (tmp_path / "out").exists()
    assert not (tmp_path / "r").exists()
    _, *lines = map(json.loads, (pytester.path / "r").read_text().splitlines())
    [new] = (line for line in lines if not line["known"])
    assert f"\nbundle: {bundle}\n" in new["message"]
    assert f"replay {bundle}" in (bundle / "report.md").read_text()
    assert main(["replay", str(bundle)]) == 1
