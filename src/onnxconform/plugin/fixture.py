"""What a test gets when it asks for `conform`."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Unpack, cast

import onnx

from onnxconform.api.check import export_task
from onnxconform.api.check_generation import generation_task
from onnxconform.api.compare import compare_task
from onnxconform.api.observe import observe_task
from onnxconform.api.run_node import node_check
from onnxconform.api.verify import verify_task
from onnxconform.api.verify_generation import verify_generation_task
from onnxconform.bundles.writing import Bundler
from onnxconform.comparison.comparators import Allclose, Comparator, ShapesOnly
from onnxconform.core.result import Result
from onnxconform.core.target import Target
from onnxconform.core.tolerance import Array
from onnxconform.execution.task import RunPolicy, Task
from onnxconform.exporters.cache.sharing import SharingGroup
from onnxconform.generation.prompts import STEPS, Prompt
from onnxconform.graph.storage import ModelSource
from onnxconform.options.inputs import GivenInputs
from onnxconform.options.keywords import (
    CheckOptions,
    CommonOptions,
    CompareOptions,
    GenerationOptions,
    VerifyOptions,
)
from onnxconform.options.parsed import Options
from onnxconform.plugin.check_runner import CheckRunner
from onnxconform.plugin.harvester import Harvester


class Conform(CheckRunner):
    """`run_model_test` for one target. Options given in a call come before the target's."""

    def __init__(
        self,
        target: Target,
        defaults: Mapping[str, Any],
        policy: RunPolicy,
        *,
        warm: bool,
        groups: tuple[SharingGroup | None, SharingGroup | None],
    ) -> None:
        """`groups` are the tests that differ only in their backend, and those of the whole case."""
        super().__init__(target, defaults, policy)
        self._warm = warm
        self._groups = groups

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
        decoder_input_ids: Any = None,
        steps: int = STEPS,
        **options: Unpack[GenerationOptions],
    ) -> Result:
        """`check_generation` for this target, which raises unless the verdict is a pass."""
        __tracebackhide__ = True

        def task(parsed: Options) -> Task:
            prompt = Prompt.of(model, input_ids, attention_mask, decoder_input_ids)
            return generation_task(model, prompt, parsed.but(steps=steps), warm=self._warm)

        return self.run(task, options, GenerationOptions)

    def verify_generation(
        self,
        path: str | os.PathLike[str],
        model: Any,
        input_ids: Any,
        attention_mask: Any = None,
        *,
        decoder_input_ids: Any = None,
        steps: int = STEPS,
        **options: Unpack[CommonOptions],
    ) -> Result:
        """`verify_generation` for this target, which raises unless the verdict is a pass."""
        __tracebackhide__ = True

        def task(parsed: Options) -> Task:
            prompt = Prompt.of(model, input_ids, attention_mask, decoder_input_ids)
            return verify_generation_task(path, model, prompt, parsed.but(steps=steps))

        return self.run(task, options, CommonOptions)

    def verify(
        self,
        onnx_model: ModelSource,
        model: Any,
        args: Any = (),
        kwargs: Mapping[str, Any] | None = None,
        **options: Unpack[VerifyOptions],
    ) -> Result:
        """`verify` for this target, which raises unless the verdict is a pass."""
        __tracebackhide__ = True
        task = partial(verify_task, onnx_model, model, args, kwargs)
        return self.run(task, options, VerifyOptions)

    def compare(
        self,
        reference: ModelSource,
        candidate: ModelSource,
        inputs: GivenInputs | None = None,
        **options: Unpack[CompareOptions],
    ) -> Result:
        """`compare` for this target, which raises unless the verdict is a pass."""
        __tracebackhide__ = True
        task = partial(compare_task, reference, candidate, inputs)
        return self.run(task, options, CompareOptions)

    def observe(self, test: Callable[[Callable[..., onnx.ModelProto]], object]) -> None:
        """Call `test(export)`, in isolation, for assertions on what the exporter itself does.

        `export(model, args, **fields)` hands those very objects to the exporter, with these fields
        in its `ExportRequest`, and returns the model or raises what the exporter raises.
        """
        __tracebackhide__ = True
        self.run(partial(observe_task, test, warm=self._warm), {})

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

        def task(options: Options) -> Task:
            return Task(
                partial(node_check, operator, attributes, formula, inputs, constants, options),
                requirements=options.requirements,
                leave_bundle=Bundler.for_a_graph(options),
                is_plain=True,
            )

        self.run(task, {})

    def _check(
        self,
        model: Any,
        args: Any,
        kwargs: Any,
        given: Mapping[str, Any],
        comparator: type[Comparator] | None,
    ) -> Result:
        __tracebackhide__ = True
        # A test that has looked at its target may differ by it, in ways that no digest shows.
        narrow, wide = self._groups
        group = narrow if self._knows_its_target else wide or narrow
        task = partial(
            export_task, model, args, kwargs, comparing=comparator, warm=self._warm, group=group
        )
        return self.run(task, given)


class ExportHarvester(Harvester, Conform):
    def __call__(self, *args: Any, **options: Any) -> Result:
        __tracebackhide__ = True
        return cast(Result, _WatchedResult(super().__call__(*args, **options), self._rule_out))


class _WatchedResult:
    """A result that tells when the test looks into it, as it does to assert on the graph."""

    def __init__(self, result: Result, on_use: Callable[[], None]) -> None:
        self._result, self._on_use = result, on_use

    def __getattr__(self, name: str) -> Any:
        self._on_use()
        return getattr(self._result, name)
