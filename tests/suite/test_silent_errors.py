"""Runs each example of docs/silent-errors.md, through a plain export and onnxruntime."""

import io
import runpy
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from written_examples import program, reads_as

from onnxconform.core.verdicts import Blame
from onnxconform.exporters.export import exporting
from onnxconform.exporters.interface import resolve_exporter

GENERATOR = runpy.run_path(str(Path(__file__).parents[2] / "docs" / "silent_errors.py"))
USUAL_OPSET = 20

pytestmark = pytest.mark.filterwarnings("ignore")


def rows():
    """Once for each exporter. Entries with the same reason are one row, unless opsets differ."""
    found = {}
    for baseline, entry in GENERATOR["mismatches"]():
        operator = entry.reason.partition(": ")[0].replace("`", "")
        is_recorded = baseline.is_current and entry.fits_installed_versions
        mark = pytest.mark.skipif(not is_recorded, reason="recorded with other versions")
        for exporter in sorted(entry.targets.get("exporter", ["torchscript", "dynamo"])):
            opsets = set(resolve_exporter(exporter).opsets)
            opsets &= entry.targets.get("opset", opsets)
            opset = min(opsets, key=lambda opset: abs(opset - USUAL_OPSET))
            name = f"{Path(baseline.source[0]).stem}-{operator}-{exporter}"
            row = pytest.param(entry, exporter, opset, id=name, marks=mark)
            found.setdefault((entry.reason, exporter, opset, is_recorded), row)
    return list(found.values())


def in_eager(example):
    made = program(example)
    return torch.as_tensor(made.model(*made.inputs.values())).detach().numpy(), made.aspect


def in_onnxruntime(example, exporter, opset, without=None):
    """`without` names the optimizer to turn off."""
    made = program(example)
    feeds = {name: tensor.numpy().copy() for name, tensor in made.inputs.items()}
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    if without is Blame.RUNTIME_OPTIMIZER:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    with exporting(resolve_exporter(exporter), warm=True):
        model = export(made, exporter, opset, optimize=without is not Blame.OPTIMIZER)
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return session.run(None, {used.name: feeds[used.name] for used in session.get_inputs()})[0]


def export(made, exporter, opset, optimize):
    axes = {
        name: {
            axis: f"{name}_{axis}"
            for axis, size in enumerate(tensor.shape)
            if size != other.shape[axis]
        }
        for (name, tensor), other in zip(made.inputs.items(), made.exported_with, strict=True)
    }
    arguments = (made.model, made.exported_with)
    options = {"opset_version": opset, "input_names": list(made.inputs), "verbose": False}
    if exporter == "dynamo":
        options["dynamic_shapes"] = tuple(axes.values()) if any(axes.values()) else None
        exported = torch.onnx.export(*arguments, dynamo=True, optimize=optimize, **options)
        return exported.model_proto.SerializeToString()
    if any(module.training for module in made.model.modules()):
        options["training"] = torch.onnx.TrainingMode.PRESERVE
    options |= {"dynamic_axes": axes, "do_constant_folding": optimize}
    torch.onnx.export(*arguments, stream := io.BytesIO(), dynamo=False, **options)
    return stream.getvalue()


@pytest.mark.parametrize(("entry", "exporter", "opset"), rows())
def test_the_example_shows_its_fault(entry, exporter, opset):
    parts = GENERATOR["REASON"].fullmatch(entry.reason)
    example, right, wrong = parts["example"], parts["right"].strip("`"), parts["wrong"].strip("`")
    expected, aspect = in_eager(example)

    def assert_is(result, one, other, side):
        shown = f"{entry.place}: {side} gives {result.tolist()} in {result.dtype} for {example}"
        assert reads_as(result, one, aspect), f"{shown}, not {one}"
        assert not reads_as(result, other, aspect), f"{shown}, which is also {other}"

    assert_is(expected, right, wrong, "eager")
    assert_is(in_onnxruntime(example, exporter, opset), wrong, right, "the export")
    if (blame := entry.failure.blame) in (Blame.OPTIMIZER, Blame.RUNTIME_OPTIMIZER):
        unoptimized = in_onnxruntime(example, exporter, opset, without=blame)
        assert_is(unoptimized, right, wrong, f"the export without the {blame}")


def test_an_example_in_prose_is_refused():
    with pytest.raises(ValueError, match="none of the forms"):
        program("With `max_norm=1`, a row `[3, 4]` that the example did not use")


def test_only_what_is_written_as_an_input_becomes_one():
    made = program("`x + [2] + ones(1) + constant([4]) + parameter([5.])` for `x = [3]`")
    assert [tensor.tolist() for tensor in made.inputs.values()] == [[3], [2], [1]]
    assert [parameter.tolist() for parameter in made.model.parameters()] == [[5]]
    assert made.model(*made.inputs.values()).tolist() == [15]


@pytest.mark.parametrize(
    ("result", "written", "fits"),
    [
        ([3.14159], "[3.1416]", True),
        ([3.14159], "[3.1415]", False),
        ([1e-8], "[0]", False),
        ([2.127], "[2]", False),
        ([3.0], "3", False),
        ([2**55], "[36028797018963969]", False),
        ([np.nan, -np.inf], "[nan, -inf]", True),
        ([np.nan], "[1]", False),
        ([1], "[True]", False),
    ],
)
def test_a_value_is_held_to_the_digits_that_are_written(result, written, fits):
    assert reads_as(np.array(result), written, None) == fits
