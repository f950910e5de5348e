"""The model under test on a witness, as a runtime that computes in float16 might run it."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace

from onnxconform.comparison.float16 import Float16Runs, ToFloat16
from onnxconform.comparison.run import observed
from onnxconform.core.compare import Output
from onnxconform.core.errors import headline
from onnxconform.core.sample import NamedValues, Observation, Sample
from onnxconform.core.steps import LaterStep, observed_from_the_start
from onnxconform.core.verdicts import Blame
from onnxconform.verifier.loaded_model import LoadedModel
from onnxconform.verifier.witness import Witness


class InFloat16:
    def __init__(self, loaded: LoadedModel) -> None:
        self._loaded = loaded
        self._witness = Witness(loaded.as_it_is_run, loaded.workspace.scratch)
        self._has_noted = False

    def runs_on(self, sample: Sample, fed: NamedValues, expected: Sequence[Output]) -> Float16Runs:
        return Float16Runs(expected, functools.partial(self._observed, sample, fed))

    def _observed(self, sample: Sample, fed: NamedValues, way: ToFloat16 | None) -> Observation:
        loaded = self._loaded

        def run(inputs: NamedValues) -> list[Output]:
            outputs = self._witness.outputs(loaded.feeds({**fed, **inputs}), way)
            pairs = zip(sample.expected, loaded.received(sample, outputs), strict=True)
            return [replace(output, value=x) for output, x in pairs]

        if way is None:  # If onnxruntime dies of this graph, that is not the backend's fault.
            loaded.workspace.begin("the graph's runs in float16", Blame.UNKNOWN)
        # The state that the backend has carried to a later step is not to be trusted.
        inputs = sample.inputs if isinstance(sample.inputs, LaterStep) else fed
        variant = loaded.model.path, way
        seen = observed_from_the_start(inputs, variant, functools.partial(observed, run))
        if seen.error and way is None and not self._has_noted:
            self._has_noted = True
            problem = f"the graph could not be run in float16 ({headline(seen.error)})"
            loaded.tracker.notes.append(f"{problem}, so only float16's tolerance was allowed")
        return seen
