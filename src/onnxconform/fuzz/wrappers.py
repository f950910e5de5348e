"""An exporter of the user's that calls a built-in one, and so has that one's known faults."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from onnxconform.baselines.entries import Baseline
from onnxconform.core.failure import Signature
from onnxconform.exporters.interface import BUILT_IN
from onnxconform.fuzz.bench import Bench, Setup, Work, Workers
from onnxconform.fuzz.exploration import Failing
from onnxconform.fuzz.findings import KnownFaults
from onnxconform.fuzz.program import Leaf, LeafKind, Program, Statement, Variable
from onnxconform.isolation.supervisor import WorkerLost

T = TypeVar("T")
_SINE = Program(
    {"x": Leaf(LeafKind.INPUT, np.ones(2, np.float32))},
    (Statement("sin", "{0}.sin()", (Variable("x"),), "y"),),
    ("y",),
)


def known_to_a_wrapper(
    setup: Setup, own: Sequence[Baseline], workers: Workers, *, is_aimed: bool
) -> KnownFaults:
    """It is steered as the built-in exporter is whose names its nodes have, if there is one.

    A shipped entry excuses only a program on which that exporter fails in the same way.
    """
    names = _done(_names_of_nodes, setup, workers)
    for family in BUILT_IN if names else ():
        target = dataclasses.replace(setup.target, exporter=family)
        built_in = Setup(target, {**setup.options, "exporter": family}, setup.warm)
        if _done(_names_of_nodes, built_in, workers) == names:
            return dataclasses.replace(
                KnownFaults.of(target, (), family, is_aimed=is_aimed),
                entries=KnownFaults.of(setup.target, own, None).entries,
                is_inherited=functools.partial(_fails_alike, built_in, workers),
            )
    return KnownFaults.of(setup.target, own, None)


def _fails_alike(built_in: Setup, workers: Workers, failing: Failing) -> bool:
    failure = _done(functools.partial(_failure, failing.program), built_in, workers)
    if failure is None:
        return False
    signature, message = failure
    # The message of a mismatch has the wrong values. That of an error may have a path.
    return signature == failing.signature and (message == failing.message or not signature.output)


def _done(work: Work[T], setup: Setup, workers: Workers) -> T | None:
    """Where it cannot be done nothing is inherited, and the failure is reported as new."""
    try:
        return workers.finish(setup, work)
    except (WorkerLost, RuntimeError):
        return None


def _names_of_nodes(new_bench: Callable[[], Bench]) -> list[str]:
    outcome = new_bench().observe(_SINE).outcome
    return [node.name for node in outcome.models[0].proto.graph.node] if outcome else []


def _failure(program: Program, new_bench: Callable[[], Bench]) -> tuple[Signature, str] | None:
    failure = new_bench().observe(program).failure
    return (failure.signature, failure.message) if failure else None
