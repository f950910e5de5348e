"""The targets of the cases, each of which has an opset of its own."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace

from onnxconform.core.target import USUAL_OPSET, format_opsets
from onnxconform.exporters.interface import NoExporter
from onnxconform.nodes.cases import NodeCase, generated_cases
from onnxconform.nodes.opsets import nearest_opset
from onnxconform.options.matrix import Cell, Matrix


@dataclass(frozen=True, kw_only=True)
class NodeCell(Cell):
    case: NodeCase

    @property
    def label(self) -> str:
        return f"{self.case.name}-{self.target}"


class NodeMatrix(Matrix):
    """Exporters and initializer styles do not count: the cases have neither."""

    @classmethod
    def of(cls, matrix: Matrix) -> NodeMatrix:
        whole = cls(**vars(matrix))
        return replace(whole, exporters=(NoExporter,), initializers=Matrix.initializers)

    def cells_of(self, usual: Mapping[NodeCase, int]) -> list[NodeCell]:
        cells_at = functools.cache(lambda opsets: replace(self, opsets=opsets).cells())
        return [
            NodeCell(cell.target, cell.exporter, cell.options, case=case)
            for case, opset in usual.items()
            for cell in cells_at(self.opsets or (max(opset, NoExporter.opsets[0]),))
        ]

    def _exports_described(self) -> list[str]:
        if self.opsets:
            opsets = format_opsets(self._opsets_of(NoExporter()))
            return [f"ONNX's node cases at opset {opsets}, where they mean the same"]
        return [f"ONNX's node cases at opset {USUAL_OPSET}, or the nearest that each allows"]


@functools.cache
def usual_opsets() -> dict[NodeCase, int]:
    """Every case, with the opset at which it runs if none is asked for.

    ONNX's own is its operator's latest, which few runtimes have, and which releases change.
    """
    return {case: nearest_opset(case, USUAL_OPSET) for case in generated_cases()}
