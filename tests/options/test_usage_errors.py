import pytest
import torch
from torch import nn, randn

import onnxconform as oc


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"opset": 17}, "did you mean 'opset_version'"),
        ({"exporter": "dynamic"}, "did you mean 'dynamo'"),
        ({"exporter": "nowhere:export"}, "No module named 'nowhere'"),
        ({"exporter": "broken:wrong_opst"}, "did you mean 'wrong_opset'"),
        ({"exporter": 3}, "not a function"),
        ({"backend": "onnxruntim"}, "did you mean 'onnxruntime'"),
        ({"providers": "cudo"}, "did you mean 'cuda'"),
        ({"providers": ["CannExecutionProvider"]}, "CANNExecutionProvider"),
        ({"providers": "CANNExecutionProvider"}, "not in this build"),
        ({"providers": "cuda", "backend": "reference"}, "only on the CPU"),
        ({"opset_version": 99}, "unknown opset 99"),
        ({"opset_version": "17"}, "whole number"),
        ({"passes": ["os:sep"]}, "not a function"),
        ({"rtol": -1}, "rtol must be"),
        ({"probe": "shape"}, "probe must be"),
        ({"timeout": 0}, "timeout must be"),
        ({"flatten": "no"}, "True or False"),
        ({"input_names": "x"}, "a list or a tuple"),
        ({"input_names": ["a", "b"]}, "2 input_names were given for 1"),
        ({"output_names": ["a", "b"]}, "2 output_names were given for 1"),
        ({"input_names": ["a"], "output_names": ["a"]}, "both named 'a'"),
        ({"dynamic_axes": {"inpt": [0]}}, "did you mean 'input'"),
        ({"dynamic_axes": {"input": [2]}}, "axis 2 cannot be dynamic"),
        ({"dynamic_axes": {"input": 0}}, "a list or a dict"),
        ({"dynamic_shapes": {"inpt": {0: "n"}}}, "did you mean 'input'"),
        ({"dynamic_shapes": ({0: 1.5},)}, "not a Dim"),
        ({"dynamic_shapes": ({0: "n"},), "dynamic_axes": {"input": [0]}}, "not both"),
        ({"state_dict": {"other": torch.ones(1)}}, "state_dict does not fit"),
        ({"test_with_inputs": torch.ones(2, 3)}, "a list or a tuple"),
        ({"test_with_inputs": [torch.ones(5, 3)]}, "name that axis in dynamic_axes"),
        ({"test_with_inputs": [torch.ones(2, 4)]}, r"raises on test_with_inputs\[0\]"),
        ({"test_with_inputs": [torch.ones(2, 3).double()]}, "has it fixed as a 2-d torch.float32"),
        ({"test_with_inputs": [(torch.ones(2, 3), 1)]}, "has 2 arguments"),
        ({"probe": lambda rng: 1 / 0}, "probe function raises"),
    ],
)
def test_bad_option(options, words):
    with pytest.raises(oc.UsageError, match=words):
        oc.check(nn.Linear(3, 2), randn(2, 3), **{"exporter": "torchscript"} | options)


@pytest.mark.parametrize("run", [oc.check, oc.run_model_test])
@pytest.mark.parametrize(
    ("model", "words"),
    [
        (nn.Linear(9, 2), "the model itself raises on the example"),
        (lambda x: None, "returns no tensor"),
        (lambda x: {"cache": object(), "x": x}, r'out\["cache"\] is a object'),
        (nn.ReLU, "must be a module or a function"),
        (nn.LazyLinear(2), "lazy parameters"),
    ],
)
def test_bad_model(run, model, words):
    with pytest.raises(ValueError, match=words) as caught:
        run(model, randn(2, 3))
    assert isinstance(caught.value, oc.UsageError)
