"""Signatures and results as people write them, handed to the exporter with no flat wrapper."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor, nn, randn, tensor

from onnxconform.suite.support import Conform, Function, each


class Pair(NamedTuple):
    left: Tensor
    right: Tensor


class Affine(nn.Module):
    def forward(
        self, x: Tensor, scale: Tensor | None = None, shift: Tensor | None = None
    ) -> Tensor:
        x = x.tanh() if scale is None else x * scale
        return x if shift is None else x - shift


class KeywordOnly(nn.Module):
    def forward(self, x: Tensor, *, y: Tensor) -> Tensor:
        return x - y


class Variadic(nn.Module):
    def forward(self, *terms: Tensor, **named: Tensor) -> Tensor:
        return terms[0] - terms[1] * named["scale"]


def vector() -> Tensor:
    """Every input has one shape, so that only values tell if two are mixed up."""
    return randn(3)


class TestCallingConventions:
    @each(
        "function, build",
        dict=(lambda d: d["b"] - d["a"], lambda: {"b": vector(), "a": vector()}),
        list=(lambda items: items[0] - items[1], lambda: [vector(), vector()]),
        named_tuple=(lambda pair: pair.left - pair.right, lambda: Pair(vector(), vector())),
        nested=(
            lambda tree: tree[0] - tree[1]["inner"][1] * tree[1]["inner"][0].exp(),
            lambda: (vector(), {"inner": [vector(), vector()]}),
        ),
        holding_none=(lambda items: items[0] - items[2], lambda: (vector(), None, vector())),
    )
    def test_container_input(self, conform: Conform, function: Function, build: Function) -> None:
        conform(function, (build(),), flatten=False)

    def test_dict_with_tensor_keys(self, conform: Conform) -> None:
        def model(table: dict[Tensor, Tensor], x: Tensor) -> dict[str, Tensor]:
            [(key, value)] = table.items()
            return {"difference": value - key * x}

        conform(model, ({tensor(1.5): vector()}, vector()), flatten=False)

    @each(
        "function",
        dict=lambda x: {"b": x + 1, "a": x * 2},
        named_tuple=lambda x: Pair(x + 1, x * 2),
        nested=lambda x: (x + 1, [x * 2, {"inner": (x.exp(), x.neg())}]),
        holding_none=lambda x: (x + 1, None, x * 2),
        own_input=lambda x: (x, x + 1),
        one_tensor_twice=lambda x: (y := x + 1, y),
        constant=lambda x: (x + 1, tensor([1.0, 2.0])),
    )
    def test_returned_structure(self, conform: Conform, function: Function) -> None:
        conform(function, vector(), flatten=False)

    @each(
        "call",
        left_out=lambda: ((vector(),), {}),
        none_before_a_tensor=lambda: ((vector(), None, vector()), {}),
        keyword_skipping_one=lambda: ((vector(),), {"shift": vector()}),
        keywords_out_of_order=lambda: ((), {"shift": vector(), "x": vector(), "scale": vector()}),
    )
    def test_optional_inputs(self, conform: Conform, call: Function) -> None:
        conform(Affine(), *call(), flatten=False)

    def test_keyword_only_input(self, conform: Conform) -> None:
        conform(KeywordOnly(), vector(), {"y": vector()}, flatten=False)

    def test_variadic_inputs(self, conform: Conform) -> None:
        conform(Variadic(), (vector(), vector()), {"scale": vector()}, flatten=False)

    @each(
        "function, value",
        float=(lambda x, scale, y: x * scale - y, 2.5),
        bool=(lambda x, swap, y: y - x if swap else x - y, True),
        str=(lambda x, method, y: getattr(x, method)(y), "sub"),
    )
    def test_python_argument(self, conform: Conform, function: Function, value: object) -> None:
        conform(function, (vector(), value, vector()), flatten=False)

    def test_input_that_requires_grad(self, conform: Conform) -> None:
        conform(nn.Linear(3, 2), randn(4, 3, requires_grad=True), flatten=False)

    @each(
        "function",
        unused=lambda x, y, z: x - z,
        used_for_its_shape=lambda x, y, z: (x - z).reshape(y.shape[0], 1),
    )
    def test_idle_input(self, conform: Conform, function: Function) -> None:
        conform(function, (vector(), vector(), vector()), flatten=False)

    def test_one_tensor_passed_twice(self, conform: Conform) -> None:
        x = vector()
        conform(lambda a, b: a - 2 * b, (x, x), flatten=False)
