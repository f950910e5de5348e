"""Other values for the inputs of a graph that have an initializer as their default."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from onnxconform.core.sample import Sample
from onnxconform.core.tolerance import Array, is_inexact, widen
from onnxconform.probes.domain import Domain
from onnxconform.probes.prober import Prober
from onnxconform.probes.series import GeneratedInputs
from onnxconform.verifier.survey import Survey

_MOST_ALONE = 8


@dataclass(frozen=True)
class Defaults(GeneratedInputs):
    defaults: Mapping[str, Array]
    domain: Domain

    def samples(self, survey: Survey) -> Iterator[Sample]:
        prober = Prober(survey)
        changes = {
            name: self._other_than(name, x, prober.rng)
            for name, x in self.defaults.items()
            if name not in self.domain.fixed and x.dtype.kind not in "Oc"
        }
        groups = [[name] for name in changes] if len(changes) <= _MOST_ALONE else [list(changes)]
        for names in groups:
            which = repr(names[0]) if len(names) == 1 else "each input that has one"
            inputs = prober.example | {name: changes[name] for name in names}
            yield from filter(
                None, [prober.accepted(f"another value than the default for {which}", inputs)]
            )

    def _other_than(self, name: str, default: Array, rng: np.random.Generator) -> Array:
        if name in self.domain.bounds:
            return self.domain.spanning(name, default, rng)
        if not is_inexact(default):
            return np.asarray(~default if default.dtype == bool else default + 1, default.dtype)
        # It keeps its signs, since a variance or a scale may be among them.
        values = np.where(default == 0, 0.25, widen(default)) * rng.uniform(
            1.25, 1.75, default.shape
        )
        return np.asarray(values).astype(default.dtype)
