"""What an exporter owes its caller besides the right values: names, axes, tidiness, good errors."""

from __future__ import annotations

import contextlib
import copy
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnx
import torch
from torch import Tensor, nn, randn, tensor

from onnxconform import graph
from onnxconform.graph.reading import declared_shape, opset_of
from onnxconform.suite.support import Conform, Function, each, needs, trained, verified

Export = Callable[..., onnx.ModelProto]
THIS_FILE = Path(__file__).name.encode()


class Gated(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(randn(3))

    def forward(self, x: Tensor) -> Tensor:
        return x.tanh() * self.weight


class InPlace(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.add_(1) * 2


class Forwarding(nn.Module):
    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return x, x + 1


class Broken(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        raise RuntimeError("this model cannot run")


class Calling(nn.Module):
    def __init__(self, function: Any) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor, y: Tensor) -> Any:
        return self.function.apply(x, y)


class Difference(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, y: Tensor) -> Tensor:
        # By way of NumPy, so that nothing but `symbolic` can give the right graph.
        return torch.from_numpy(x.numpy() - y.numpy())

    @staticmethod
    def symbolic(g: Any, x: Any, y: Any) -> Any:
        return g.op("Sub", x, y)


class Misdeclared(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, y: Tensor) -> Tensor:
        return x - y

    @staticmethod
    def symbolic(g: Any, x: Any) -> Any:
        return g.op("Neg", x)


def complaints(action: Callable[[], object]) -> str:
    """All that `action` warns of or raises."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            action()
        except Exception as error:
            return str(error)
    return "\n".join(str(warning.message) for warning in caught or ())


def assert_state_survives(export: Export, model: nn.Module) -> None:
    before = copy.deepcopy(model.state_dict())
    export(model, randn(3, 2, 4), training=model.training)
    changed = [name for name, value in model.state_dict().items() if not value.equal(before[name])]
    assert not changed, f"the export changed {', '.join(changed)}"


class TestExporterBehavior:
    @each(
        "inputs, outputs",
        plain=(["left", "right"], ["total", "squashed"]),
        swapped_with_parameters=(["y", "x"], ["total", "squashed"]),
        not_identifiers=(["input.1", "serving/y:0"], ["class scores", "1st"]),
        of_operators=(["left", "right"], ["total", "tanh"]),
    )
    def test_names_as_asked(self, conform: Conform, inputs: list[str], outputs: list[str]) -> None:
        # Its parameters have no names, since `check` refuses to give one the name of another.
        conform(
            lambda *both: (both[0].tanh() - both[1], both[1].tanh()),
            (randn(3), randn(3)),
            input_names=inputs,
            output_names=outputs,
        )

    @each("function", own_input=lambda x: (x, x + 1), one_tensor_twice=lambda x: (y := x + 1, y))
    def test_one_value_under_two_names(self, conform: Conform, function: Function) -> None:
        conform(function, randn(3), input_names=["given"], output_names=["first", "second"])

    def test_input_returned_as_unnamed_output(self, conform: Conform) -> None:
        def check(export: Export) -> None:
            model = export(Forwarding().eval(), randn(3))
            objection = complaints(lambda: onnx.checker.check_model(model))
            assert not objection, f"the model is invalid: {objection}"

        conform.observe(check)

    def test_dynamic_axes_are_declared_as_asked(self, conform: Conform) -> None:
        axes = {0: "batch", 2: "time"}
        options: dict[str, Any] = {"output_names": ["y"], "dynamic_axes": {"x": axes, "y": axes}}
        model = verified(conform, lambda x: x.tanh(), randn(2, 3, 4), **options)
        for value in (model.graph.input[0], model.graph.output[0]):
            shape = declared_shape(value)
            assert shape == ["batch", 3, "time"], f"{value.name} is declared with shape {shape}"

    def test_dynamic_axis_exported_at_size_one(self, conform: Conform) -> None:
        conform(lambda x: x.view(x.shape[0], -1), randn(1, 3, 4), dynamic_axes={"x": [0]})

    def test_dynamic_axes_that_depend_on_each_other(self, conform: Conform) -> None:
        pairs = torch.export.Dim("pairs")
        args, shapes = (randn(6), randn(3, 1)), ({0: 2 * pairs}, {0: pairs})
        conform(lambda x, y: x.view(-1, 2) * y, args, dynamic_shapes=shapes)

    def test_opset_as_asked(self, conform: Conform) -> None:
        """The form of ReduceMean changes at opset 18, so relabelling the model will not do."""
        model = verified(conform, lambda x: x.mean(1), randn(2, 3, 4))
        assert opset_of(model) == conform.target.opset

    @each("as_inputs", as_inputs=True, as_constants=False)
    def test_initializer_style_as_asked(self, conform: Conform, as_inputs: bool) -> None:
        conform(nn.Linear(3, 2), randn(4, 3), keep_initializers_as_inputs=as_inputs)

    @each("dtype", float=torch.float32, integer=torch.int64)
    def test_parameter_is_an_initializer(self, conform: Conform, dtype: torch.dtype) -> None:
        weight = nn.Parameter(tensor([3, -5, 7], dtype=dtype), requires_grad=False)
        model = verified(conform, lambda x: x * weight, torch.arange(3, dtype=dtype))
        assert len(model.graph.initializer) == 1, "the parameter should be the one initializer"
        graph.assert_constant(model, weight.numpy())

    def test_export_flag_is_set_in_forward(self, conform: Conform) -> None:
        def model(x: Tensor) -> Tensor:
            return x.tanh() if torch.onnx.is_in_onnx_export() else x.neg()

        graph.assert_has(conform.export(model, randn(3)), "Tanh")

    @each("build", after_success=Gated, after_error=Broken)
    def test_export_flag_is_cleared(self, conform: Conform, build: Function) -> None:
        def check(export: Export) -> None:
            with contextlib.suppress(Exception) if build is Broken else contextlib.nullcontext():
                export(build().eval(), randn(3))
            assert not torch.onnx.is_in_onnx_export(), "the export flag is still set"

        conform.observe(check)

    def test_no_local_paths_by_default(self, conform: Conform) -> None:
        leaked = THIS_FILE in conform.export(Gated(), randn(3)).SerializeToString()
        assert not leaked, "the model names the source file of its forward"

    @needs("symbolics")
    def test_stack_traces_when_verbose(self, conform: Conform) -> None:
        model = conform.export(Gated(), randn(3), export_options={"verbose": True}, passes=())
        traced = THIS_FILE in graph.only_node(model, "Tanh").SerializeToString()
        assert traced, "the node does not say where it comes from"

    def test_data_parallel_is_refused_or_exported(self, conform: Conform) -> None:
        def check(export: Export) -> None:
            try:
                model = export(nn.DataParallel(Gated()).eval(), randn(2, 3))
            except Exception as error:
                refusal = str(error)
            else:
                graph.assert_has(model, "Tanh", "Mul")
                return
            assert "DataParallel" in refusal, f"the refusal does not say why: {refusal}"

        conform.observe(check)

    @each("training", eval_within_training=True, training_within_eval=False)
    def test_training_flags_are_as_before(self, conform: Conform, training: bool) -> None:
        def check(export: Export) -> None:
            model = nn.Sequential(Gated(), Gated()).train(training)
            model[1].train(not training)
            before = [module.training for module in model.modules()]
            export(model, randn(3))
            after = [module.training for module in model.modules()]
            assert after == before, f"the training flags were {before}, and are {after}"

        conform.observe(check)

    def test_weights_are_as_before(self, conform: Conform) -> None:
        """Exporters fold this batch norm into the weights, which must be copies."""
        model = trained(nn.Sequential(nn.Conv1d(2, 3, 2), nn.BatchNorm1d(3))).eval()
        conform.observe(lambda export: assert_state_survives(export, model))

    @needs("training")
    def test_running_statistics_are_as_before(self, conform: Conform) -> None:
        model = trained(nn.BatchNorm1d(2)).train()
        conform.observe(lambda export: assert_state_survives(export, model))

    def test_example_inputs_are_as_before(self, conform: Conform) -> None:
        def check(export: Export) -> None:
            x = torch.zeros(3)
            export(InPlace().eval(), x)
            assert x.tolist() == [0, 0, 0], "the export changed the example input"

        conform.observe(check)

    def test_two_exports_give_the_same_bytes(self, conform: Conform) -> None:
        def check(export: Export) -> None:
            model, x = nn.Sequential(nn.Linear(4, 3), Gated()).eval(), randn(2, 4)
            distinct = {export(model, x).SerializeToString() for _ in range(2)}
            assert len(distinct) == 1, "two exports of one model differ"

        conform.observe(check)

    @needs("symbolics")
    def test_autograd_function_uses_its_symbolic(self, conform: Conform) -> None:
        conform(Calling(Difference), (randn(3), randn(3)))

    @needs("symbolics")
    def test_symbolic_of_wrong_arity_is_named(self, conform: Conform) -> None:
        def check(export: Export) -> None:
            said = complaints(lambda: export(Calling(Misdeclared), (randn(3), randn(3))))
            assert "Misdeclared" in said, f"the error does not name the function: {said}"

        conform.observe(check)

    def test_unknown_dynamic_axes_key_is_named(self, conform: Conform) -> None:
        def check(export: Export) -> None:
            axes = {"misspelt": {0: "batch"}}
            said = complaints(lambda: export(Gated().eval(), randn(2, 3), dynamic_axes=axes))
            assert "misspelt" in said, "no warning or error names the unknown key"

        conform.observe(check)
