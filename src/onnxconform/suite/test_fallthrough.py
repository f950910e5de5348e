"""Operators that the exporter has no translation for: kept as they are, or plainly refused.

A model with such a node loads in no runtime, so these cases look at its structure.
"""

from __future__ import annotations

from typing import Any

import onnx
import pytest
import torch
from torch import Tensor, randn

from onnxconform import graph
from onnxconform.core.result import ConformanceError
from onnxconform.core.verdicts import Verdict
from onnxconform.suite import compiled_operator, custom_operators
from onnxconform.suite.support import Conform, each, max_opset, min_opset, needs, scripted

ATEN = "org.pytorch.aten"
each_unmapped = each("name", digamma="digamma", erfinv="erfinv", lgamma="lgamma")


class ListOfTensors(torch.nn.Module):
    def forward(self, x: Tensor) -> list[Tensor]:
        return [x.relu()]


def exported_as(conform: Conform, export_type: str, model: Any, args: Any) -> onnx.ModelProto:
    chosen = getattr(torch.onnx.OperatorExportTypes, export_type)
    return conform.export(model, args, export_options={"operator_export_type": chosen})


def aten_operators(model: onnx.ModelProto) -> list[str]:
    """The operators that ATen nodes stand for, which they name in an attribute."""
    found = (node for node in graph.nodes(model) if node.op_type == "ATen")
    return [graph.attributes(node)["operator"] for node in found]


def assert_refused_by_name(conform: Conform, name: str, model: Any, args: Any) -> None:
    """An exporter that has since learnt the operator need only get it right."""
    try:
        conform(model, args)
    except ConformanceError as error:
        if error.result.verdict is not Verdict.UNSUPPORTED:
            raise
        refusal = error.result.message
        # It may be named as it was decomposed: erfinv as erf_inv.
        assert name in refusal.replace("_", ""), f"the refusal does not name {name}: {refusal}"


class TestFallthrough:
    @needs("fallthrough")
    @each_unmapped
    def test_unmapped_operator_falls_through(self, conform: Conform, name: str) -> None:
        model = exported_as(conform, "ONNX_FALLTHROUGH", getattr(torch, name), torch.rand(3))
        graph.assert_operators(model, [f"{ATEN}::{name}"])

    @needs("fallthrough")
    def test_mapped_operator_is_still_translated(self, conform: Conform) -> None:
        model = exported_as(
            conform, "ONNX_FALLTHROUGH", lambda x: x.relu().digamma().neg(), randn(3)
        )
        graph.assert_operators(model, ["Relu", f"{ATEN}::digamma", "Neg"])

    @needs("fallthrough")
    @each("export_type", onnx="ONNX", fallthrough="ONNX_FALLTHROUGH", fallback="ONNX_ATEN_FALLBACK")
    def test_mapped_model_runs(self, conform: Conform, export_type: str) -> None:
        options = {"operator_export_type": getattr(torch.onnx.OperatorExportTypes, export_type)}
        conform(lambda x, y: (x * y).tanh(), (randn(2, 3), randn(3)), export_options=options)

    @needs("fallthrough")
    def test_aten_fallback_wraps_only_the_unmapped(self, conform: Conform) -> None:
        model = exported_as(conform, "ONNX_ATEN_FALLBACK", lambda x: x.relu().digamma(), randn(3))
        graph.assert_has(model, "Relu")
        assert aten_operators(model) == ["digamma"]

    @needs("fallthrough")
    def test_aten_wraps_every_operator(self, conform: Conform) -> None:
        model = exported_as(conform, "ONNX_ATEN", lambda x: x.relu().digamma(), randn(3))
        assert aten_operators(model) == ["relu", "digamma"]

    @needs("fallthrough")
    @max_opset(13)
    def test_later_operator_falls_through(self, conform: Conform) -> None:
        model = exported_as(conform, "ONNX_FALLTHROUGH", torch.triu, randn(3, 4))
        graph.assert_has(model, f"{ATEN}::triu")

    @needs("fallthrough")
    @min_opset(14)
    def test_later_operator_is_translated_from_its_opset(self, conform: Conform) -> None:
        model = exported_as(conform, "ONNX_FALLTHROUGH", torch.triu, randn(3, 4))
        graph.assert_has(model, "Trilu")
        graph.assert_lacks(model, f"{ATEN}::triu")

    @needs("fallthrough")
    def test_custom_operator_keeps_its_domain(self, conform: Conform) -> None:
        args = (randn(3), randn(3))
        model = exported_as(conform, "ONNX_FALLTHROUGH", custom_operators.untranslated, args)
        graph.assert_operators(model, ["onnxconform::untranslated"])
        assert "onnxconform" in [opset.domain for opset in model.opset_import]

    @needs("fallthrough")
    def test_compiled_operator_keeps_its_domain(self, conform: Conform) -> None:
        library = compiled_operator.library()
        if library is None:
            pytest.skip("needs a C++ compiler that can build against torch")
        model = exported_as(
            conform, "ONNX_FALLTHROUGH", lambda x: compiled_operator.doubled(library, x), randn(3)
        )
        graph.assert_operators(model, ["onnxconform_cpp::doubled"])

    @needs("fallthrough")
    @max_opset(9)
    def test_quantization_falls_through(self, conform: Conform) -> None:
        """ONNX has operators for this from opset 10."""

        def model(x: Tensor) -> Tensor:
            return torch.quantize_per_tensor(x, 0.1, 3, torch.quint8).dequantize()

        exported = exported_as(conform, "ONNX_FALLTHROUGH", model, randn(2, 3))
        graph.assert_has(exported, f"{ATEN}::quantize_per_tensor", f"{ATEN}::dequantize")

    @needs("fallthrough")
    @needs("scripting")
    @max_opset(10)
    def test_list_falls_through(self, conform: Conform) -> None:
        """ONNX has sequences from opset 11."""
        model = exported_as(conform, "ONNX_FALLTHROUGH", scripted(ListOfTensors()), randn(3))
        graph.assert_has(model, "prim::ListConstruct")

    @each_unmapped
    def test_unmapped_operator_is_refused(self, conform: Conform, name: str) -> None:
        assert_refused_by_name(conform, name, getattr(torch, name), torch.rand(3))

    def test_custom_operator_is_refused(self, conform: Conform) -> None:
        args = (randn(3), randn(3))
        assert_refused_by_name(conform, "untranslated", custom_operators.untranslated, args)

    @needs("symbolics")
    def test_custom_operator_with_symbolic(self, conform: Conform) -> None:
        conform(custom_operators.squared_difference, (randn(2, 3), randn(2, 3)))

    @needs("translations")
    def test_custom_operator_with_translation(self, conform: Conform) -> None:
        operator = torch.ops.onnxconform.squared_difference.default
        table = {operator: custom_operators.squared_difference_translation}
        conform(
            custom_operators.squared_difference,
            (randn(2, 3), randn(2, 3)),
            export_options={"custom_translation_table": table},
        )
