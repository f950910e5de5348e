"""What the targets of one case share: an export, dynamo's capture, and eager's runs.

Capturing and decomposing are three quarters of a warm export. They know nothing of the opset but
which operators have a translation in it, and nothing of the style of initializers.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple
from unittest import mock

import torch

from onnxconform.exporters.cache.warm import place_of
from onnxconform.pytorch.observer import ObservationCache
from onnxconform.verifier.source import ExportOutcome

_CORE = "torch.onnx._internal.exporter._core"
_DECOMPOSE = "_prepare_exported_program_for_export"
# A test may check several models, and what is kept of each holds a copy of its weights.
_MOST_MODELS = 4


@dataclass
class Capture:
    """What an export of one model has come to, for its later exports. At first it is empty."""

    program: Any = None
    decomposed: Any = None
    error: Exception | None = None
    """What one of the two steps raised."""
    translated: frozenset[object] = frozenset()
    """The operators that had a translation, and so were not decomposed."""
    converted: tuple[int, Any] | None = None
    """The last opset, and the program in ONNX. The style of initializers is up to saving it."""

    def serves(self, translated: frozenset[object]) -> bool:
        """Whether both steps would come out the same with these translations."""
        if self.decomposed is None and self.error is None:
            return False
        if self.program is None or translated == self.translated:
            return True
        # An operator that was not to be decomposed is in one of the graphs, if it came up at all.
        return (
            self.error is None
            and translated < self.translated
            and (self.translated - translated).isdisjoint(self._operators())
        )

    def clear(self) -> None:
        vars(self).update(vars(Capture()))

    def _operators(self) -> set[object]:
        modules = (m for p in (self.program, self.decomposed) for m in p.graph_module.modules())
        graphs = (module.graph for module in modules if isinstance(module, torch.fx.GraphModule))
        return {node.target for graph in graphs for node in graph.nodes}


class SharingCapture(contextlib.ExitStack):
    """A context in which a dynamo export starts from this capture if it can, and else fills it."""

    def __init__(self, capture: Capture | None) -> None:
        super().__init__()
        self._is_on, self._capture = capture is not None, capture or Capture()
        self.used = False
        self.notes: list[str] = []

    def __enter__(self) -> SharingCapture:
        super().__enter__()
        if not self._is_on:
            return self
        core = _core()
        if isinstance(core, str):
            self.notes.append(f"exports are slow: no capture is shared, since {core}")
            return self
        for name, stand_in in (("export", self._export), (_DECOMPOSE, self._decompose)):
            patched = functools.partial(stand_in, getattr(core, name))
            self.enter_context(mock.patch.object(core, name, patched))
        return self

    def _export(self, real: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
        capture = self._capture
        translated = frozenset(each[0].fx_target for each in kwargs["registry"].functions.values())
        opset = kwargs.get("opset_version")  # Older versions convert to it afterwards, in place.
        self.used = capture.serves(translated)
        if not self.used:
            capture.clear()
            capture.translated = translated
        elif capture.error:
            raise capture.error
        elif capture.converted and capture.converted[0] == opset:
            return capture.converted[1]
        try:
            converted = real(capture.program if self.used else model, *args, **kwargs)
        except Exception as error:
            capture.error = error if capture.decomposed is None else None
            raise
        capture.converted = None if opset is None else (opset, converted)
        return converted

    def _decompose(self, real: Callable[..., Any], program: Any, *, registry: Any) -> Any:
        if not self.used:
            self._capture.program = program
            self._capture.decomposed = real(program, registry=registry)
        return self._capture.decomposed


@functools.cache
def _core() -> Any:
    """The exporter's module, or why it is not the one that this was written for."""
    try:
        core, _ = place_of(_CORE, _DECOMPOSE, ["exported_program", "registry"])
        if inspect.signature(core.export).parameters["registry"].kind.name != "KEYWORD_ONLY":
            raise TypeError("export takes other parameters")
    except Exception as error:
        return f"it does not recognise torch {torch.__version__} ({error})"
    return core


class SharingGroup(NamedTuple):
    """Checks that come one after another, and may share work where their requests are identical."""

    name: str
    spans_targets: bool = False
    """Whether they may differ in their opset and style of initializers, besides their backend."""
    is_settled: bool = False
    """Whether none of the user's code runs between them, so that torch stays as it is."""


@dataclass
class SharedWork:
    """The work on one request for an export, but for its opset and its style of initializers."""

    capture: Capture | None = None
    runs: ObservationCache | None = None
    last_export: tuple[object, ExportOutcome] | None = None
    """The last opset and style of initializers, and what came of them."""


_group: SharingGroup | None = None
_kept: dict[str, SharedWork] = {}


def shared_work(
    group: SharingGroup | None, digest: str | None, *, captures: bool
) -> SharedWork | None:
    """The same object for the same digest, until a check of another group, or of none, comes."""
    global _group
    if group != _group:
        _group = group
        _kept.clear()
    if digest is None or (digest not in _kept and len(_kept) >= _MOST_MODELS):
        return None
    new = SharedWork(Capture(), ObservationCache()) if captures else SharedWork()
    return _kept.setdefault(digest, new)
