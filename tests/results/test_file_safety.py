"""No command costs the user a file, and none reads without a limit."""

import codecs
import contextlib
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import portalocker
import pytest
from runs import record, write

from onnxconform.baselines.entries import Baseline
from onnxconform.baselines.recording import record_baseline
from onnxconform.bundles.writing import Bundler
from onnxconform.cli import main
from onnxconform.core.errors import UsageError
from onnxconform.core.limits import LARGEST_TEXT
from onnxconform.core.result import Result
from onnxconform.core.verdicts import Blame, Verdict
from onnxconform.execution.task import RunPolicy
from onnxconform.results.journal import ResultsWriter
from onnxconform.results.merged import MergedResults
from onnxconform.testdata.folders import read_meta

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs /dev")


@pytest.fixture
def results(tmp_path):
    return Path(write(tmp_path / "results.jsonl", record("a"), record("b")))


def test_the_file_itself_is_not_locked_for_windows_would_keep_out_its_readers(results):
    with contextlib.closing(ResultsWriter(results, "pytest", resume=True)):
        with results.open("rb") as file:
            portalocker.lock(file, portalocker.LOCK_EX | portalocker.LOCK_NB)
        with pytest.raises(UsageError, match="another run is writing"):
            ResultsWriter(results, "pytest")
    assert [file.name for file in results.parent.iterdir()] == [results.name]


@pytest.mark.usefixtures("links")
@pytest.mark.parametrize("resume", [False, True])
def test_a_second_run_is_refused_the_file_of_a_first(results, resume):
    first, before = ResultsWriter(results, "pytest", resume=True), results.read_bytes()
    (link := results.with_name("link")).symlink_to(results)
    with pytest.raises(UsageError, match="another run is writing"):
        ResultsWriter(link, "pytest", resume=resume)
    assert results.read_bytes() == before
    first.close()
    ResultsWriter(link, "pytest", resume=resume).close()


def test_runs_that_record_at_once_lose_nothing(tmp_path):
    def run(number):
        record_baseline(tmp_path / "known.toml", [record(f"case{number}", "mismatch")], ())

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(run, range(16)))
    assert len(Baseline.read(tmp_path / "known.toml").entries) == 16
    assert [file.name for file in tmp_path.iterdir()] == ["known.toml"]


def test_bundles_that_are_written_at_once_each_get_a_folder(tmp_path):
    def run(number):
        result = Result(Verdict.CRASH, Blame.EXPORTER, str(number))
        return Bundler()(result, None, RunPolicy(artifacts=tmp_path)).bundle

    with ThreadPoolExecutor(8) as pool:
        folders = list(pool.map(run, range(16)))
    assert [read_meta(folder)["message"] for folder in folders] == list(map(str, range(16)))


@pytest.mark.parametrize("flag", ["--markdown", "--html"])
def test_a_report_replaces_only_a_report_of_its_kind(results, capsys, flag):
    own, other = results.with_name("own"), results.with_name("other")
    other_flag = "--html" if flag == "--markdown" else "--markdown"
    for _ in range(2):
        assert main(["report", str(results), flag, str(own), other_flag, str(other)]) == 0
    foreign = [b"format = 1\n", b"# ONNX conformance\nMy notes", b"<!doctype html><p>", b"\xff"]
    for content in (*foreign, other.read_bytes(), codecs.BOM_UTF8 + results.read_bytes()):
        own.write_bytes(content)
        assert main(["report", str(results), flag, str(own)]) == 2
        assert "left as it is" in capsys.readouterr().err
        assert own.read_bytes() == content


def test_results_replace_only_results(tmp_path):
    (file := tmp_path / "mine.json").write_text('{"format": "png"}')
    with pytest.raises(UsageError, match="is not a results file"):
        ResultsWriter(file, "pytest")
    assert file.read_text() == '{"format": "png"}'


@on_linux
@pytest.mark.parametrize(
    "ending",
    ["/dev/stdout >> log", "/dev/stderr 2>> log", "/dev/fd/3 3>> log", '"$GITHUB_STEP_SUMMARY"'],
)
def test_a_report_is_added_to_a_stream(results, ending):
    (log := results.with_name("log")).write_text("earlier\n")
    command = f'"$0" -m onnxconform report results.jsonl --markdown {ending}'
    summary = {"GITHUB_STEP_SUMMARY": str(log)} if "GITHUB" in ending else {}
    shell = ["sh", "-c", command, sys.executable]
    subprocess.run(shell, cwd=log.parent, env=os.environ | summary, check=True)
    assert log.read_text().startswith("earlier\n# ONNX conformance\n")


@pytest.mark.parametrize("between", [b"", codecs.BOM_UTF8, b'{"case": "cut o'])
def test_joined_files_merge(tmp_path, between):
    shards = [write(tmp_path / f"{n}", record(f"case{n}"), shard=(n, 3)) for n in (1, 2)]
    (joined := tmp_path / "all").write_bytes(between.join(Path(x).read_bytes() for x in shards))
    run = MergedResults.read([joined])
    assert [each.case for each in run.records] == ["case1", "case2"]
    assert "shard 3/3 is missing" in run.gaps[-1]
    assert ("is cut off" in run.gaps[0]) == (b"cut" in between)
    with pytest.raises(UsageError, match="holds several runs"):
        ResultsWriter(joined, "pytest", resume=True)


@on_linux
def test_a_full_disk_gets_one_line(results, capsys):
    assert main(["report", str(results), "--html", "/dev/full"]) == 2
    assert main(["run", "-k", "TestNodes::test_log", "--results", "/dev/full", "-n1"]) == 2
    out, err = capsys.readouterr()
    assert "cannot write /dev/full: No space left on device" in err
    assert "cannot write results to /dev/full: No space left on device" in out + err
    assert "Traceback" not in out + err


def test_a_huge_line_or_file_is_refused(results):
    with results.open("r+b") as file:
        file.truncate(8 * LARGEST_TEXT)
    with pytest.raises(UsageError, match="line 4: it is over the limit of 64 MiB"):
        MergedResults.read([results])
    with pytest.raises(UsageError, match="over the limit of 64 MiB"):
        Baseline.read(results)


def test_a_huge_message_is_cut_so_that_its_line_can_be_read(tmp_path):
    file = write(tmp_path / "r", record("a", "crash", message="\U0001f600" * (LARGEST_TEXT // 8)))
    assert MergedResults.read([Path(file)]).records[0].message.endswith(" ...")


@pytest.mark.parametrize(
    "text",
    [
        "known = " + "[" * 100_000,
        "known = " + "{a = " * 100_000,
        "a." * 100_000 + "a = 1",
        "[" + "'a' . " * 100_000 + "a]",
    ],
    ids=["arrays", "tables", "key", "header"],
)
def test_a_deeply_nested_baseline_is_refused(text):
    with pytest.raises(UsageError, match="nested more than 100 levels"):
        Baseline.parse(f"format = 1\n{text}", Path("known.toml"))


@pytest.mark.parametrize("name", ["meta.json", "index.json"])
def test_deeply_nested_json_is_refused(tmp_path, capsys, name):
    (tmp_path / name).write_text("[" * 100_000 + json.dumps(1))
    command = ["replay", str(tmp_path)] if name == "meta.json" else ["run", f"--corpus={tmp_path}"]
    assert main(command) == 2
    assert "nested more than 100 levels" in capsys.readouterr().err
