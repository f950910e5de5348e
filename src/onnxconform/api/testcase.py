"""A base class for `unittest`-style suites."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import sys
import unittest
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, Unpack

import torch

from onnxconform.api import ported_tests
from onnxconform.api.check import ExportTask
from onnxconform.api.marks import reason_to_skip
from onnxconform.api.ported_tests import PortedOptions
from onnxconform.backends.interface import Backend
from onnxconform.core.errors import UsageError
from onnxconform.core.result import Result
from onnxconform.execution.runner import run_task
from onnxconform.exporters.interface import default_opset_of, resolve_exporter
from onnxconform.graph.reading import require_known_opset
from onnxconform.graph.text import canonical
from onnxconform.options.keywords import Options
from onnxconform.pytorch.state.process import preserved_random_state, seed_from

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
        given = {name: getattr(self, name, None) for name in ported_tests.CLASS_ATTRIBUTES} | {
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
        given = ported_tests.translated(given | dict(options), notes)
        is_verbose = given.pop("verbose", False)
        task = self._task(model, given, batch_size, notes)
        result = run_task(task, task.options.policy).noting(*notes)
        if is_verbose:
            print(result, canonical(result.model) if result.model else "", sep="\n")
        result.raise_for_failure()
        result.warn_of_notes()
        return result

    def _task(
        self, model: Any, given: dict[str, Any], batch_size: int, notes: list[str]
    ) -> ExportTask:
        args, kwargs = given.pop("input", None), given.pop("kwargs", None)
        if args is None:
            args = () if kwargs else torch.randn(batch_size, 3, 224, 224)
        checks = {name: given.pop(name, True) for name in ("check_shape", "check_dtype")}
        if given.get("training") == torch.onnx.TrainingMode.PRESERVE:
            given["training"] = ported_tests.present_mode(model)
        options = Options.parse(given)
        if self.is_script:
            model = ported_tests.scripted(model, resolve_exporter(options.exporter))
        if options.dynamic_axes:
            axes = ported_tests.used_axes(model, args, kwargs, options, notes)
            options = dataclasses.replace(options, dynamic_axes=axes)
        if all(checks.values()):
            return ExportTask(model, args, kwargs, options)
        return ported_tests.LenientTask(model, args, kwargs, options, **checks)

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
