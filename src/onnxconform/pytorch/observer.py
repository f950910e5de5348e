"""Watched eager runs, each of which gives an `Observation` or the operators that it calls."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from onnxconform.comparison.run import observed
from onnxconform.core.compare import Output, agree
from onnxconform.core.errors import describe, headline
from onnxconform.core.operators import Operators, merged, torch_operator
from onnxconform.core.sample import Decision, NamedValues, Observation, Sample, earlier_calls
from onnxconform.core.tolerance import Array
from onnxconform.pytorch.calls.outputs import flat_outputs, to_numpy
from onnxconform.pytorch.calls.tree import tensors_in
from onnxconform.pytorch.modes.outline import Outliner
from onnxconform.pytorch.modes.paths import CutShort, Forced, PathRecorder
from onnxconform.pytorch.modes.watcher import (
    AtTheDispatcher,
    DispatchMode,
    OperatorWatcher,
    Watcher,
    has_scripts,
    operands,
)
from onnxconform.pytorch.state.copies import Conversion, Copies, returned_by

_MOST_BYTES = 1 << 26
# A probe is given up after this many steps, and this many more for each of the example's.
_STEPS, _STEPS_PER_STEP = 20_000, 20
_LINES_PER_STEP = 10


class Observer:
    def __init__(
        self,
        copies: Copies,
        input_names: Sequence[str],
        compared: Callable[[list[Output]], list[Output]],
    ) -> None:
        """`compared` picks those of the model's outputs that the graph has."""
        self.why_unwatched = ""
        self._copies = copies
        self._input_names = input_names
        self._compared = compared
        self._usual: Observation | None = None

    @property
    def decisions(self) -> Sequence[Decision]:
        """The example's."""
        return self._usual.decisions if self._usual else ()

    @functools.cached_property
    def has_scripts(self) -> bool:
        return has_scripts(self._copies.model)

    def of_example(self, example: Sample, repeats: Callable[[], bool]) -> Observation:
        """Watching is trusted only if it leaves the outputs as they are, where eager `repeats`."""
        if self._usual is None:
            seen = self.observe(example.inputs)
            if seen.outputs is None:
                self.why_unwatched = headline(seen.error)
            elif not agree(_values(example.expected), _values(seen.outputs)) and repeats():
                self.why_unwatched = "it gives other outputs when it is watched"
            self._usual = self.observe(example.inputs) if self.why_unwatched else seen
        return self._usual

    def observe(
        self,
        inputs: NamedValues,
        convert: Conversion | None = None,
        watchers: Sequence[Watcher] = (),
        *,
        lines: bool = False,
        forced: Forced | None = None,
        below: OperatorWatcher | None = None,
    ) -> Observation:
        """`below` watches at the dispatcher."""
        is_outline = any(isinstance(watcher, Outliner) for watcher in watchers)
        in_scripts = bool(watchers) and not is_outline and self.has_scripts
        through = () if in_scripts else watchers
        recorder = PathRecorder(self._most_steps(lines), forced or {}, through)
        contexts: list[Any] = [*map(AtTheDispatcher, watchers if in_scripts else ()), recorder]
        contexts += [recorder.following_lines()] if lines else []
        contexts = [*filter(None, [below]), *(() if self.why_unwatched else contexts)]
        seen = recorder.seen
        with self._copies.lent(inputs, convert) as loan:
            tensors = dict(zip(self._input_names, loan.call.tensors, strict=True))
            recorder.begin(tensors)
            try:
                result = returned_by(loan.model, loan.call, 0, contexts)
                recorder.end(tensors_in(result))
                seen.outputs = None if is_outline else self._compared(flat_outputs(*result))
            except CutShort:
                seen.is_cut_short = True
            except Exception as error:
                seen.error, seen.is_refusal = describe(error), error is not recorder.operator_error
        seen.state_changed = tuple(loan.changed)
        if (outputs := seen.outputs) is not None:
            if self._usual is None:
                seen.lost_writes = _lost_writes(inputs, tensors, _values(outputs))
            if not seen.work:  # It is scripted, or is not watched.
                seen.work = observed(lambda _: outputs, inputs).work
        return seen

    def _most_steps(self, lines: bool) -> float:
        if self._usual is None:
            return math.inf
        steps = _STEPS + _STEPS_PER_STEP * len(self._usual.path)
        return steps * _LINES_PER_STEP if lines else steps


def _values(outputs: Sequence[Output]) -> list[Array]:
    return [output.value for output in outputs]


def _lost_writes(
    before: NamedValues, after: Mapping[str, torch.Tensor], outputs: Sequence[Array]
) -> tuple[str, ...]:
    def same(first: Array, second: Array) -> bool:
        return first.size == second.size and first.tobytes() == second.tobytes()

    return tuple(
        name
        for name, tensor in after.items()
        if not any(same(to_numpy(tensor), kept) for kept in (before[name], *outputs))
    )


class ObservationCache:
    """Probes are seeded, so each target asks for much the same ones."""

    def __init__(self) -> None:
        self.operators: tuple[Operators, list[str]] | None = None
        """Those of the example, with the notes on them."""
        self._observations: dict[object, Observation] = {}
        self._room = _MOST_BYTES

    def recall(
        self, kind: str, inputs: NamedValues, observe: Callable[[], Observation]
    ) -> Observation:
        arrays = list(inputs.values())
        size = sum(array.nbytes for array in arrays)
        if earlier_calls(inputs) or size > _MOST_BYTES:
            return observe()
        key = kind, type(inputs), *((x.dtype, x.shape, x.strides, x.tobytes()) for x in arrays)
        if (seen := self._observations.get(key)) is None:
            seen = observe()
            size += sum(output.value.nbytes for output in seen.outputs or ())
            if size <= self._room:
                self._observations[key], self._room = seen, self._room - size
        return dataclasses.replace(seen)  # Its users tell one run from another by identity.

    def forget(self) -> None:
        self._observations, self._room = {}, _MOST_BYTES


def operators_called(copies: Copies, inputs: NamedValues, notes: list[str]) -> Operators:
    """The dispatcher sees `linear` in inference mode, and otherwise the `addmm` that it becomes."""
    whole, parts = _Recorder(), _Recorder()
    try:
        for recorder, mode in ((parts, contextlib.nullcontext()), (whole, torch.inference_mode())):
            with copies.fresh(inputs) as (model, call):
                returned_by(model, call, watchers=[mode, recorder])
    except Exception as error:
        notes.append(f"some ATen operators may not be recorded: {headline(describe(error))}")
        return merged([whole.seen, parts.seen])
    return merged([whole.seen, dict.fromkeys(parts.seen, ())])


def is_operator(name: str) -> bool:
    namespace, _, own_name = name.partition(".")
    return hasattr(getattr(torch.ops, namespace), own_name)


class _Recorder(DispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.seen: defaultdict[str, list[str]] = defaultdict(list)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "overloadpacket", func).__name__
        # The first argument of these only steers them.
        tensors = operands([result] if name in ("where", "cond") else [args, result])
        if tensors:
            dtypes = self.seen[torch_operator(func.namespace, name)]
            if (dtype := str(tensors[0].dtype).removeprefix("torch.")) not in dtypes:
                dtypes.append(dtype)
        return result
