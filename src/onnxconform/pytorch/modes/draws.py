"""Eager runs that take their random numbers from the tables of `core.draws`."""

from __future__ import annotations

import contextlib
import pickle
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor

from onnxconform.core.draws import Distribution, drawn, offsets_of
from onnxconform.core.tolerance import Array
from onnxconform.pytorch.modes.watcher import OperatorWatcher, named_arguments

Arguments = dict[str, Any]


def _between(u: Tensor, low: Any, high: Any) -> Tensor:
    between: Tensor = u * (high - low) + low
    return between


def _integers(u: Tensor, given: Arguments) -> Tensor:
    """In float32 as in a graph, or a value now and then would fall on the other side of a step."""
    return _between(u.float(), given.get("low", 0), given["high"]).floor()


def _exponential(u: Tensor, given: Arguments) -> Tensor:
    """By the decomposition that is exported, which has log(u) or log(1 - u) by torch's version."""
    with mock.patch.object(torch, "rand_like", return_value=u):
        exponential: Tensor = torch._refs.exponential(u, given.get("lambd", 1))
    return exponential


# By operator, how its result follows from the table's values. They are as the exporters have it.
_FORMULAS: dict[str, tuple[Distribution, Callable[[Tensor, Arguments], Tensor]]] = {
    "randn": (Distribution.NORMAL, lambda z, _: z),
    "normal": (Distribution.NORMAL, lambda z, x: z * x.get("std", 1) + x.get("mean", 0)),
    "rand": (Distribution.UNIFORM, lambda u, _: u),
    "uniform": (Distribution.UNIFORM, lambda u, x: _between(u, x.get("from", 0), x.get("to", 1))),
    "randint": (Distribution.UNIFORM, _integers),
    "exponential": (Distribution.UNIFORM, _exponential),
    "bernoulli": (Distribution.UNIFORM, lambda u, x: u < x.get("p", 0.5)),
    "native_dropout": (Distribution.UNIFORM, lambda u, x: u < 1 - x["p"]),
}


class SharedDraws(OperatorWatcher):
    """Each operator still runs, so that it checks its arguments and makes its result."""

    def __init__(self, offsets: Array) -> None:
        super().__init__()
        self.count = 0
        self._offsets = offsets
        self._seed = 0

    def __enter__(self) -> Any:
        self._seed = torch.initial_seed()
        return super().__enter__()  # type: ignore[no-untyped-call]

    def call(self, name: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        name = name.removesuffix("_like").removesuffix("_functional")
        if name not in _FORMULAS:
            return result
        given = named_arguments(func, args, kwargs)
        # A model that chooses its own seed means those very numbers, which no graph draws.
        if given.get("generator") is not None or torch.initial_seed() != self._seed:
            return result
        if name == "native_dropout":
            if given["train"] is not False and 0 < given["p"] < 1:
                values, is_kept = result
                self._fill(is_kept, name, given)
                values.copy_(given["input"] * is_kept / (1 - given["p"]))
        elif name == "bernoulli" and func._overloadname in ("default", "out"):
            self._fill(result, name, {"p": given["self"]})
        elif not result.is_complex():
            self._fill(result, name, given)
        return result

    def _fill(self, result: Tensor, name: str, given: Arguments) -> None:
        number, self.count = self.count, self.count + 1
        if result.is_meta:
            return
        distribution, formula = _FORMULAS[name]
        [offset] = self._offsets[number : number + 1].tolist() or offsets_of([number])
        values = torch.from_numpy(drawn(distribution, offset, tuple(result.shape)))
        wide = torch.promote_types(result.dtype, torch.float32)
        result.copy_(formula(values.to(result.device, wide), given))


class Generators:
    """Tells whether a run draws from torch's, Python's or NumPy's, without watching it."""

    have_moved = False

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        before = self._states()
        yield
        self.have_moved = before != self._states()

    @staticmethod
    def _states() -> object:
        on_gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else ()
        of_torch = [state.numpy().tobytes() for state in (torch.get_rng_state(), *on_gpus)]
        return of_torch, random.getstate(), pickle.dumps(np.random.get_state(legacy=False))
