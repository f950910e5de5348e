"""Branches and loops that must stay in the graph, and Python numbers that tracing freezes."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, nn, randn, tensor

from onnxconform.suite.support import Conform, Function, each, min_opset, needs, scripted, since

ROWS = {"x": {0: "rows"}}


def on_every_branch() -> dict[str, Any]:
    """Options for a (3, 2) example, with sums and maxima on either side of each threshold."""
    fills = (-2.0, 0.0, 0.25, 2.0)
    return {"test_with_inputs": [torch.full((3, 2), fill) for fill in fills], "dynamic_axes": ROWS}


def if_else(x: Tensor) -> Tensor:
    return x + 1 if x.sum() > 0 else x * 2 - 3


def if_alone(x: Tensor) -> Tensor:
    if x.sum() > 0:
        x = x - 5
    return x


def if_with_early_returns(x: Tensor) -> tuple[Tensor, Tensor]:
    if x.sum() > 0:
        if x.max() > 1:
            return x.tanh(), x + 1
        return x + 2, x.neg()
    return x + 3, x.exp()


def if_of_other_shapes(x: Tensor) -> Tensor:
    return torch.cat((x, x + 1), 1) if x.sum() > 0 else x - 1


def if_on_size(x: Tensor) -> Tensor:
    return x + 1 if x.size(0) > 3 else x - 1


def if_writing_in_place(x: Tensor) -> Tensor:
    y = x + 1
    if x.sum() > 0:
        y.mul_(3)
    return y


def for_each_row(x: Tensor) -> Tensor:
    total = x[0]
    for row in range(1, x.size(0)):
        total = total * 0.5 + x[row]
    return total


def for_with_branch(x: Tensor) -> Tensor:
    for step in range(4):
        x = x - step if x.sum() > 0 else x + 0.75
    return x


def for_with_break(x: Tensor) -> Tensor:
    for _ in range(5):
        if x.max() > 1:
            break
        x = x + 0.5
    return x


def for_nested(x: Tensor) -> Tensor:
    total = x[0]
    for row in range(x.size(0)):
        for earlier in range(row):
            total = total + x[row] * x[earlier]
    return total


def for_assigning_rows(x: Tensor) -> Tensor:
    y = x.clone()
    for row in range(1, x.size(0)):
        y[row] = y[row - 1] * 0.5 + x[row]
    return y


def while_on_values(x: Tensor) -> Tensor:
    while x.max() < 2:
        x = x + 0.75
    return x


def list_stacked(x: Tensor) -> Tensor:
    rows = []
    for row in range(x.size(0)):
        rows.append(x[row] + row)
    return torch.stack(rows, 1)


def list_concatenated(x: Tensor) -> Tensor:
    parts = []
    for row in range(x.size(0)):
        parts.append(x[row:].t())
    return torch.cat(parts, 1)


def list_edited(x: Tensor) -> Tensor:
    parts = [x]
    for row in range(x.size(0)):
        parts.insert(0, x * row)
    parts.pop(1)
    return torch.cat(parts) + len(parts)


def list_of_pieces(x: Tensor) -> Tensor:
    total = x[:, 0]
    for column in x.t().unbind(1):
        total = total * 0.5 + column.sum()
    return total


def list_of_columns(x: Tensor) -> Tensor:
    columns = x.unbind(1)
    return columns[len(columns) - 1]


def list_of_factors(x: Tensor) -> Tensor:
    return x.t() * list_of_columns(x)


def list_of_integers(x: Tensor) -> Tensor:
    places = []
    for row in range(x.size(0)):
        places.append(x[row].argmax(0, keepdim=True))
    return torch.cat(places)


def list_length(x: Tensor) -> Tensor:
    return torch.tensor(len(x.split(2)))


def rank_after_squeeze(x: Tensor) -> Tensor:
    return torch.tensor(x.squeeze().dim())


def repeated(x: Tensor, times: Tensor) -> Tensor:
    for _ in range(int(times)):
        x = x * 0.5 + 1
    return x


class TestControlFlow:
    @needs("scripting")
    @each(
        "function",
        if_else=if_else,
        if_alone=if_alone,
        early_returns=if_with_early_returns,
        other_shapes=since(11, if_of_other_shapes),
        on_size=if_on_size,
        writing_in_place=if_writing_in_place,
    )
    def test_scripted_branch(self, conform: Conform, function: Any) -> None:
        conform(scripted(function), randn(3, 2), **on_every_branch())

    @needs("scripting")
    @each(
        "function",
        each_row=for_each_row,
        with_branch=for_with_branch,
        with_break=for_with_break,
        nested=for_nested,
        assigning_rows=since(11, for_assigning_rows),
        while_on_values=while_on_values,
    )
    def test_scripted_loop(self, conform: Conform, function: Any) -> None:
        conform(scripted(function), randn(3, 2), **on_every_branch())

    @needs("scripting")
    @min_opset(11)
    @each(
        "function",
        stacked=list_stacked,
        concatenated=since(13, list_concatenated),
        edited=since(13, list_edited),
        of_pieces=list_of_pieces,
    )
    def test_scripted_loop_over_list(self, conform: Conform, function: Any) -> None:
        conform(scripted(function), randn(3, 2), dynamic_axes=ROWS)

    @needs("scripting")
    @min_opset(11)
    @each(
        "function",
        columns=list_of_columns,
        factors=list_of_factors,
        integers=list_of_integers,
        length=list_length,
    )
    def test_scripted_list(self, conform: Conform, function: Any) -> None:
        conform(scripted(function), randn(3, 2), dynamic_axes={"x": [0, 1]})

    @needs("scripting")
    def test_scripted_rank_is_not_frozen(self, conform: Conform) -> None:
        function: Any = rank_after_squeeze
        conform(scripted(function), randn(3, 2), test_with_inputs=[randn(1, 2)], dynamic_axes=ROWS)

    @needs("scripting")
    def test_scripted_loop_with_count_as_input(self, conform: Conform) -> None:
        function: Any = repeated
        others = [(randn(2), tensor(times)) for times in (0, 1, 5)]
        conform(scripted(function), (randn(2), tensor(3)), test_with_inputs=others)

    @needs("control_flow")
    @each(
        "function",
        on_values=lambda x: torch.cond(x.sum() > 0, lambda x: x + 1, lambda x: x * 2 - 3, (x,)),
        on_size=lambda x: torch.cond(x.shape[0] > 3, lambda x: x + 1, lambda x: x - 1, (x,)),
        two_outputs=lambda x: torch.cond(
            x.sum() > 0, lambda a, b: (a - b, a * b), lambda a, b: (b - a, a + b), (x, x.exp())
        ),
        nested=lambda x: torch.cond(
            x.sum() > 0,
            lambda x: torch.cond(x.max() > 1, lambda x: x.tanh(), lambda x: x + 2, (x,)),
            lambda x: x + 3,
            (x,),
        ),
    )
    def test_cond(self, conform: Conform, function: Function) -> None:
        conform(function, randn(3, 2), **on_every_branch())

    @needs("control_flow")
    def test_cond_between_layers(self, conform: Conform) -> None:
        one, other = nn.Linear(2, 4), nn.Linear(2, 4)
        conform(lambda x: torch.cond(x.sum() > 0, one, other, (x,)), randn(3, 2))

    @needs("control_flow")
    def test_while_loop(self, conform: Conform) -> None:
        def model(x: Tensor) -> Any:
            return torch.while_loop(
                lambda _, x: x.max() < 2, lambda steps, x: (steps + 1, x + 0.75), (tensor(0), x)
            )

        conform(model, randn(3, 2), **on_every_branch())

    @each(
        "function",
        shape=lambda x: x.sum(0) / x.shape[0],
        len=lambda x: x.sum(0) / len(x),
        numel=lambda x: x.sum(0) / x.numel(),
        int=lambda x: x.sum(0) / int(x.shape[0]),
        power=lambda x: x * x.shape[0] ** -0.5,
        math_sqrt=lambda x: x / math.sqrt(x.shape[0]),
        builtin_min=lambda x: x * min(x.shape[0], 4),
        python_branch=if_on_size,
        python_loop=for_each_row,
    )
    def test_dynamic_size_is_not_frozen(self, conform: Conform, function: Function) -> None:
        conform(function, randn(3, 2), dynamic_axes=ROWS)

    @each(
        "function",
        item=lambda x: x * x.max().item(),
        float=lambda x: x * float(x.max()),
        python_branch=if_else,
    )
    def test_value_is_not_frozen(self, conform: Conform, function: Function) -> None:
        conform(function, randn(3, 2))
