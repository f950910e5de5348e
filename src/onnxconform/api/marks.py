"""Marks that say when a test applies. They work on pytest's tests and unittest's alike."""

from __future__ import annotations

from collections.abc import Collection, Iterable

import pytest


def min_opset(opset: int) -> pytest.MarkDecorator:
    """Skip a test, a class or a `pytest.param` below this opset."""
    return pytest.mark.onnx_min_opset(opset)


def max_opset(opset: int) -> pytest.MarkDecorator:
    """Skip a test, a class or a `pytest.param` above this opset."""
    return pytest.mark.onnx_max_opset(opset)


def needs(feature: str) -> pytest.MarkDecorator:
    """Skip a test for exporters that do not declare this feature."""
    return pytest.mark.onnx_needs(feature)


def reason_to_skip(
    marks: Iterable[pytest.Mark], opset: int, features: Collection[str]
) -> str | None:
    for mark in marks:
        if mark.name == "onnx_min_opset" and opset < mark.args[0]:
            return f"needs opset {mark.args[0]} or later"
        if mark.name == "onnx_max_opset" and opset > mark.args[0]:
            return f"needs opset {mark.args[0]} or earlier"
        if mark.name == "onnx_needs" and mark.args[0] not in features:
            return f"needs an exporter with the feature {mark.args[0]!r}"
    return None
