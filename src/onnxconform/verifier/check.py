"""What to check."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from onnxconform.backends.interface import Backend
from onnxconform.comparison.comparators import Allclose, Comparator
from onnxconform.comparison.masks import Masking
from onnxconform.comparison.postprocess import Postprocess
from onnxconform.core.compare import Output
from onnxconform.core.draws import OFFSETS, offsets_in, without_offsets
from onnxconform.core.sample import LaterCall, NamedValues, Sample
from onnxconform.core.target import FLOAT32
from onnxconform.graph.draws import RandomNodes
from onnxconform.graph.storage import StoredModel
from onnxconform.verifier.contract import Contract
from onnxconform.verifier.inputs import Inputs
from onnxconform.verifier.references import Reference
from onnxconform.verifier.source import Pass, Source
from onnxconform.verifier.workspace import Reproducer


@dataclass(frozen=True, kw_only=True)
class Check:
    """The source's model, after the passes and on the backend, must do as the reference does."""

    source: Source
    file_name: str = ""
    """For a failure to name."""
    passes: Sequence[Pass] = ()
    backend: Backend
    contract: Contract
    reference: Reference
    example: Sample
    """Stands for the inputs where a failure has none of its own, as in a bundle."""
    inputs: Sequence[Inputs]
    """With none, the model is held to the contract but not run."""
    comparator: Comparator
    masking: Masking | None = None
    postprocess: Postprocess | None = None
    is_straight_line: bool = False
    """Whether the model is known to make no decision, so that no run has to look for one."""
    notes: Sequence[str] = ()
    """What the caller should know about how the check was put together."""

    def but(self, **changes: Any) -> Check:
        """The same check with something changed, which is what an experiment is."""
        return dataclasses.replace(self, **changes)

    @property
    def target(self) -> dict[str, Any]:
        """By name, for the record."""
        return self.source.target | {
            "passes": [onnx_pass.name for onnx_pass in self.passes],
            "backend": self.backend.name,
            "providers": [name for name, _ in self.backend.providers],
        }

    def with_own_draws(self) -> Check:
        """Each side draws for itself, so a random model cannot pass by its values."""
        return self.but(reference=self.reference.with_own_draws())

    def without_postprocess(self) -> Check:
        """Nor the mask and the criteria, which are for its results."""
        if not self.postprocess:
            return self
        return self.but(
            postprocess=None, masking=None, comparator=Allclose(self.comparator.tolerance)
        )

    def for_model(self, model: StoredModel) -> Check:
        """Draws are shared only if the model can take them, and if its values are compared."""
        if not self.reference.draws:
            return self
        is_of_use = self.comparator.compares_values and RandomNodes(model).are_replaceable
        return self if is_of_use else self.with_own_draws()

    def expected_for(self, sample: Sample) -> Sequence[Output]:
        """The model's own outputs. With `postprocess`, a mask is for its results instead."""
        return sample.expected if self.postprocess else self.compared_in(sample)

    def compared_in(self, sample: Sample) -> Sequence[Output]:
        if self.postprocess:
            if self.comparator.criteria:  # They go by position.
                self.postprocess.require_the_examples_structure(sample)
            sample = self.postprocess.of(sample)
        return self.masking(sample) if self.masking else sample.expected

    def reproducer(
        self,
        models: Sequence[StoredModel],
        sample: Sample | None = None,
        fed: NamedValues | None = None,
    ) -> Reproducer:
        """`models` are the source's and what each pass has made of it, as far as they exist."""
        sample = sample or self.example
        inputs = fed or sample.inputs
        arguments = without_offsets(inputs)
        terms: dict[str, Any] = {"postprocess": True} if self.postprocess else self.comparator.terms
        terms |= self.contract.terms
        if self.backend.precision != FLOAT32:
            terms["precision"] = self.backend.precision
        if self.reference.draws:
            terms["draws"] = inputs.get(OFFSETS, offsets_in({}, self.reference.draws)).tolist()
        before = self.but(passes=(), contract=self.contract.before_passes) if self.passes else None
        return Reproducer(
            models[-1].path if models else None,
            self.contract.feeds(models[-1].proto, inputs) if models else {},
            self.expected_for(sample),
            self.comparator.tolerance,
            self.target,
            terms,
            before.reproducer(models[:1], sample, fed) if before and models else None,
            None if isinstance(sample.inputs, LaterCall) else self.source.recipe(arguments),
        )


Alteration = Callable[[Check], Check]
