"""Turning candidate inputs into samples that the reference takes."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence

import numpy as np

from onnxconform.comparison.judgements import Dropped, Reason
from onnxconform.core.limits import growing_at_most, is_out_of_memory
from onnxconform.core.sample import NamedValues, Observation, Sample
from onnxconform.core.tolerance import Array, has_nan, is_inexact, largest_magnitude
from onnxconform.probes.classifier import roles_of
from onnxconform.probes.domain import Domain
from onnxconform.probes.floats import Floats
from onnxconform.probes.masks import PaddingMask
from onnxconform.probes.roles import Empty, Role, Shapes, Variants
from onnxconform.verifier.coverage import CoverageTracker, shapes_of


class Prober:
    """One seeded series of probes."""

    def __init__(self, tracker: CoverageTracker, domain: Domain | None = None) -> None:
        self.tracker = tracker
        self.domain = domain or Domain()
        self.rng = np.random.default_rng(0)
        self.example = dict(tracker.example.inputs)
        self.last = Observation()
        """Of the last candidate, whether it was accepted or not."""

    @functools.cached_property
    def roles(self) -> dict[str, Role]:
        return roles_of(self.example, self.tracker.usual, self.rng)

    def roles_in(self, inputs: NamedValues) -> dict[str, Role]:
        """With these inputs in the example's place. One that was empty only now shows its kind."""
        has_empties = any(isinstance(role, Empty) for role in self.roles.values())
        grown = roles_of(inputs, self.tracker.usual, self.rng) if has_empties else {}
        return {
            name: grown[name]
            if isinstance(role, Empty)
            else dataclasses.replace(role, example=inputs[name])
            for name, role in self.roles.items()
        }

    def is_varied(self, role: Role) -> bool:
        """Outside the search. A lossy model could not be judged on other floating-point values."""
        tracker = self.tracker
        is_judged = not isinstance(role, Floats) or tracker.comparator.judges_new_values(
            tracker.example
        )
        return is_judged and role.name not in self.domain.fixed

    def variants(self, role: Role, numbers: Sequence[float]) -> Variants:
        """The role's own, and one over the range that the caller has given."""
        variants = role.variants(numbers)
        if role.name in self.domain.bounds and role.example.size:
            spanning = functools.partial(self.domain.spanning, role.name, role.example, self.rng)
            variants["values over the whole range"] = spanning
        return variants

    def changes_in(self, inputs: NamedValues, variants: Variants) -> Mapping[str, Array]:
        """Those of the variants that differ from the inputs, and that the model is meant for."""
        made = {name: np.asarray(make(), inputs[name].dtype) for name, make in variants.items()}
        return {
            name: x
            for name, x in made.items()
            if x.tobytes() != inputs[name].tobytes() and self.domain.admits(name, x)
        }

    def resized(self, shapes: Shapes, *, fresh: bool) -> NamedValues:
        """With new values where those may be varied, or else with the example's."""
        return self.example | {
            name: self.domain.clipped(
                name,
                role.fresh(shapes) if fresh and self.is_varied(role) else role.stretched(shapes),
            )
            for name, role in self.roles.items()
        }

    def observe(self, inputs: NamedValues) -> Observation:
        with growing_at_most(self.tracker.room_for(inputs)):
            return self.tracker.paths.observe(inputs)

    def accepted(
        self, label: str, inputs: NamedValues, *, is_counted: bool = True
    ) -> Sample | None:
        """A candidate that was never sure to be compared is not counted as dropped."""
        self.last = seen = self.observe(inputs)
        if reason := self._objection(seen):
            self.tracker.decisions.record_rejection(seen)
            if is_counted:
                self.tracker.drop(label, Dropped(reason))
            return None
        outputs = list(seen.outputs or ())
        for number, scale in enumerate(self._usual_magnitudes[: len(outputs)]):
            outputs[number] = dataclasses.replace(outputs[number], usual_magnitude=scale)
        return Sample(
            label,
            inputs,
            outputs,
            generated=True,
            may_hide_positions=any(
                self._is_new(inputs, r)
                for r in self.roles.values()
                if not isinstance(r, Floats | Empty)
            ),
            padding=[
                r.padding(inputs[n]) for n, r in self.roles.items() if isinstance(r, PaddingMask)
            ],
            observation=seen,
            is_typical=not any(
                self._is_new(inputs, r) for r in self.roles.values() if isinstance(r, Floats)
            ),
        )

    def is_partly_nan(self, seen: Observation) -> bool:
        pairs = zip(seen.outputs or (), self.tracker.example.expected, strict=False)
        return any(has_nan([out.value]) and not has_nan([usual.value]) for out, usual in pairs)

    @functools.cached_property
    def _usual_magnitudes(self) -> list[float]:
        return [largest_magnitude(output.value) for output in self.tracker.example.expected]

    def _objection(self, seen: Observation) -> Reason | None:
        if seen.outputs is None:
            return Reason.MEMORY if is_out_of_memory(seen.error) else Reason.REJECTED
        values = (output.value for output in seen.outputs if output.is_compared)
        is_all_nan = self.is_partly_nan(seen) and all(
            is_inexact(x) and np.isnan(x).all() for x in values
        )
        return Reason.UNDEFINED if is_all_nan else None

    def _is_new(self, inputs: NamedValues, role: Role) -> bool:
        """Whether that input has other values than the example's, at whatever size."""
        x: Array = inputs[role.name]
        if x is role.example:
            return False
        is_resized = x.shape != role.example.shape and isinstance(role, Floats)
        own = role.stretched(shapes_of(inputs)) if is_resized else role.example
        return x.tobytes() != self.domain.clipped(role.name, own).tobytes()
