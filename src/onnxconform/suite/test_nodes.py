"""Single ONNX nodes against values worked out in NumPy: for runtimes and importers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from onnx import numpy_helper
from torch import Tensor, rand, randn, tensor

from onnxconform.core.tolerance import Array
from onnxconform.exporters.interface import NoExporter
from onnxconform.suite import in_numpy
from onnxconform.suite.support import Conform, Function, each, min_opset, since


def check_node(
    conform: Conform,
    operator: str,
    formula: Function,
    *inputs: Tensor,
    constants: Mapping[str, Array] | None = None,
    **attributes: Any,
) -> None:
    """`formula` gives the node's output from `inputs`, which `constants` follow as initializers."""
    __tracebackhide__ = True
    conform.node(operator, attributes, formula, [x.numpy() for x in inputs], constants or {})


def integers(conform: Conform, inputs_from: int, **lists: list[int]) -> dict[str, Any]:
    """Keywords for `check_node`: these are attributes at first, and inputs from some opset."""
    if conform.target.opset < inputs_from:
        return lists
    return {"constants": {name: np.array(values, np.int64) for name, values in lists.items()}}


def around_zero() -> Tensor:
    return torch.cat((tensor([-8.0, -2.5, -1.0, 0.0, 1.0, 2.5, 8.0]), randn(5))).reshape(3, 4)


class TestNodes:
    exporter = NoExporter

    @each(
        "operator, formula",
        Relu=("Relu", lambda x: np.maximum(x, 0)),
        Sigmoid=("Sigmoid", in_numpy.sigmoid),
        Tanh=("Tanh", np.tanh),
        Neg=("Neg", np.negative),
        Elu=("Elu", lambda x: np.where(x < 0, np.expm1(x), x)),
        LeakyRelu=("LeakyRelu", lambda x: np.where(x < 0, 0.01 * x, x)),
        HardSigmoid=("HardSigmoid", lambda x: np.clip(0.2 * x + 0.5, 0, 1)),
    )
    def test_unary(self, conform: Conform, operator: str, formula: Function) -> None:
        check_node(conform, operator, formula, around_zero())

    @each(
        "operator, given, formula",
        Elu=("Elu", {"alpha": 2.5}, lambda x: np.where(x < 0, 2.5 * np.expm1(x), x)),
        LeakyRelu=("LeakyRelu", {"alpha": 1.5}, lambda x: np.where(x < 0, 1.5 * x, x)),
        HardSigmoid=(
            "HardSigmoid",
            {"alpha": 0.5, "beta": 0.25},
            lambda x: np.clip(0.5 * x + 0.25, 0, 1),
        ),
    )
    def test_unary_with_attributes(
        self, conform: Conform, operator: str, given: dict[str, Any], formula: Function
    ) -> None:
        check_node(conform, operator, formula, around_zero(), **given)

    def test_log(self, conform: Conform) -> None:
        check_node(conform, "Log", np.log, tensor([[1e-6, 0.5, 1.0], [2.0, 30.0, 1e6]]))

    @each("shapes", same=((3, 4), (3, 4)), broadcast=((2, 1, 4), (3, 1)), scalar=((), (3,)))
    @each(
        "operator, formula",
        Sub=("Sub", np.subtract),
        Mul=("Mul", np.multiply),
        Div=("Div", np.divide),
        Greater=("Greater", np.greater),
    )
    def test_binary(self, conform: Conform, operator: str, formula: Function, shapes: Any) -> None:
        check_node(conform, operator, formula, *map(randn, shapes))

    def test_div_of_integers_truncates(self, conform: Conform) -> None:
        a, b = tensor([7, -7, 7, -7, 6]).int(), tensor([2, 2, -2, -2, -3]).int()
        check_node(conform, "Div", lambda a, b: (a / b).astype(a.dtype), a, b)

    def test_greater_of_equal_values(self, conform: Conform) -> None:
        check_node(
            conform, "Greater", np.greater, tensor([1.0, 0.0, 2.0]), tensor([1.0, -0.0, 1.0])
        )

    @each("shapes", batches=((2, 3, 4), (2, 4, 5)), broadcast=((1, 3, 4), (2, 4, 5)))
    def test_matmul(self, conform: Conform, shapes: Any) -> None:
        check_node(conform, "MatMul", np.matmul, *map(randn, shapes))

    @each("axis", default=None, first=0, middle=1, last=2, negative=since(11, -2))
    def test_softmax(self, conform: Conform, axis: int | None) -> None:
        """Before opset 13 it spans every axis from the given one on, and the default is 1."""
        if conform.target.opset < 13:
            axes = tuple(range(3))[1 if axis is None else axis :]
        else:
            axes = (-1 if axis is None else axis,)
        check_node(
            conform, "Softmax", lambda x: in_numpy.softmax(x, axes), randn(2, 3, 4), axis=axis
        )

    def test_softmax_of_large_values(self, conform: Conform) -> None:
        x = tensor([[1000.0, 1001.0, 1002.0], [-1000.0, -1002.0, -1001.0]])
        check_node(conform, "Softmax", lambda x: in_numpy.softmax(x, (1,)), x, axis=1)

    @each(
        "pads, strides",
        even=([1, 1, 1, 1], [1, 1]),
        uneven=([0, 2, 1, 0], [1, 1]),
        strided=([2, 1, 0, 1], [2, 3]),
    )
    def test_conv(self, conform: Conform, pads: list[int], strides: list[int]) -> None:
        w, b = randn(4, 2, 3, 2).numpy(), randn(4).numpy()
        check_node(
            conform,
            "Conv",
            lambda x: in_numpy.conv(x, w, b, pads, strides),
            randn(2, 2, 5, 7),
            constants={"w": w, "b": b},
            pads=pads,
            strides=strides,
        )

    @each("pads, strides", uneven=([0, 1, 2, 0], [1, 1]), strided=([1, 0, 0, 1], [2, 1]))
    def test_max_pool(self, conform: Conform, pads: list[int], strides: list[int]) -> None:
        """On negative values, so that padding with zeros shows."""
        check_node(
            conform,
            "MaxPool",
            lambda x: in_numpy.max_pool(x, (3, 2), pads, strides),
            randn(2, 2, 6, 5) - 5,
            kernel_shape=[3, 2],
            pads=pads,
            strides=strides,
        )

    @each("shape", sequence=(2, 3, 5), image=(2, 3, 4, 5), volume=(1, 2, 3, 4, 5))
    def test_global_average_pool(self, conform: Conform, shape: tuple[int, ...]) -> None:
        axes = tuple(range(2, len(shape)))
        check_node(
            conform, "GlobalAveragePool", lambda x: x.mean(axes, keepdims=True), randn(shape)
        )

    @each("given", default={}, given={"alpha": 0.5, "beta": 0.25, "bias": 2.0})
    def test_lrn(self, conform: Conform, given: dict[str, Any]) -> None:
        """On large values, without which the default is nearly the identity."""
        x = randn(2, 5, 3, 4) * 50
        check_node(conform, "LRN", lambda x: in_numpy.lrn(x, 3, **given), x, size=3, **given)

    @each("given", default={}, given={"epsilon": 0.25})
    def test_batch_normalization(self, conform: Conform, given: dict[str, Any]) -> None:
        """One variance is tiny, so that the default epsilon shows."""
        drawn = (rand(3) + 0.5, randn(3), randn(3), tensor([0.5, 2e-5, 3.0]))
        statistics = [values.numpy() for values in drawn]
        check_node(
            conform,
            "BatchNormalization",
            lambda x: in_numpy.batch_norm(x, statistics, **given),
            randn(2, 3, 4, 5),
            constants=dict(zip(("scale", "bias", "mean", "variance"), statistics, strict=True)),
            **given,
        )

    def test_squeeze_without_axes(self, conform: Conform) -> None:
        check_node(conform, "Squeeze", np.squeeze, randn(1, 3, 1, 4, 1))

    @each("axes", one=[1], several=[0, 3], negative=since(11, [1, -1]), unsorted=since(11, [3, 0]))
    def test_unsqueeze(self, conform: Conform, axes: list[int]) -> None:
        given = integers(conform, 13, axes=axes)
        check_node(conform, "Unsqueeze", lambda x: np.expand_dims(x, axes), randn(2, 3), **given)

    @each("axis, rows", default=(None, 2), first=(0, 1), last=(2, 6), negative=since(11, (-1, 6)))
    def test_flatten(self, conform: Conform, axis: int | None, rows: int) -> None:
        check_node(conform, "Flatten", lambda x: x.reshape(rows, -1), randn(2, 3, 4), axis=axis)

    @each("perm", default=None, rotated=[1, 2, 0], swapped=[0, 2, 1])
    def test_transpose(self, conform: Conform, perm: list[int] | None) -> None:
        check_node(conform, "Transpose", lambda x: x.transpose(perm), randn(2, 3, 4), perm=perm)

    @each(
        "bounds, index",
        default_axes=({"starts": [1, 0], "ends": [3, 2]}, np.s_[1:3, 0:2]),
        negative_ends=({"starts": [0, -4], "ends": [-1, -2], "axes": [0, 2]}, np.s_[:-1, :, -4:-2]),
        past_the_end=({"starts": [1], "ends": [1000], "axes": [1]}, np.s_[:, 1:]),
    )
    def test_slice(self, conform: Conform, bounds: dict[str, list[int]], index: Any) -> None:
        given = integers(conform, 10, **bounds)
        check_node(conform, "Slice", lambda x: x[index], randn(4, 3, 5), **given)

    def test_shape(self, conform: Conform) -> None:
        check_node(conform, "Shape", lambda x: np.array(x.shape, np.int64), randn(2, 3, 4))

    @min_opset(15)
    def test_part_of_shape(self, conform: Conform) -> None:
        x = randn(2, 3, 4, 5)
        check_node(
            conform, "Shape", lambda x: np.array(x.shape[1:-1], np.int64), x, start=1, end=-1
        )

    @each(
        "value",
        floats=np.array([[1.5, -2.0, 0.0]], np.float32),
        scalar=np.array(2.5, np.float32),
        integers=since(9, np.array([3, -4], np.int64)),
        large_integers=since(9, np.array([2**40 + 1], np.int64)),
    )
    def test_constant(self, conform: Conform, value: Array) -> None:
        check_node(conform, "Constant", lambda: value, value=numpy_helper.from_array(value))
