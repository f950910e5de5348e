"""What a test gets when it asks for `conform`."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Unpack

import onnx

from onnxconform.api.exports import ExportTask
from onnxconform.api.generating import GenerationTask, generation_options
from onnxconform.api.keywords import CheckOptions, GenerationOptions, Options
from onnxconform.api.nodes import NodeTask
from onnxconform.api.observing import ObserveTask
from onnxconform.core.errors import UsageError
from onnxconform.core.result import Result
from onnxconform.core.target import Target
from onnxconform.core.tolerance import Array
from onnxconform.execution.policy import RunPolicy
from onnxconform.execution.runner import run_task
from onnxconform.execution.task import Task
from onnxconform.verifier.comparators import Allclose, Comparator, ShapesOnly


class Conform:
    """`run_model_test` for one target. Options given in a call come before the target's."""

    def __init__(
        self,
        target: Target,
        defaults: Mapping[str, Any],
        policy: RunPolicy,
        *,
        warm: bool,
        sharing_group: str | None,
    ) -> None:
        self.target = target
        self.results: list[Result] = []
        self._defaults = dict(defaults)
        self._policy = policy
        self._warm = warm
        self._sharing_group = sharing_group

    def __call__(
        self,
        model: Any,
        args: Any = (),
        kwargs: Mapping[str, Any] | None = None,
        **options: Unpack[CheckOptions],
    ) -> Result:
        __tracebackhide__ = True
        return self._check(model, args, kwargs, options, Allclose)

    def export(
        self,
        model: Any,
        args: Any = (),
        kwargs: Mapping[str, Any] | None = None,
        **options: Unpack[CheckOptions],
    ) -> onnx.ModelProto:
        """The model, valid and as it was asked for, but not run."""
        __tracebackhide__ = True
        exported = self._check(model, args, kwargs, options, None).model
        assert exported is not None
        return exported

    def draw(
        self,
        model: Any,
        args: Any = (),
        kwargs: Mapping[str, Any] | None = None,
        **options: Unpack[CheckOptions],
    ) -> tuple[Array, ...]:
        """The backend's outputs for a random model. Only dtypes and shapes are held to eager's."""
        __tracebackhide__ = True
        return self._check(model, args, kwargs, {"probe": False, **options}, ShapesOnly).outputs

    def generation(
        self,
        model: Any,
        input_ids: Any,
        attention_mask: Any = None,
        *,
        steps: int = 16,
        **options: Unpack[GenerationOptions],
    ) -> Result:
        """`check_generation` for this target, which raises unless the verdict is a pass."""
        __tracebackhide__ = True
        generation_options(options, steps)  # It refuses the options that only `check` takes.

        def task(parsed: Options) -> GenerationTask:
            return GenerationTask(model, input_ids, attention_mask, parsed, warm=self._warm)

        return self._run(task, {"probe": False, **options, "steps": steps})

    def observe(self, test: Callable[[Callable[..., onnx.ModelProto]], object]) -> None:
        """Call `test(export)`, in isolation, for assertions on what the exporter itself does.

        `export(model, args, **fields)` hands those very objects to the exporter, with these fields
        in its `ExportRequest`, and returns the model or raises what the exporter raises.
        """
        __tracebackhide__ = True
        self._run(lambda options: ObserveTask(test, options, self._warm), {})

    def node(
        self,
        operator: str,
        attributes: Mapping[str, Any],
        formula: Callable[..., Array],
        inputs: Sequence[Array],
        constants: Mapping[str, Array],
    ) -> None:
        """One ONNX node against a formula. It serves `TestNodes`, and is not public."""
        __tracebackhide__ = True
        self._run(lambda o: NodeTask(operator, attributes, formula, inputs, constants, o), {})

    @property
    def notes(self) -> list[str]:
        """The notes of the checks that have passed so far."""
        return [note for result in self.results if result.ok for note in result.notes]

    def _check(
        self,
        model: Any,
        args: Any,
        kwargs: Any,
        given: Mapping[str, Any],
        comparator: type[Comparator] | None,
    ) -> Result:
        __tracebackhide__ = True

        def task(options: Options) -> ExportTask:
            return ExportTask(
                model,
                args,
                kwargs,
                options,
                comparator=comparator,
                warm=self._warm,
                sharing_group=self._sharing_group,
            )

        return self._run(task, given)

    def _run(self, task_for: Callable[[Options], Task], given: Mapping[str, Any]) -> Result:
        __tracebackhide__ = True
        in_process = {"timeout": None} if given.get("isolate") is False else {}
        try:
            options = Options.parse({**self._defaults, **in_process, **given})
            result = run_task(task_for(options), self._policy_for(options))
        except UsageError as error:
            raise error.with_traceback(None) from error.__cause__  # Our frames would bury it.
        self.results.append(result)
        result.raise_for_failure()
        return result

    def _policy_for(self, options: Options) -> RunPolicy:
        policy = self._policy
        # Subtests go on after a failure, and each needs a bundle of its own.
        if earlier := sum(result.bundle is not None for result in self.results):
            policy = dataclasses.replace(policy, title=f"{policy.title}-{earlier + 1}")
        return options.applied_to(policy)
