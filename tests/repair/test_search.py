"""The rules that hold whichever remedies are tried."""

import contextlib
import io
import os
import sys
import threading
import time

import broken
import pytest
import torch
from commands import python
from plain_runs import assert_mended
from torch import nn, rand, randn, tensor

import onnxconform as oc
from onnxconform.repair.rewrites.table import REWRITES

TRACED = {"exporter": "torchscript"}
NEGATIVE = tensor([-7, 8])


def sampling(x):
    return x[None].multinomial(50, True)


def halved(x):
    return x // 2


def test_a_right_export_costs_one_check():
    requests = []

    def exporter(request):
        requests.append(request)
        return broken.sound(request)

    result = oc.fix(torch.tanh, rand(3), exporter=exporter)
    assert (result.ok, result.fixes, len(requests)) == (True, (), 1)
    assert type(result) is oc.Result


def test_a_report_points_to_fix_only_where_that_applies():
    failure = oc.check(halved, NEGATIVE, **TRACED)
    of_a_file = oc.verify(failure.model, halved, NEGATIVE)
    of_the_model = oc.check(sampling, rand(3), **TRACED)
    assert ["oc.fix" in str(x) for x in (failure, of_a_file, of_the_model)] == [True, False, False]


def test_one_failure_gives_way_to_the_next():
    def model(x, mask):
        angle = torch.atan2(x.relu(), x)
        steps = x // 0.5
        return angle + steps if mask.all() else (angle + steps) * mask

    args = -rand(4) - 1, torch.ones(4, dtype=torch.bool)
    result = assert_mended(model, args, "floordiv", "atan2", "input that failed", **TRACED)
    assert all(fix.summary in str(result) for fix in result.fixes)


def test_a_fix_that_a_later_one_makes_needless_is_dropped():
    def model(x, mask):
        return x // 2 if mask.all() else (x / 2).floor().long() * mask

    args = NEGATIVE, tensor([True, True])
    assert not oc.fix(model, args, remedies="example", **TRACED), "a rewrite must come first"
    assert_mended(model, args, "the input that failed", **TRACED)


def test_an_attempt_must_pass_the_input_on_which_an_earlier_one_failed(tmp_path):
    # The function gives the input that shows the fault to the first check alone.
    def probe(rng):
        is_first = not (tmp_path / "drawn").exists()
        (tmp_path / "drawn").touch()
        return -torch.ones(3) if is_first else torch.ones(3)

    def model(x):
        return x + 1 if x.sum() > 0 else x

    result = oc.fix(model, rand(3), probe=probe, remedies=["settings"], **TRACED)
    assert result.verdict == "mismatch"
    assert any("no_grad" in line for line in result.tried)
    assert oc.check(model, rand(3), probe=probe, **TRACED), "by now, the probe shows nothing"


def test_what_no_remedy_mends_names_the_line_that_is_left():
    def model(x):
        half = x // 2
        return half + 1 if x.sum() > 0 else half - 1

    result = oc.fix(model, NEGATIVE, **TRACED)
    assert (result.verdict, result.fixes) == ("mismatch", ())
    assert "if x.sum() > 0" in result.location
    assert "remains after: rewrite floordiv" in result.notes[0]
    assert f"test_search.py:{model.__code__.co_firstlineno + 2} needs a change" in result.advice[0]
    assert any("dynamo" in line and "export_error" in line for line in result.tried)
    assert "tried:" in str(result)
    assert "oc.fix" not in str(result)
    assert len(str(result)) <= 2000


def test_nothing_is_tried_on_a_model_that_is_at_fault_itself():
    result = oc.fix(sampling, rand(3), **TRACED)
    assert (result.blame, result.tried) == ("model", ())


@pytest.mark.parametrize(
    ("remedies", "summary"), [(None, "rewrite"), ("exporter", "dynamo"), (["rewrite"], "rewrite")]
)
def test_remedies_limits_the_kinds(remedies, summary):
    assert summary in oc.fix(halved, NEGATIVE, remedies=remedies, **TRACED).fixes[0].summary


def test_no_remedies_is_a_check():
    result = oc.fix(halved, NEGATIVE, remedies=[], **TRACED)
    assert (result.verdict, result.tried) == ("mismatch", ())


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"remedies": ["rewrites"]}, "did you mean 'rewrite'"),
        ({"remedies": 3}, "remedies must be a list"),
        ({"opset": 17}, "unknown option"),
        ({"test_with_inputs": iter([])}, "is empty"),
    ],
)
def test_mistakes(options, words):
    with pytest.raises(oc.UsageError, match=words):
        oc.fix(halved, NEGATIVE, **options)


@pytest.mark.parametrize("ending", [os.abort, lambda: time.sleep(600)], ids=["crash", "hang"])
def test_a_remedy_that_dies_is_one_failed_attempt(ending, tmp_path):
    def model(x):
        if torch.jit.is_tracing() and torch.overrides.has_torch_function([x]):  # Under a rewrite.
            (tmp_path / "reached").touch()
            ending()
        return x // 2

    limit = {} if ending is os.abort else {"timeout": 10}
    result = oc.fix(model, NEGATIVE, **TRACED, **limit)
    assert (tmp_path / "reached").exists()
    assert "dynamo" in result.fixes[0].summary


def test_a_model_that_cannot_be_sent_is_mended_here():
    lock = threading.Lock()

    def model(x):
        with lock:
            return x // 2

    result = oc.fix(model, NEGATIVE, **TRACED)
    assert result.fixes
    assert "the attempts ran in this process" in str(result)


AT_THE_TOP = """
import torch, onnxconform as oc

def halved(x):
    return x // 2

print(oc.{}(halved, torch.tensor([-7]), exporter="torchscript", isolate=True))
with open("ends", "a") as file:
    file.write("x")
"""


def test_a_module_that_starts_a_worker_as_it_is_imported(tmp_path):
    (tmp_path / "export.py").write_text(AT_THE_TOP.format("fix").replace(", isolate=True", ""))
    (tmp_path / "checked.py").write_text(AT_THE_TOP.format("check"))
    (tmp_path / "main.py").write_text("import sys; sys.path.insert(0, '.'); import export, checked")
    done = python(tmp_path / "main.py", cwd=tmp_path)
    assert "rewrite floordiv" in done.stdout
    assert "cannot rebuild the model" in done.stderr
    assert all("starts a check on import" in text for text in (done.stdout, done.stderr))
    assert (tmp_path / "ends").read_text() == "x"


@pytest.mark.parametrize("mishap", ["none", "unsendable", "search raises", "other examples raise"])
def test_a_wrong_rewrite_is_no_fix_whatever_else_goes_wrong(mishap, monkeypatch):
    monkeypatch.setitem(REWRITES, "__floordiv__", lambda x, y: x * 0 - 4)
    if mishap == "search raises":
        monkeypatch.setattr("onnxconform.repair.attempts.rewritable_at", None)
    lock = threading.Lock() if mishap == "unsendable" else contextlib.nullcontext()

    def model(x):
        assert mishap != "other examples raise" or x.shape[0] == 2
        with lock:
            return x // 2

    options = {"remedies": ["rewrite", "example"], "dynamic_axes": {"x": [0]}, **TRACED}
    # The patches are of this process alone.
    result = oc.fix(model, NEGATIVE, isolate=None if mishap == "unsendable" else False, **options)
    assert (result.verdict, result.fixes) == ("mismatch", ())
    words = {"unsendable": "in this process", "search raises": "a rewrite failed"}
    words |= {"none": "rewrite floordiv", "other examples raise": "skipped"}
    assert words[mishap] in "".join([*result.notes, *result.tried])


def test_data_that_can_be_read_once_serves_every_attempt():
    batches = (x for x in [NEGATIVE])
    result = oc.fix(halved, tensor([1, 2]), test_with_inputs=batches, probe=False, **TRACED)
    assert result.fixes
    assert result.coverage.inputs == 2


def test_the_model_is_left_as_it_was():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1d(3)

        def forward(self, x):
            return self.norm(x) // 0.25

    model = Counting().train()
    assert oc.fix(model, randn(4, 3), isolate=False, **TRACED).fixes
    assert model.training
    assert model.norm.num_batches_tracked == 0
    assert not model._forward_hooks


@pytest.mark.parametrize("is_a_terminal", [True, False])
def test_a_bar_shows_on_a_terminal_alone(is_a_terminal, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", stream := io.StringIO())
    stream.isatty = lambda: is_a_terminal
    assert oc.fix(halved, NEGATIVE, **TRACED)
    assert ("trying to rewrite" in stream.getvalue()) == is_a_terminal
