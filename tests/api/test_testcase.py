import sys
import unittest

import broken
import pytest
import torch
from torch import nn, randn

import onnxconform as oc

SUITE = """
import torch, onnxconform as oc
from onnxconform.graph.reading import opset_of

draws = []

def exporter(request):
    return oc.TorchScriptExporter()(request)

@oc.for_opsets(9, 11, 17)
class TestMine(oc.TestCase):
    exporter = exporter
    keep_initializers_as_inputs = True

    def test_settings(self):
        draws.append(torch.rand(1).item())
        assert len(set(draws)) == 1
        result = self.run_test(torch.nn.Linear(3, 2), torch.randn(1, 3), example_outputs=None)
        assert opset_of(result.model) == self.opset_version
        assert len(result.model.graph.input) == 3

    @oc.min_opset(11)
    @oc.max_opset(11)
    def test_image(self):
        result = self.run_test(torch.relu, batch_size=3, fixed_batch_size=True)
        assert result.outputs[0].shape == (3, 3, 224, 224)

    @oc.min_opset(17)
    def test_wrong(self):
        self.run_test(lambda x: x.roll(7, 0), torch.randn(3))
"""


def test_under_pytest(project):
    project.makepyfile(SUITE)
    result = project.runpytest_inprocess()
    result.assert_outcomes(passed=4, skipped=4, failed=1)
    result.stdout.fnmatch_lines(["FAILED*TestMine_opset17::test_wrong*"])


def test_under_unittest(pytester):
    pytester.makepyfile(test_mine=SUITE)
    result = pytester.run(sys.executable, "-m", "unittest", "test_mine")
    result.stderr.fnmatch_lines(["Ran 9 tests*", "FAILED (failures=1, skipped=4)"])


def case(**attributes):
    return type("Ported", (oc.TestCase,), {"exporter": "torchscript", **attributes})()


class Branching(nn.Module):
    def forward(self, x, y):
        return x + y if x.sum() > 0 else x - y


def test_the_keywords_of_pytorchs_tests(capsys, recwarn):
    result = case().run_test(
        lambda x, y: x * 2,
        input_args=(randn(2, 3),),
        input_kwargs={"y": randn(1)},
        input_names=["x"],
        dynamic_axes={"x": [0], "out": [0]},
        additional_test_inputs=[(randn(5, 3),)],
        remained_onnx_input_idx=[0],
        fixed_batch_size=True,
        probe=False,
        verbose=True,
    )
    assert result.coverage.inputs == 2
    unused = {note.partition(" has no effect")[0] for note in result.notes}
    assert unused == {"fixed_batch_size", "remained_onnx_input_idx", "dynamic_axes['out']"}
    assert "dynamic_axes['out'] has no effect" in str(recwarn.pop(UserWarning).message)
    assert "Mul(" in capsys.readouterr().out


def test_is_script():
    args = (torch.ones(3), randn(3))
    with pytest.raises(oc.ConformanceError):
        case().run_test(Branching(), args)
    with pytest.raises(oc.UsageError, match="is_script is set, but dynamo exports no scripted"):
        case(is_script=True, exporter="dynamo").run_test(Branching(), args)
    with pytest.raises(unittest.SkipTest, match="is_script_test_enabled"):
        case(is_script=True, is_script_test_enabled=False).run_test(Branching(), args)
    if "scripting" in oc.TorchScriptExporter.features:
        oc.graph.assert_has(case(is_script=True).run_test(Branching(), args).model, "If")


@pytest.mark.parametrize("is_training", [False, True])
def test_preserve_keeps_the_models_mode(is_training):
    model, x = nn.BatchNorm1d(3).train(is_training), randn(8, 3) + 5
    result = case().run_test(model, x, training=torch.onnx.TrainingMode.PRESERVE, probe=False)
    assert (abs(result.outputs[0].mean()) < 0.01) == is_training


@pytest.mark.parametrize(
    ("name", "export"),
    [("check_dtype", broken.wrong_dtype), ("check_shape", broken.scalar_for_tensor)],
)
def test_shapes_or_dtypes_may_be_left_unchecked(name, export):
    options = {"exporter": export, "probe": False}
    with pytest.raises(oc.ConformanceError):
        case().run_test(torch.abs, torch.ones(3), **options)
    lenient = case(**{name: False})
    assert (
        f"{name}=False allows out" in lenient.run_test(torch.abs, torch.ones(3), **options).notes[0]
    )
    options["exporter"] = lambda request: broken.scale_initializer(export(request), (3,), 2)
    with pytest.raises(oc.ConformanceError, match="3 of 3 values differ"):
        lenient.run_test(nn.PReLU(3), -torch.ones(1, 3), **options)


@pytest.mark.parametrize(
    ("attributes", "options", "message"),
    [
        ({"ort_backend": "CUDA"}, {}, "ort_backend is not supported"),
        ({}, {"acceptable_error_percentage": 0.1}, "acceptable_error_percentage is not supported"),
        ({}, {"input_args": randn(1)}, "input_args is another name for input"),
        ({}, {"training": torch.onnx.TrainingMode.PRESERVE}, "PRESERVE needs all"),
    ],
)
def test_what_is_refused_is_named(attributes, options, message):
    with pytest.raises(oc.UsageError, match=message):
        case(**attributes).run_test(nn.Sequential(nn.ReLU().eval()), randn(3), **options)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
def test_a_test_for_a_gpu_is_skipped_without_one():
    with pytest.raises(unittest.SkipTest, match="CUDA does not start"):
        oc.TestCase().run_test(torch.relu, torch.ones(1), use_gpu=True)
