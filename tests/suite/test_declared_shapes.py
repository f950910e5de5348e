"""The wrong declarations in the shipped baselines, each shown without onnxconform."""

import onnxruntime
import pytest
import torch
from onnx_files import exported
from torch import nn, randn, tensor
from torch.nn import functional as F


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


class LastColumn(nn.Module):
    def forward(self, x):
        columns = x.unbind(1)
        return columns[len(columns) - 1]


def scattering(x, index):
    return x.scatter_reduce(1, index, x, "sum")


MISDECLARED = {
    "take": (torch.take, (randn(3, 4), tensor(7)), 20),
    "scatter_reduce": (scattering, (randn(2, 2), tensor([[0, 0], [1, 0]])), 20),
    "max_pool2d": (lambda x: F.max_pool2d(x, 2, padding=1, ceil_mode=True), randn(1, 1, 7, 7), 20),
    "avg_pool2d": (lambda x: F.avg_pool2d(x, 2, 2, 1, True, False), randn(1, 1, 7, 7), 20),
    "tensor_split": (lambda x: x.tensor_split([1, 4], -1)[1], randn(3, 4, 5), 20),
    "stack": (lambda x: torch.stack((x, x + 1), -1), randn(3, 4), 9),
    "unbind": (lambda x: x.unbind(-2)[0], randn(3, 4, 5), 9),
    "scripted unbind": (LastColumn(), randn(3, 2), 20),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("operator", MISDECLARED)
def test_torchscript_declares_another_shape_than_the_output_has(operator):
    function, args, opset = MISDECLARED[operator]
    args, options = args if isinstance(args, tuple) else (args,), {"opset_version": opset}
    model = Calling(function)
    if isinstance(function, nn.Module):
        if not hasattr(torch.jit, "script"):
            pytest.skip("this torch cannot script")
        model = torch.jit.script(function)
        options |= {"input_names": ["x"], "dynamic_axes": {"x": [0, 1]}}
    graph = exported(model, args, **options)
    session = onnxruntime.InferenceSession(graph.SerializeToString())
    feeds = {value.name: x.numpy() for value, x in zip(graph.graph.input, args, strict=True)}
    [y] = session.run(None, feeds)
    assert y.shape == function(*args).shape
    declared = [axis.dim_value for axis in graph.graph.output[0].type.tensor_type.shape.dim]
    assert len(declared) != y.ndim or any(
        a not in (0, b) for a, b in zip(declared, y.shape, strict=True)
    )
