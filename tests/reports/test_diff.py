import dataclasses
import json
import math

import pytest
from runs import MARKUP, record, write

from onnxconform.cli import main
from onnxconform.core.accuracy import Metrics
from onnxconform.core.result import Coverage
from onnxconform.results.measurements import Measurement
from onnxconform.results.records import Record


def diff(capsys, *arguments):
    status = main(["diff", *arguments])
    return status, "".join(capsys.readouterr())


@pytest.mark.parametrize(
    ("old", "new", "heading"),
    [
        ("pass", "pass", "No result differs"),
        ("pass", "unsupported", "Regressions (1)"),
        ("unsupported", "mismatch", "Regressions (1)"),
        ("mismatch", "pass", "Fixes (1)"),
        ("mismatch", "unsupported", "Changed failures (1)"),
        ("crash", "crash", "No result differs"),
        ("pass", None, "Vanished or now skipped (1)"),
        ("mismatch", "skipped", "Vanished or now skipped (1)"),
        (None, "crash", "Failures that had not been checked (1)"),
        ("skipped", "pass", "No result differs"),
    ],
)
def test_each_change_has_its_heading(tmp_path, capsys, old, new, heading):
    files = [
        write(tmp_path / name, record("same"), *([record("case", verdict)] if verdict else []))
        for name, verdict in (("old", old), ("new", new))
    ]
    status, out = diff(capsys, *files)
    assert out.startswith(heading)
    assert status == heading.startswith("Regressions")


@pytest.mark.parametrize(
    ("message", "changed"), [("KeyError: node_7 at /tmp/b/x.py", False), ("TypeError: no", True)]
)
def test_a_failure_changes_with_its_error_and_not_with_its_numbers(
    tmp_path, capsys, message, changed
):
    old = write(tmp_path / "old", record("a", "export_error", message="KeyError: node_3 at /tmp/a"))
    new = write(tmp_path / "new", record("a", "export_error", message=message))
    assert ("Changed failures" in diff(capsys, old, new)[1]) == changed


def test_like_changes_are_one_entry_and_stay_text(tmp_path, capsys):
    old = write(tmp_path / "old", *(record("a", opset=n) for n in (17, 18, 19)))
    new = [record("a", "mismatch", opset=n, message=MARKUP) for n in (17, 18, 19)]
    _, out = diff(capsys, old, write(tmp_path / "new", *new))
    assert "  a: pass -> mismatch on dynamo-opset17-19\n" in out
    assert "[bold red]rich[/]" in out
    assert "\x1b" not in out


def test_two_exporters_of_one_run_at_the_opsets_they_share(tmp_path, capsys):
    run = write(
        tmp_path / "r",
        *(record(case, exporter="torchscript", opset=n) for case in "ab" for n in (9, 20)),
        record("a", "unsupported"),
        record("b"),
    )
    status, out = diff(capsys, run, "--from", "torchscript", "--to", "dynamo")
    assert status == 1
    assert out.splitlines()[:2] == ["Regressions (1)", "  a: pass -> unsupported on dynamo-opset20"]
    assert "Vanished" not in out
    assert diff(capsys, run, "--from", "dynamo", "--to", "torchscript")[0] == 0
    assert "did you mean 'dynamo'" in diff(capsys, run, "--from=torchscript", "--to=dinamo")[1]
    assert diff(capsys, run)[0] == 2


def test_runs_with_nothing_in_common_are_not_called_equal(tmp_path, capsys):
    old, new = write(tmp_path / "old", record("a")), write(tmp_path / "new", record("a", opset=18))
    assert diff(capsys, old, new)[0] == 2


@pytest.mark.parametrize(
    ("field", "value", "names"),
    [
        ("passes", ("mine:slim",), ("none", "mine:slim")),
        ("backend", "openvino", ("onnxruntime", "openvino")),
        ("provider", "openvino", ("cpu", "openvino")),
        ("initializers", "inputs", ("dynamo-opset20", "dynamo-opset20-inputs")),
    ],
)
def test_across_passes_backends_providers_and_whole_targets(tmp_path, capsys, field, value, names):
    plain = [record("a"), record("b")]
    target = dataclasses.replace(plain[0].target, **{field: value})
    other = [dataclasses.replace(r, target=target) for r in (record("a", "crash"), record("b"))]
    expected = f"Regressions (1)\n  a: pass -> crash on {target}\n"
    both = write(tmp_path / "both", *plain, *other)
    status, out = diff(capsys, both, "--from", names[0], "--to", names[1])
    assert (status, out[: len(expected)]) == (1, expected)
    if field != "initializers":
        files = write(tmp_path / "old", *plain), write(tmp_path / "new", *other)
        assert diff(capsys, *files) == (status, out)


def measured(*checks, case="a", verdict="pass"):
    """Each check is the metrics of one output."""
    coverage = Coverage(3, {"n": (1, 2)}, ("model.py:3",), worst_error=math.inf)
    kept = tuple(Measurement({"out": Metrics(*each)}, coverage) for each in checks)
    return record(case, verdict, checks=kept)


INT8, BROKEN = (0.1, 0.99, 30.0, 1.0), (math.inf, math.nan, -math.inf, None)


@pytest.mark.parametrize(
    ("old", "new", "line"),
    [
        ((0.0, 1.0, math.inf, 1.0), (1e-7, 1.0, 135.0, 1.0), None),
        (INT8, (0.101, 0.99, 29.95, 1.0), None),
        (BROKEN, BROKEN, None),
        (INT8, (0.1, 0.98, 27.0, 1.0), "sqnr_db 30 -> 27, cosine 0.99 -> 0.98"),
        (INT8, (0.1, 0.99, 30.0, 0.9), "top1 1 -> 0.9"),
        (INT8, (0.2, 0.99, 30.0, 1.0), "max_abs 0.1 -> 0.2"),
        (
            INT8,
            BROKEN,
            "sqnr_db 30 -> -inf, cosine 0.99 -> nan, top1 1 -> none, max_abs 0.1 -> inf",
        ),
    ],
)
def test_accuracy_that_has_moved_beyond_noise_is_shown(tmp_path, capsys, old, new, line):
    files = write(tmp_path / "old", measured(old)), write(tmp_path / "new", measured(new))
    moved = f"Accuracy has moved (1)\n  a on dynamo-opset20\n      out: {line}\n"
    assert diff(capsys, *files) == (0, moved if line else "No result differs.\n")


def test_the_largest_loss_comes_first_and_names_its_check(tmp_path, capsys):
    old = write(tmp_path / "old", measured(INT8), measured(INT8, INT8, case="b"))
    better, worse = (0.1, 0.99, 50.0, 1.0), (0.1, 0.99, 20.0, 1.0)
    new = write(tmp_path / "new", measured(better), measured(INT8, worse, case="b"))
    assert diff(capsys, old, new)[1].splitlines()[1:] == [
        "  b on dynamo-opset20",
        "      check 2, out: sqnr_db 30 -> 20",
        "  a on dynamo-opset20",
        "      out: sqnr_db 30 -> 50",
    ]


def test_a_result_without_metrics_has_not_moved(tmp_path, capsys):
    old, new = write(tmp_path / "old", record("a")), write(tmp_path / "new", measured(INT8))
    assert diff(capsys, old, new) == (0, "No result differs.\n")


def test_measurements_are_strict_json_and_are_read_back():
    kept = measured(INT8, BROKEN)
    line = json.loads(json.dumps(kept.to_json(), allow_nan=False))
    line["checks"][0]["coverage"]["from_a_later_release"] = 1
    assert repr(Record.from_json(line).checks) == repr(kept.checks)
