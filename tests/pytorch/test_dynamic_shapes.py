"""The forms in which torch takes dynamic shapes, and what an exporter is told of them."""

import pytest
import torch
from torch import nn, randn
from torch.export import AdditionalInputs, Dim, ShapesCollection

import onnxconform as oc


class Variadic(nn.Module):
    def forward(self, x, *rest, **named):
        return x.sum() + torch.cat([*rest, *named.values()])


class Nested(nn.Module):
    def forward(self, batch, scale=2):
        return batch["x"] * scale, batch["y"] + 1


def varied(result):
    result.raise_for_failure()
    return sum(len(sizes) > 1 for sizes in result.coverage.sizes.values())


@pytest.mark.parametrize(
    "shapes",
    [
        (None, ({0: Dim("a")}, None), {"last": {0: Dim("b")}}),
        {"x": None, "rest": [(Dim("a"),), None], "named": {"last": {0: Dim("b")}}},
        (None, {0: Dim("a")}, None, {0: Dim("b")}),
    ],
    ids=["torch's tuple", "torch's dict", "one for each"],
)
def test_variadic_arguments(exporter, shapes):
    args, kwargs = (randn(2), randn(3), randn(4)), {"last": randn(5)}
    result = oc.check(Variadic(), args, kwargs, dynamic_shapes=shapes, exporter=exporter)
    assert varied(result) == 2


def test_a_sole_variadic_argument():
    options = {"dynamic_shapes": (({0: Dim("n")},),), "exporter": "torchscript"}
    assert varied(oc.check(lambda *xs: xs[0] + 1, randn(3), **options)) == 1


def test_collections_of_shapes(exporter):
    batch = {"x": randn(3, 2), "y": randn(4)}
    collection, examples = ShapesCollection(), AdditionalInputs()
    collection[batch["y"]] = {0: Dim("n")}
    for each in (batch, batch | {"y": randn(6)}):
        examples.add((each,))
    for shapes in (collection, examples):
        result = oc.check(
            Nested(), (batch,), dynamic_shapes=shapes, exporter=exporter, isolate=True
        )
        assert varied(result) == 1


@pytest.mark.parametrize("isolate", [False, True])
def test_an_exported_program_brings_its_example_and_its_axes(exporter, isolate):
    class Shifted(nn.Linear):
        def forward(self, x, y):
            return super().forward(x) + y[1:, None]

    n = Dim("n", min=2, max=40)
    shapes = ({0: n}, {0: n + 1})
    program = torch.export.export(Shifted(2, 3), (randn(4, 2), randn(5)), dynamic_shapes=shapes)
    result = oc.check(program, exporter=exporter, isolate=isolate)
    result.raise_for_failure()
    assert max(max(sizes) for sizes in result.coverage.sizes.values()) in (40, 41)
    assert oc.verify(result.model, program).ok


def test_a_dynamic_integer_is_not_dropped_in_silence():
    class Scaled(nn.Module):
        def forward(self, x, n):
            return x * n

    args, shapes = (randn(3), 4), (None, Dim.DYNAMIC)
    with pytest.raises(oc.UsageError, match="marks the Python integer n as dynamic"):
        oc.check(Scaled(), args, dynamic_shapes=shapes)
    result = oc.run_model_test(Scaled(), args, dynamic_shapes=shapes, flatten=False)
    assert [value.name for value in result.model.graph.input] == ["x", "n"]
    assert "the integer n is dynamic, but no other value was tried" in result.notes


def reading(*fields, dynamo):
    def export(request):
        path = request.scratch / "model.onnx"
        given = {name: getattr(request, name) for name in ("input_names", "output_names", *fields)}
        torch.onnx.export(request.model, request.args, path, dynamo=dynamo, **given)
        return path

    return export


@pytest.mark.parametrize(
    "export",
    [
        reading("dynamic_axes", dynamo=False),
        type("Subclass", (oc.TorchScriptExporter,), {}),
        reading("dynamic_shapes", dynamo=True),
        reading("dynamic_shapes", "dynamic_axes", dynamo=True),
    ],
)
@pytest.mark.parametrize(
    "asked", [{"dynamic_axes": {"input": [0]}}, {"dynamic_shapes": ({0: Dim("n")},)}]
)
def test_an_exporter_may_read_either_form(export, asked):
    assert varied(oc.check(nn.Linear(3, 2), randn(4, 3), exporter=export, **asked)) == 1


def test_an_exporter_that_declines_is_called_once():
    requests = []

    def export(request):
        requests.append(request)
        raise oc.Unsupported("no dynamic axes")

    result = oc.check(nn.Linear(3, 2), randn(4, 3), exporter=export, dynamic_axes={"input": [0]})
    assert (result.verdict, len(requests)) == ("unsupported", 1)
