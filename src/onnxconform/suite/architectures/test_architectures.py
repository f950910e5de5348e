"""Each architecture of the catalog, exported as transformers builds it."""

from __future__ import annotations

from collections.abc import Iterable

import pytest
from torch import nn

from onnxconform.core.packages import version_of
from onnxconform.suite.architectures.architecture import Architecture
from onnxconform.suite.architectures.catalog import CATALOG, GENERATORS
from onnxconform.suite.support import Conform, each


def each_of(architectures: Iterable[Architecture]) -> pytest.MarkDecorator:
    return each("architecture", **{row.model_type: row for row in architectures})


def built(architecture: Architecture) -> nn.Module:
    """A skip, so that the case ids are the same with every version of transformers."""
    if not architecture.is_installed:
        pytest.skip(f"transformers {version_of('transformers')} has no {architecture.model_type}")
    return architecture.build()


@pytest.mark.onnx_architectures
class TestArchitectures:
    @each_of(CATALOG)
    def test_forward(self, conform: Conform, architecture: Architecture) -> None:
        arguments = {**architecture.example(), **architecture.flags}
        conform(built(architecture), (), arguments, dynamic_axes=architecture.dynamic_axes)

    @each_of(GENERATORS)
    def test_generation(self, conform: Conform, architecture: Architecture) -> None:
        # The prompt is shorter than a sliding window, and the steps lead past it.
        conform.generation(
            built(architecture), architecture.example()["input_ids"][:1, :3], steps=6
        )
