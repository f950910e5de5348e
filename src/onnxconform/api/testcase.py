"""`TestCase`: a base class for `unittest` suites, which takes the keywords of PyTorch's tests."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import re
import sys
import unittest
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar, Unpack

import numpy as np
import torch

from onnxconform.api.check import export_task
from onnxconform.api.marks import reason_to_skip
from onnxconform.backends.interface import Backend
from onnxconform.comparison.allowances.allowance import Allowance
from onnxconform.comparison.comparators import Allclose
from onnxconform.comparison.judgements import Compared, Excuse, Excused, InputRecord, Judgement
from onnxconform.comparison.run import Run
from onnxconform.core.compare import Output
from onnxconform.core.errors import UsageError, describe, headline
from onnxconform.core.result import Result, about
from onnxconform.core.tolerance import Array, is_inexact
from onnxconform.execution.runner import run_task
from onnxconform.execution.task import Task
from onnxconform.exporters.interface import Exporter, default_opset_of, resolve_exporter
from onnxconform.graph.reading import require_known_opset
from onnxconform.graph.text import canonical
from onnxconform.options.keywords import CheckOptions
from onnxconform.options.parsed import Options
from onnxconform.pytorch.calls.arguments import Call, is_scripted
from onnxconform.pytorch.state.process import preserved_random_state, seed_from
from onnxconform.pytorch.wrappers import as_module
from onnxconform.verifier.check import Check

TestClass = TypeVar("TestClass", bound="type[TestCase]")


class TestCase(unittest.TestCase):
    """Set the class attributes, and call `run_test` in each test."""

    exporter: Any = "dynamo"
    opset_version: int | None = None
    keep_initializers_as_inputs: bool = False
    is_script: bool = False
    """Whether the model is scripted before it is exported."""
    is_script_test_enabled: bool = True
    is_trace_test_enabled: bool = True
    check_shape: bool = True
    check_dtype: bool = True

    def setUp(self) -> None:
        self._skip_unless_applicable()
        self.enterContext(preserved_random_state())
        seed_from(self._testMethodName)

    def run_test(
        self,
        model: Any,
        input: Any = None,
        kwargs: Mapping[str, Any] | None = None,
        *,
        use_gpu: bool = False,
        batch_size: int = 2,
        fixed_batch_size: bool = False,
        example_outputs: Any = None,
        **options: Unpack[PortedOptions],
    ) -> Result:
        """`run_model_test` with the class's settings, and with the keywords of PyTorch's tests.

        Without `input` or `kwargs`, the input is a batch of `batch_size` random images. `use_gpu`
        means CUDA, and skips the test where there is none. What has no effect here gets a note.
        """
        __tracebackhide__ = True
        self._skip_unless_applicable()  # Again, for a subclass whose setUp replaces this one's.
        if not (self.is_script_test_enabled if self.is_script else self.is_trace_test_enabled):
            self.skipTest(f"is_{'script' if self.is_script else 'trace'}_test_enabled is False")
        if use_gpu and not _cuda_works():
            self.skipTest("use_gpu is set, and CUDA does not start")
        given = {name: getattr(self, name, None) for name in _CLASS_ATTRIBUTES} | {
            "exporter": self._exporter(),
            "opset_version": self.opset_version,
            "keep_initializers_as_inputs": self.keep_initializers_as_inputs,
            "providers": "cuda" if use_gpu else None,
            "input": input,
            "kwargs": kwargs,
            "fixed_batch_size": fixed_batch_size,
            "example_outputs": example_outputs,
        }
        notes: list[str] = []
        given = _translated(given | dict(options), notes)
        is_verbose = given.pop("verbose", False)
        result = self._result(model, given, batch_size, notes).noting(*notes)
        if is_verbose:
            print(result, canonical(result.model) if result.model else "", sep="\n")
        result.raise_for_failure()
        result.warn_of_notes()
        return result

    def _result(
        self, model: Any, given: dict[str, Any], batch_size: int, notes: list[str]
    ) -> Result:
        args, kwargs = given.pop("input", None), given.pop("kwargs", None)
        if args is None:
            args = () if kwargs else torch.randn(batch_size, 3, 224, 224)
        checks = {name: given.pop(name, True) for name in ("check_shape", "check_dtype")}
        if given.get("training") == torch.onnx.TrainingMode.PRESERVE:
            given["training"] = _present_mode(model)
        options = Options.parse(given)
        if self.is_script:
            model = _scripted(model, resolve_exporter(options.exporter))
        if options.dynamic_axes:
            axes = _used_axes(model, args, kwargs, options, notes)
            options = options.but(dynamic_axes=axes)
        if all(checks.values()):
            return run_task(export_task(model, args, kwargs, options), options.policy)
        task = _lenient_task(model, args, kwargs, options, **checks)
        return run_task(task, options.policy)

    def _exporter(self) -> Any:
        # A function among the class's attributes is not meant as a method.
        return vars(self).get("exporter", type(self).exporter)

    def _skip_unless_applicable(self) -> None:
        owners = (getattr(self, self._testMethodName, None), *type(self).__mro__)
        if marks := [mark for owner in owners for mark in getattr(owner, "pytestmark", ())]:
            exporter = resolve_exporter(self._exporter())
            opset = self.opset_version or default_opset_of(exporter)
            if reason := reason_to_skip(marks, opset, exporter.features):
                self.skipTest(reason)


def for_opsets(*opsets: int) -> Callable[[TestClass], TestClass]:
    """Replace a test class by one for each opset, named like `TestMine_opset17`."""
    if not opsets:
        raise UsageError("for_opsets needs at least one opset")
    for opset in opsets:
        require_known_opset(opset)

    def multiply(template: TestClass) -> TestClass:
        namespace = vars(sys.modules[template.__module__])
        tests = {
            name: test
            for name in dir(template)
            if name.startswith("test") and callable(test := inspect.getattr_static(template, name))
        }
        for opset in opsets:
            name = f"{template.__name__}_opset{opset}"
            origin = {"__module__": template.__module__, "_template": template}
            settings = {"opset_version": opset, "opsets": (opset,)}
            namespace[name] = type(name, (template,), tests | origin | settings)
        # The template keeps its name, for `super(Name, self)` and helpers, but has nothing to run.
        for name in tests:
            setattr(template, name, None)
        return template

    return multiply


@functools.cache
def _cuda_works() -> bool:
    try:
        Backend.resolve("onnxruntime", "cuda").require_working()
    except UsageError:
        return False
    return True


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
_CLASS_ATTRIBUTES = ("check_shape", "check_dtype", "ignore_none", *_NEEDLESS, *_REFUSED)


def _translated(given: Mapping[str, Any], notes: list[str]) -> dict[str, Any]:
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


def _scripted(model: Any, exporter: Exporter) -> Any:
    if "scripting" not in exporter.features:
        raise UsageError(f"is_script is set, but {exporter.name} exports no scripted modules here")
    try:
        return model if is_scripted(model) else torch.jit.script(model)
    except Exception as error:
        problem = headline(describe(error))
        raise UsageError(f"is_script is set, but scripting fails: {problem}") from error


def _present_mode(model: Any) -> bool:
    """What `TrainingMode.PRESERVE` comes to."""
    modes = {each.training for each in getattr(model, "modules", tuple)()}
    if len(modes) > 1:
        raise UsageError("TrainingMode.PRESERVE needs all of the model's submodules in one mode")
    return True in modes


def _used_axes(model: Any, args: Any, kwargs: Any, options: Options, notes: list[str]) -> Any:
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


def _lenient_task(
    model: Any, args: Any, kwargs: Any, options: Options, *, check_shape: bool, check_dtype: bool
) -> Task:
    if options.accept is not None:
        raise UsageError("with accept, check_shape and check_dtype must be True")
    lenient = _Lenient(options.tolerance, check_shape=check_shape, check_dtype=check_dtype)
    task = export_task(model, args, kwargs, options, is_plain=False)
    return task.altered(partial(Check.but, comparator=lenient))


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
