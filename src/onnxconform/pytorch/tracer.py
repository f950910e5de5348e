"""A run under TorchScript's tracer, where sizes are tensors too, to see all that leaves one."""

from __future__ import annotations

import contextlib
import copy
import os
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch.utils.weak import WeakIdKeyDictionary

from onnxconform.core.places import Frozen, Place, Site
from onnxconform.core.sample import Occurrence
from onnxconform.pytorch.calls.arguments import Call
from onnxconform.pytorch.calls.outputs import to_numpy
from onnxconform.pytorch.modes.paths import ESCAPES, SIZE_READS, SPLITS, CutShort
from onnxconform.pytorch.modes.submodules import SubmoduleStack
from onnxconform.pytorch.modes.watcher import Watcher, calling_frame, operands, site_of
from onnxconform.verifier.references import Escape

T = TypeVar("T")
# These copy the numbers out of any tensors that they are given.
_CONSTRUCTORS = frozenset({"tensor", "as_tensor", "new_tensor"})
_RANKS = frozenset({"dim", "ndim"})
_MOST_VISITS = 1 << 16


def under_the_tracer(model: torch.nn.Module, call: Call, run: Callable[[Call], T]) -> T | None:
    """What `run`, which calls the model, gives in an export of it. None if it raises."""
    traced, mode = _Traced(model, call, run), torch.onnx.TrainingMode.PRESERVE
    with contextlib.suppress(CutShort):
        torch.onnx.export(traced, tuple(call.tensors), os.devnull, dynamo=False, training=mode)
    return traced.result


class _Traced(torch.nn.Module, Generic[T]):
    """It ends its own export once the model has returned."""

    def __init__(self, model: torch.nn.Module, call: Call, run: Callable[[Call], T]) -> None:
        super().__init__()
        self.model, self._call, self._run = model, call, run
        self.result: T | None = None

    def forward(self, *tensors: torch.Tensor) -> None:
        # Not every model can be traced, least of all with values that were meant for other inputs.
        with contextlib.suppress(Exception):
            self.result = self._run(self._call.with_tensors(tensors))
        raise CutShort


class EscapeRecorder(Watcher):
    """Python gets the `kept` values in place of its own, as in an export made on other inputs."""

    def __init__(self, model: torch.nn.Module, kept: Mapping[Occurrence, Any]) -> None:
        super().__init__()
        self.escapes: dict[Occurrence, Escape] = {}
        self.raised_at: Site | None = None
        self._kept = kept
        self._visits: Counter[Site] = Counter()
        self._sizes = WeakIdKeyDictionary()
        """The tensors that are computed from sizes alone."""
        self._submodules = SubmoduleStack(model)

    def call(self, name: str, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            result = func(*args, **kwargs)
        except Exception:
            self.raised_at = site_of(calling_frame()[0])
            raise
        read = operands(args[1:] if name == "new_tensor" else args)
        is_of_sizes = bool(read) and all(x in self._sizes for x in read)
        if is_of_sizes or name in SIZE_READS:
            self._sizes.update(dict.fromkeys(operands([result])))
        is_copied = name in _CONSTRUCTORS and read and result is not read[0]
        if not (name in ESCAPES or name in SPLITS or name in _RANKS or is_copied):
            return result
        frame, is_direct = calling_frame()
        # Exporters know the decisions in torch's own layers, but not an index into a `ModuleList`.
        if frame is None or not (is_direct or name == "__index__"):
            return result
        frozen = _kind(name, result, is_of_sizes)
        place = Place("", site_of(frame), self._submodules.current, frozen=frozen)
        if name in SPLITS:  # The tracer keeps the number of parts.
            count = self._escape(place, len(result))
            return tuple(result[n] for n in range(count))
        if is_copied:
            return result.new_tensor(self._escape(place, to_numpy(result)))
        return self._escape(place, result)

    def _escape(self, place: Place, value: Any) -> Any:
        assert place.site is not None
        occurrence = place.site, self._visits[place.site]
        self._visits[place.site] += 1
        if len(self.escapes) > _MOST_VISITS:  # A kept value may make a loop endless.
            raise CutShort
        self.escapes[occurrence] = Escape(place, copy.deepcopy(value))
        return copy.deepcopy(self._kept.get(occurrence, value))


def _kind(name: str, result: Any, is_of_sizes: bool) -> Frozen:
    if name in SPLITS:
        return Frozen.LOOP
    if name in _RANKS:
        return Frozen.RANK
    if isinstance(result, bool):
        return Frozen.BRANCH_ON_A_SIZE if is_of_sizes else Frozen.BRANCH
    if is_of_sizes:
        return Frozen.SIZE
    return Frozen.ARRAY if isinstance(result, np.ndarray) else Frozen.NUMBER
