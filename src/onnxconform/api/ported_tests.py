"""The keywords and class attributes of PyTorch's own ONNX tests, in terms of a check."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from onnxconform.api.check import ExportTask
from onnxconform.comparison.allowances.allowance import Allowance
from onnxconform.comparison.comparators import Allclose
from onnxconform.comparison.judgements import Compared, Excuse, Excused, InputRecord, Judgement
from onnxconform.comparison.run import Run
from onnxconform.core.compare import Output
from onnxconform.core.errors import UsageError, describe, headline
from onnxconform.core.result import about
from onnxconform.core.tolerance import Array, is_inexact
from onnxconform.exporters.interface import Exporter
from onnxconform.options.keywords import CheckOptions, Options
from onnxconform.pytorch.calls.arguments import Call, is_scripted
from onnxconform.pytorch.wrappers import as_module
from onnxconform.verifier.check import Check
from onnxconform.verifier.workspace import Workspace


class PortedOptions(CheckOptions, total=False):
    input_args: Any
    input_kwargs: Mapping[str, Any] | None
    additional_test_inputs: Iterable[Any] | None
    remained_onnx_input_idx: Sequence[int] | Mapping[str, Sequence[int] | None] | None
    check_shape: bool
    check_dtype: bool
    ignore_none: bool
    verbose: bool


_SYNONYMS = {
    "input_args": "input",
    "input_kwargs": "kwargs",
    "additional_test_inputs": "test_with_inputs",
}
_NEEDLESS = {
    "fixed_batch_size": "an axis is fixed unless it is in dynamic_axes",
    "example_outputs": "no exporter needs them",
    "remained_onnx_input_idx": "inputs are fed by name, so the graph may drop any",
    "onnx_shape_inference": "the exporter always infers shapes",
}
_REFUSED = {
    "acceptable_error_percentage": "use accept=lambda expected, actual: ... in its place",
    "ort_backend": "use providers in its place",
    "ort_providers": "use providers in its place",
}
CLASS_ATTRIBUTES = ("check_shape", "check_dtype", "ignore_none", *_NEEDLESS, *_REFUSED)


def translated(given: Mapping[str, Any], notes: list[str]) -> dict[str, Any]:
    """Under our names, and without those that have no effect here, which get a note."""
    own = {name: value for name, value in given.items() if value is not None}
    for theirs, ours in _SYNONYMS.items():
        if theirs in own and ours in own:
            raise UsageError(f"{theirs} is another name for {ours}; give only one of them")
        if theirs in own:
            own[ours] = own.pop(theirs)
    if refused := min(own.keys() & _REFUSED.keys(), default=None):
        raise UsageError(f"{refused} is not supported; {_REFUSED[refused]}")
    for name, reason in _NEEDLESS.items():
        if own.pop(name, False) is not False:
            notes.append(f"{name} has no effect: {reason}")
    if not own.pop("ignore_none", True):
        notes.append("ignore_none=False has no effect: None and an empty optional are passed over")
    return own


def scripted(model: Any, exporter: Exporter) -> Any:
    if "scripting" not in exporter.features:
        raise UsageError(f"is_script is set, but {exporter.name} exports no scripted modules here")
    try:
        return model if is_scripted(model) else torch.jit.script(model)
    except Exception as error:
        problem = headline(describe(error))
        raise UsageError(f"is_script is set, but scripting fails: {problem}") from error


def present_mode(model: Any) -> bool:
    """What `TrainingMode.PRESERVE` comes to."""
    modes = {each.training for each in getattr(model, "modules", tuple)()}
    if len(modes) > 1:
        raise UsageError("TrainingMode.PRESERVE needs all of the model's submodules in one mode")
    return True in modes


def used_axes(model: Any, args: Any, kwargs: Any, options: Options, notes: list[str]) -> Any:
    """PyTorch only warns of a key of `dynamic_axes` that names no input or output."""
    axes, outputs = options.dynamic_axes, options.output_names
    if not isinstance(axes, Mapping):
        return axes
    call = Call.of(as_module(model), args, kwargs, options.input_names)
    names = {*call.input_names(options.input_names, outputs), *outputs}
    unused = [key for key in axes if key not in names and not re.fullmatch(r"output_\d+", str(key))]
    for key in unused:  # It may be a slip that leaves an axis fixed.
        notes.append(
            about("dynamic_axes[", repr(key), "] has no effect: it names no input or output")
        )
    return {key: value for key, value in axes.items() if key not in unused}


@dataclass(frozen=True, kw_only=True)
class LenientTask(ExportTask):
    check_shape: bool
    check_dtype: bool

    @property
    def is_a_plain_check(self) -> bool:
        return False

    def check(self, workspace: Workspace) -> Check:
        if self.options.accept is not None:
            raise UsageError("with accept, check_shape and check_dtype must be True")
        lenient = _Lenient(
            self.options.tolerance, check_shape=self.check_shape, check_dtype=self.check_dtype
        )
        return super().check(workspace).but(comparator=lenient)


@dataclass(frozen=True)
class _Unchecked(Allowance):
    """What a ported test has said that it does not check."""

    attribute: str

    def note(self, excuse: Excuse, record: InputRecord) -> str:
        return (
            f"check_{self.attribute}=False allows {excuse.output} ({self.attribute} {excuse.cause})"
        )

    def topic(self, excuse: Excuse) -> Hashable:
        return self, excuse.output


@dataclass(frozen=True)
class _Lenient(Allclose):
    """It broadcasts outputs against each other, or converts them, and notes that it did."""

    check_shape: bool = True
    check_dtype: bool = True

    def judge(self, run: Run) -> Judgement:
        excuses: list[Excuse] = []
        if len(run.actual) == len(run.expected):
            pairs = list(self._aligned(run, excuses))
            run = dataclasses.replace(
                run, expected=[out for out, _ in pairs], actual=[got for _, got in pairs]
            )
        judgement = super().judge(run)
        if excuses and isinstance(judgement, Compared | Excused):
            own = judgement.excuses if isinstance(judgement, Excused) else ()
            return Excused([*excuses, *own], judgement.error)
        return judgement

    def _aligned(self, run: Run, excuses: list[Excuse]) -> Iterator[tuple[Output, Array]]:
        for output, got in zip(run.expected, run.actual, strict=True):
            wanted = output.value
            if not self.check_shape and got.shape != wanted.shape and _broadcast(wanted, got):
                excuses.append(Excuse(_Unchecked("shape"), output.path, 0, 0.0, str(got.shape)))
                wanted, got = np.broadcast_arrays(wanted, got)
            if not self.check_dtype and got.dtype != wanted.dtype:
                excuses.append(Excuse(_Unchecked("dtype"), output.path, 0, 0.0, str(got.dtype)))
                # Casting floats to integers would hide their fractions.
                common = wanted.dtype if is_inexact(wanted) else np.result_type(wanted, got)
                wanted, got = wanted.astype(common), got.astype(common)
            yield dataclasses.replace(output, value=wanted), got


def _broadcast(first: Array, second: Array) -> bool:
    """An empty result would compare nothing."""
    sizes = zip(reversed(first.shape), reversed(second.shape), strict=False)
    return all(a == b or 1 in (a, b) for a, b in sizes) and bool(first.size) == bool(second.size)
