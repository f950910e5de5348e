"""The options `accept` and `probe`, as the comparator and the inputs that they stand for."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from onnxconform.comparison.accuracy import AccuracyGate
from onnxconform.comparison.comparators import Allclose
from onnxconform.core.accuracy import Accuracy, Criterion
from onnxconform.core.compare import Output
from onnxconform.core.errors import UsageError, describe, unknown_name
from onnxconform.core.naming import ByOutput
from onnxconform.core.sample import NamedValues
from onnxconform.options.keywords import Options, ProbeSpec
from onnxconform.probes.domain import Domain
from onnxconform.probes.series import Draws, LaterCalls, Probes
from onnxconform.verifier.inputs import Inputs


def chosen_comparator(
    options: Options, outputs: Sequence[Output], graph_names: Sequence[str], notes: list[str]
) -> Allclose:
    if options.accept is None:
        return Allclose(options.tolerance)
    if isinstance(options.accept, Mapping):
        criteria = _by_position(options.accept, outputs, graph_names)
    else:
        applied = (
            (n, _applied(options.accept, output))
            for n, output in enumerate(outputs)
            if output.is_compared
        )
        criteria = {position: criterion for position, criterion in applied if criterion}
        if not criteria:
            raise _says_nothing(options.accept, next(out for out in outputs if out.is_compared))
    if options.tolerance.binding and all(
        n in criteria for n, out in enumerate(outputs) if out.is_compared
    ):
        notes.append("rtol and atol went unused, since accept applies to every output")
    return AccuracyGate(options.tolerance, criteria)


def _by_position(
    accept: Mapping[str | int, Criterion], outputs: Sequence[Output], graph_names: Sequence[str]
) -> dict[int, Criterion]:
    paths = [output.path for output in outputs]
    positions = ByOutput({path: n for n, path in enumerate(paths)}, paths, graph_names)
    criteria: dict[int, Criterion] = {}
    for name, criterion in accept.items():
        if name not in positions:
            raise UsageError(f"accept: {unknown_name('output', name, [*paths, *graph_names])}")
        output = outputs[position := positions[name]]
        if position in criteria:
            raise UsageError(f"accept names {output.path} twice")
        if (applied := _applied(criterion, output)) is None:
            raise _says_nothing(criterion, output)
        criteria[position] = applied
    return {position: each for position, each in criteria.items() if outputs[position].is_compared}


def _applied(criterion: Criterion, output: Output) -> Criterion | None:
    return criterion.for_output(output.value) if isinstance(criterion, Accuracy) else criterion


def _says_nothing(criterion: Criterion, output: Output) -> UsageError:
    assert isinstance(criterion, Accuracy)
    return UsageError(
        f"accept limits {' and '.join(criterion.limits)}, which cannot judge {output.path} "
        f"({output.value.dtype}, shape {output.value.shape}); use another metric or a function"
    )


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
