"""What one check of a test has measured, as it is kept in a record."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from onnxconform.core.accuracy import Metrics
from onnxconform.core.result import Coverage, Result


@dataclass(frozen=True)
class Measurement:
    metrics: Mapping[str, Metrics]
    """By the path of each output."""
    coverage: Coverage

    @classmethod
    def of(cls, result: Result) -> Measurement:
        return cls(dict(result.metrics), result.coverage)

    def to_json(self) -> dict[str, Any]:
        metrics = {path: _written(each) for path, each in self.metrics.items()}
        sizes = {name: list(each) for name, each in self.coverage.sizes.items()}
        lists = {"sizes": sizes, "untested": list(self.coverage.untested)}
        return {"metrics": metrics, "coverage": _written(self.coverage) | lists}

    @classmethod
    def from_json(cls, written: Mapping[str, Any]) -> Measurement:
        """It passes over fields that a later release has added."""
        metrics = {path: _metrics(each) for path, each in dict(written["metrics"]).items()}
        coverage = Coverage(**_known(written["coverage"], Coverage))
        return cls(
            metrics,
            dataclasses.replace(
                coverage,
                sizes={name: tuple(each) for name, each in dict(coverage.sizes).items()},
                untested=tuple(coverage.untested),
                worst_error=float(coverage.worst_error),
            ),
        )


def _written(fields: Metrics | Coverage) -> dict[str, Any]:
    return {name: _number(x) if isinstance(x, float) else x for name, x in vars(fields).items()}


def _number(value: float) -> float | str:
    """JSON has no infinity and no NaN, so those are "inf", "-inf" and "nan"."""
    return float(value) if math.isfinite(value) else str(float(value))


def _metrics(written: Any) -> Metrics:
    top1 = None if written["top1"] is None else float(written["top1"])
    numbers = {name: float(written[name]) for name in ("max_abs", "cosine", "sqnr_db")}
    return Metrics(**numbers, top1=top1)


def _known(written: Any, kind: type) -> dict[str, Any]:
    names = {field.name for field in dataclasses.fields(kind)}
    return {name: value for name, value in dict(written).items() if name in names}
