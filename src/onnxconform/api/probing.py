"""The `probe` option, as the inputs that it stands for."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from onnxconform.api.keywords import ProbeSpec
from onnxconform.core.errors import UsageError, describe
from onnxconform.core.sample import NamedValues
from onnxconform.probes.calls import LaterCalls
from onnxconform.probes.domain import Domain
from onnxconform.probes.series import Draws, Probes
from onnxconform.verifier.inputs import Inputs


def chosen_probes(
    choice: ProbeSpec, domain: Domain, read: Callable[[Any, str], NamedValues]
) -> list[Inputs]:
    """`read` makes inputs of what the caller's own function returns, given the draw's label."""
    if not choice:
        return []
    if not callable(choice):
        return [Probes(domain, vary_values=choice != "shapes"), LaterCalls()]

    def draw(rng: np.random.Generator, label: str) -> NamedValues:
        try:
            drawn = choice(rng)
        except Exception as error:
            raise UsageError(f"the probe function raises: {describe(error)}") from error
        return read(drawn, label)

    return [Draws(draw), LaterCalls()]
