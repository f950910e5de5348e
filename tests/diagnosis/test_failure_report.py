"""What a failure's report says, in which order, and what it leaves to the bundle."""

import json
import re

import numpy as np
import pytest
import torch
from lossy import to_int8
from planted import changing, traced
from torch import nn, randn
from torch.nn import functional as F

import onnxconform as oc
from onnxconform.core.result import Result
from onnxconform.verifier.inputs import listed


def test_it_says_what_where_why_and_what_next(tmp_path):
    result = traced(lambda x: x / len(x), randn(3, 9), dynamic_axes={"x": [0]}, artifacts=tmp_path)
    headings = re.findall(r"^(\w+)(?: \(blame: \w+\))?:", str(result), re.MULTILINE)
    assert headings == ["mismatch", "location", "evidence", "bundle", "next"]
    assert "narrow the check" in str(result).splitlines()[-1]


@pytest.mark.parametrize(
    ("x", "words"),
    [
        (np.array([[1, -2]]), "int64[1, 2] = [[1, -2]]"),
        (np.linspace(-1, 2.5, 40, dtype="float32"), "float32[40], from -1 to 2.5"),
        (np.arange(8) * 10**9, "int64[8], from 0 to 7000000000"),
        (np.zeros((2, 4), "float16"), "float16[2, 4], all 0"),
        (np.array([np.nan, *range(7)]), "float64[8], from 0 to 6, with NaN"),
        (np.arange(9) < 2, "bool[9], 2 of 9 true"),
        (np.zeros((0, 3)), "float64[0, 3]"),
    ],
)
def test_an_input_is_shown_whole_only_if_it_is_tiny(x, words):
    assert listed({"x": x}) == [f"  x: {words}"]


def test_many_inputs_and_notes_fit_one_screen():
    def model(*xs):
        return torch.stack(xs) / len(xs[0])

    axes = {f"input_{n}": {0: "rows"} for n in range(40)}
    result = traced(model, tuple(randn(3, 50) for _ in axes), dynamic_axes=axes)
    report = str(result.noting(*(f"remark {n}: {'words ' * 30}" for n in range(20))))
    assert "and 36 more" in report
    assert re.search(r"note: \d+ more, in result.notes", report)
    assert len(report) <= 2000


def test_a_pass_shows_all_its_notes():
    notes = tuple(f"remark {n}: {'words ' * 30}" for n in range(20))
    assert all(note in str(Result(oc.Verdict.PASS, notes=notes)) for note in notes)


def refused(x):
    return F.threshold(x, 0.5, 2.0) if x.ndim == 1 else x * 2 if x.sum() > 0 else x


@pytest.mark.parametrize(
    ("exporter", "x", "cause", "rest"),
    [
        ("torchscript", randn(3), "threshold, non-zero threshold", "prim::Param"),
        ("dynamo", randn(3, 2), "Could not guard on data-dependent expression", "TORCH_LOGS"),
    ],
)
def test_an_exporters_error_is_cut_to_its_cause(exporter, x, cause, rest, tmp_path):
    result = oc.check(refused, x, exporter=exporter, artifacts=tmp_path)
    report = str(result)
    assert cause in report.splitlines()[0]
    assert not re.search(rf"{rest}|site-packages|wrappers\.py|Flat", report), report
    assert rest in (result.bundle / "report.md").read_text("utf-8")
    assert rest in json.loads((result.bundle / "meta.json").read_text("utf-8"))["message"]


def test_a_baseline_still_matches_what_was_cut_and_keeps_its_entry(pytester):
    pytester.makepyfile(
        test_mine="""
        import torch

        def test_it(conform):
            conform(torch.nn.Threshold(0.5, 2.0), torch.randn(3))
        """
    )
    entry = 'cases = ["*test_it"]\nverdict = "export_error"\nerror = "Caused by the value"\n'
    known = pytester.makefile(".toml", known=f'format = 1\n[[known]]\n{entry}reason = "No ramp."')
    options = "--onnx-exporter=torchscript", "--onnx-no-isolation", f"--onnx-record={known}"
    result = pytester.runpytest_inprocess(*options)
    result.stdout.fnmatch_lines(["*1 x export_error*: No ramp.; as in *", "*0 added, 0 removed"])


def test_a_lossy_model_is_pointed_to_accept_and_then_to_its_nodes():
    model, x = nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 4)), randn(8, 16)
    passes = [to_int8]
    assert "accept=oc.Accuracy(" in traced(model, x, passes=passes).advice[0]
    tight = traced(model, x, passes=passes, accept=oc.Accuracy(sqnr_db=80))
    assert "nodes_to_exclude" in tight.advice[0]


@pytest.mark.parametrize("kept", [1, 0])
def test_a_model_that_is_wrong_only_under_its_padding_is_pointed_to_where(kept):
    def model(batch):
        return batch["x"] + batch["mask"][..., None]

    def spoil(y):
        y[1, 2:] = 7
        return y

    mask = torch.tensor([[kept] * 4, [kept, kept, 1 - kept, 1 - kept]])
    check = {"backend": changing(spoil), "probe": False, "input_names": ["a", "b"]}
    args = ({"x": randn(2, 4, 3), "mask": mask},)
    where = traced(model, args, **check).advice[0].partition("where=")[2]
    assert traced(model, args, where=eval(where), **check).ok
