"""Seeing which of torch's exporters an export calls, and their graphs before optimization."""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from unittest import mock

import torch

from onnxconform.verifier.workspace import Used, Workspace

_TORCHSCRIPT = "torch.onnx._internal.torchscript_exporter.utils"
_DYNAMO = "torch.onnx._internal.exporter._compat"


class ExporterWatch(contextlib.ExitStack):
    """A context for an export by one of a family, or by any other, which may call either."""

    def __init__(self, family: str | None, workspace: Workspace) -> None:
        super().__init__()
        self._family, self._workspace = family, workspace
        self.used = Used()

    def __enter__(self) -> ExporterWatch:
        super().__enter__()
        if not self._workspace.records_operators:
            return self
        if self._family != "dynamo":
            utils = importlib.import_module(_TORCHSCRIPT)
            self._before(utils, "_export", lambda *_: self._saw(exporter="torchscript"))
            # It is the first step after the translation.
            self._before(
                utils, "_set_input_and_output_names", lambda graph, *_: self._saw(_kinds(graph))
            )
        if self._family != "torchscript":
            compat = importlib.import_module(_DYNAMO)
            self._before(compat, "export_compat", lambda *_: self._saw(exporter="dynamo"))
            self._before(torch.onnx.ONNXProgram, "optimize", lambda x: self._saw(_types(x.model)))
        return self

    def _before(self, owner: Any, name: str, look: Callable[..., None]) -> None:
        real = getattr(owner, name)

        @functools.wraps(real)
        def watched(*args: Any, **kwargs: Any) -> Any:
            look(*args)
            return real(*args, **kwargs)

        self.enter_context(mock.patch.object(owner, name, watched))

    def _saw(self, operators: Iterable[str] = (), exporter: str = "") -> None:
        is_wrapped = exporter and self._family is None
        self.used |= Used(dict.fromkeys(operators, ()), frozenset([exporter] if is_wrapped else ()))
        if is_wrapped:  # At once, since that exporter may crash.
            self._workspace.report(self.used)


def _kinds(block: Any) -> Iterator[str]:
    """The standard operators in a graph of TorchScript's."""
    for node in block.nodes():
        namespace, _, name = node.kind().partition("::")
        if namespace == "onnx":
            yield name
        for inner in node.blocks() if name in ("If", "Loop") else ():
            yield from _kinds(inner)


def _types(model: Any) -> Iterator[str]:
    """Those in a model of onnx-ir's."""
    for graph in (model.graph, *model.functions.values()):
        yield from (node.op_type for node in graph.all_nodes() if not node.domain)
