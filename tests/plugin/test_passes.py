"""A pass under test is given work to do, and `--uses` knows what an optimizer has removed."""

import pytest
from commands import results_in

from onnxconform.cli import main

PASSES = """
import os
import onnx

def keep(model):
    model.producer_name = "another"
    return onnx.shape_inference.infer_shapes(model)

def has_batch_norm(model):
    return any(node.op_type == "BatchNormalization" for node in model.graph.node)

def raises(model):
    if has_batch_norm(model):
        raise NotImplementedError("no fusion today")
    return model

def dies(model):
    if has_batch_norm(model):
        os._exit(3)
    return model

def loses_the_norm(model):
    for node in model.graph.node:
        if node.op_type == "BatchNormalization":
            node.CopyFrom(onnx.helper.make_node("Identity", node.input[:1], node.output))
    return model

def same_with_identity(model):
    if has_batch_norm(model):
        model.graph.node.add(op_type="Identity", input=[model.graph.input[0].name], output=["_"])
    return model

def needs_its_optimizer(request):
    import onnxconform as oc
    if not request.do_constant_folding:
        raise oc.Unsupported("it always folds")
    return oc.TorchScriptExporter()(request)
"""
TEST = """
import torch

def test_block(conform):
    model = torch.nn.Sequential(torch.nn.Conv2d(2, 3, 2), torch.nn.BatchNorm2d(3))
    model[1].running_var.fill_(4)
    conform(model, torch.randn(1, 2, 4, 4), isolate=False)
"""


@pytest.fixture
def run(project):
    project.makepyfile(mine=PASSES, test_mine=TEST)
    project.syspathinsert()
    return lambda exporter, *options: project.runpytest_inprocess(
        f"--onnx-exporter={exporter}", *(f"--onnx-{each}" for each in options)
    )


@pytest.mark.parametrize(
    ("name", "verdict"), [("raises", "export_error"), ("loses_the_norm", "mismatch")]
)
def test_it_meets_what_the_exporter_would_have_fused(run, exporter, name, verdict):
    result = run(exporter, f"pass=mine:{name}")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines([f"{verdict} (blame: optimizer)*", "*do_constant_folding=False"])


def test_a_crash_says_which_export_it_was_on(run, project):
    project.makepyfile(test_mine=TEST.replace("isolate=False", "isolate=True"))
    result = run("torchscript", "pass=mine:dies")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["crash (blame: optimizer)*dies, with do_constant_folding=False"])


def test_such_a_failure_can_be_recorded(run):
    run("torchscript", "pass=mine:loses_the_norm", "record=known.toml")
    run("torchscript", "pass=mine:loses_the_norm", "baseline=known.toml").assert_outcomes(xfailed=1)


@pytest.mark.parametrize(("name", "changed"), [("keep", 0), ("same_with_identity", 1)])
def test_the_summary_says_how_many_graphs_it_changed(run, capsys, name, changed):
    line = f"mine:{name} changed {changed} of 2 graphs"
    result = run("torchscript", f"pass=mine:{name}", "results=r.jsonl")
    result.assert_outcomes(passed=1)
    assert line in result.outlines
    capsys.readouterr()
    assert main(["report", "r.jsonl"]) == 0
    assert line in capsys.readouterr().out


def test_it_is_not_blamed_for_an_export_that_needs_its_optimizer(run):
    result = run("mine:needs_its_optimizer", "pass=mine:raises")
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(["*not tried with do_constant_folding=False*unsupported*"])


def test_uses_knows_an_operator_that_was_fused(run, project, exporter, capsys):
    run(exporter, "uses=BatchNormalization", "results=r.jsonl").assert_outcomes(passed=1)
    operators = results_in(project.path / "r.jsonl")["test_mine::test_block"]["operators"]
    assert (operators["Conv"], operators["BatchNormalization"]) == (["float32"], [])
    capsys.readouterr()
    main(["report", "r.jsonl", "--by=operator"])
    assert "BatchNormalization" in capsys.readouterr().out.partition("no case reached")[2]
