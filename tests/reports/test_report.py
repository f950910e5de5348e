import subprocess
import sys
from html.parser import HTMLParser

import pytest
from markdown_it import MarkdownIt
from runs import MARKUP, record, write

from onnxconform.cli import main

A, B = record("TestA::test_a"), record("TestA::test_b", "mismatch", known=True)


def report(capsys, *arguments):
    status = main(["report", *map(str, arguments)])
    return status, *capsys.readouterr()


def test_files_and_folders_merge_and_a_new_failure_sets_the_status(tmp_path, capsys):
    write(tmp_path / "shards" / "1" / "r.jsonl", A, shard=(1, 2))
    write(tmp_path / "shards" / "2" / "r.jsonl", B, shard=(2, 2))
    status, out, _ = report(capsys, tmp_path / "shards")
    assert status == 0
    assert "2 results: 1 passed, 0 new failures, 1 known failures, 0 skipped" in out
    assert "warning" not in out
    later = write(tmp_path / "later.jsonl", record(A.case, "crash"))
    status, out, _ = report(capsys, tmp_path / "shards", later)
    assert status == 1
    assert "1 crash" in out
    assert "1 results were given two verdicts" in out


def test_a_missing_shard_is_not_made_up_for_by_another_runs(tmp_path, capsys):
    write(tmp_path / "a.jsonl", A, shard=(1, 2), selection="opset 17")
    write(tmp_path / "b.jsonl", B, shard=(2, 2), selection="opset 18")
    status, out, _ = report(capsys, tmp_path)
    assert status == 1
    assert "shard 2/2 is missing from the run of" in out
    assert "shard 1/2 is missing from the run of" in out


def test_a_file_cut_off_anywhere_reports_what_is_whole(tmp_path, capsys):
    whole = tmp_path / "whole.jsonl"
    write(whole, A, record("TestA::test_\N{SNOWMAN}"))
    content = whole.read_bytes()
    last_line = content.rindex(b"\n", 0, -1) + 1
    for length in range(last_line, len(content) - 1, 7):
        whole.write_bytes(content[:length])
        status, out, _ = report(capsys, whole)
        assert status == 1
        assert "1 results: 1 passed" in out
        assert "has 1 of 2 results: the run was cut short" in out
        assert ("cut off in its last line" in out) == (length > last_line)


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (b"", "it is empty"),
        (b"\xff\x00\x08onnx", "not a results file"),
        (b"format = 1\n", "not a results file"),
        (b"[1]\n", "not a results file"),
        (b"[" * 100_000, "not a results file"),
        (b'{"format": 1}\n', "not a results file"),
        (b'{"format": 2, "versions": {}}\n', "upgrade"),
        (b'{"format": 1, "versions": {}, "plan": 3}\n', "the plan is damaged"),
        (b'{"format": 1, "versions": {}}\n{"case": 1}\n', "line 2: not a result"),
        (b'{"format": 1, "versions": {}}\nnull\n', "line 2: not a result"),
        (None, "cannot read"),
    ],
    ids=lambda value: str(value)[:30],
)
@pytest.mark.parametrize("command", ["report", "diff"])
def test_anything_else_gets_one_line(tmp_path, capsys, command, content, problem):
    path = tmp_path / "r.jsonl"
    if content is not None:
        path.write_bytes(content)
    assert main([command, str(path), str(path)]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert problem in line
    assert str(path) in line


def test_a_results_file_is_never_written_over(tmp_path, capsys):
    first, second = write(tmp_path / "1.jsonl", A), write(tmp_path / "2.jsonl", B)
    assert report(capsys, "--html", first, second)[0] == 2
    assert report(capsys, first)[0] == 0


def test_names_and_messages_stay_text(tmp_path, capsys):
    hostile = record(f"{MARKUP}::test", "mismatch", exporter=MARKUP, message=MARKUP)
    _, out, _ = report(capsys, write(tmp_path / "r", hostile), "--markdown", tmp_path / "r.md")
    assert "red]rich[/]" in out
    assert not {"\x1b", "\x07"} & set(out)

    class Reader(HTMLParser):
        tags, code = set(), []

        def handle_starttag(self, tag, attributes):
            self.tags.add(tag)

        def handle_data(self, text):
            self.code += [text] if self.lasttag == "code" and "someone" in text else []

    reader = Reader()
    reader.feed(MarkdownIt().enable("table").render((tmp_path / "r.md").read_text()))
    own = {
        "h1",
        "h2",
        "p",
        "table",
        "thead",
        "tbody",
        "tr",
        "th",
        "td",
        "ul",
        "li",
        "code",
        "strong",
    }
    assert reader.tags <= own
    assert len(reader.code) == 4
    assert all(text.startswith(MARKUP[:-6]) for text in reader.code)


def test_a_summary_of_many_failures_fits_a_ci_page(tmp_path, capsys):
    failures = (record(f"TestA::test_{n}", "mismatch", message="x" * 5000) for n in range(2000))
    report(capsys, write(tmp_path / "r", *failures), "--markdown", tmp_path / "r.md")
    summary = (tmp_path / "r.md").read_text()
    assert len(summary) < 50_000
    assert "And 1,950 more" in summary


def test_the_scoreboard_files_each_operator_under_its_worst(tmp_path, capsys):
    samples = {
        "add": ("pass", "skipped"),
        "interpolate.nearest-exact": ("pass", "crash", "mismatch"),
        "lgamma": ("pass", "unsupported"),
    }
    records = [
        record(f"TestSweep::test_operator[{name}-float32-{number}]", verdict)
        for name, verdicts in samples.items()
        for number, verdict in enumerate(verdicts)
    ]
    report(capsys, write(tmp_path / "r", *records), "--markdown", tmp_path / "r.md")
    assert "| `dynamo-opset20` | 1 | 1 | 0 | 0 | 1 | 0 |" in (tmp_path / "r.md").read_text()


def test_reports_need_no_torch(tmp_path):
    code = "import sys; sys.modules['torch'] = None; import onnxconform.__main__"
    arguments = ["report", write(tmp_path / "r", A), "--html", tmp_path / "r.html"]
    subprocess.run([sys.executable, "-c", code, *arguments], check=True)
    assert "TestA::test_a" in (tmp_path / "r.html").read_text("utf-8")
