"""Each architecture of the catalog, exported as transformers builds it."""

from __future__ import annotations

from collections.abc import Iterable

import pytest
from torch import nn

from onnxconform.api.keywords import CheckOptions
from onnxconform.core.versions import version_of
from onnxconform.suite.architectures.architecture import Architecture
from onnxconform.suite.architectures.catalog import CATALOG
from onnxconform.suite.support import Conform, each

# transformers gathers hidden states by a registry that a model's constructor fills, so a model
# that needs them does not work in a process that has only unpickled it.
_NOT_ISOLATED = {"segformer"}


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
        options: CheckOptions = {"dynamic_axes": architecture.dynamic_axes}
        if architecture.model_type in _NOT_ISOLATED:
            options["isolate"] = False
        conform(built(architecture), (), arguments, **options)
