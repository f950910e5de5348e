"""The remedy of a rewrite: one function, on one line of the model, replaced during the export."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from onnxconform.core.errors import shortened
from onnxconform.core.places import Place
from onnxconform.core.sample import NamedValues
from onnxconform.pytorch.eager import Eager
from onnxconform.pytorch.modes.operators import operator_name
from onnxconform.pytorch.modes.watcher import Watcher, calling_sites
from onnxconform.pytorch.state.copies import private_copy
from onnxconform.repair.remedy import Attempt, Cost, Plan, Remedy
from onnxconform.repair.rewrites.table import REWRITES
from onnxconform.repair.script import FixScript

_LONGEST_LINE = 60


@contextlib.contextmanager
def rewriting(
    model: torch.nn.Module, name: str, rewrite: Callable[..., Any], line: str, strict: bool = True
) -> Iterator[None]:
    """While the model runs, `rewrite` stands in for torch's `name` on that line, or on any."""
    was_reached = False

    class Mode(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            nonlocal was_reached
            result, kwargs = NotImplemented, kwargs or {}
            if getattr(func, "__name__", "") == name and (
                not line or any(frame.line == line for frame in traceback.extract_stack())
            ):
                result, was_reached = rewrite(*args, **kwargs), True
            return func(*args, **kwargs) if result is NotImplemented else result

    def begin(*_: object) -> None:
        running.enter_context(Mode())

    with (
        contextlib.ExitStack() as running,
        model.register_forward_pre_hook(begin),
        model.register_forward_hook(lambda *_: running.close(), prepend=True, always_call=True),
    ):
        yield
    if strict and not was_reached:
        raise RuntimeError(f"{name} was not rewritten, since no line `{line}` has called it")


@dataclass(frozen=True)
class Rewrite(Remedy):
    kind = "rewrite"
    name: str
    line: str
    """By its text, which stays the same when the lines above it change. Empty for any."""

    @classmethod
    def proposed(cls, attempt: Attempt) -> Iterator[Remedy]:
        names, line = attempt.findings.rewritable, attempt.findings.line
        for rank, name in enumerate(names):
            yield cls(name, line, cost=Cost.SETTING if rank else Cost.TARGETED)
        # A location may confuse two calls in a row, if they only move the same values about.
        yield from (cls(name, "", cost=Cost.SETTING) for name in names[:1])

    @property
    def summary(self) -> str:
        where = f" in `{shortened(self.line, _LONGEST_LINE)}`" if self.line else ""
        return f"rewrite {self.name.strip('_')}{where} with other operators"

    def added_to(self, plan: Plan) -> Plan:
        return (*plan, self)

    def around(self, model: torch.nn.Module) -> contextlib.AbstractContextManager[Any]:
        # Another example may lead past the line, and the search then finds this needless.
        return rewriting(model, self.name, REWRITES[self.name], self.line, strict=False)

    def write(self, script: FixScript) -> None:
        function, rewrite = script.include(rewriting), script.include(REWRITES[self.name])
        script.contexts.append(f"{function}(exported, {self.name!r}, {rewrite}, {self.line!r})")


def rewritable_at(place: Place, eager: Eager, inputs: NamedValues) -> list[str]:
    """An exporter names what a function has turned into, so the line is run and watched."""
    finder = _CallsOnALine(place)
    if not eager.observer.has_scripts:  # A script calls no function of Python's.
        eager.run(inputs, watcher=finder)
    return sorted(finder.found, key=lambda name: finder.found[name] != place.what)


class _CallsOnALine(Watcher):
    def __init__(self, place: Place) -> None:
        super().__init__()
        self.found: dict[str, str] = {}
        """By name, the operator of each function that a rewrite would take."""
        self._line = place.site and place.site[:2]

    def call(self, name: str, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        is_new = name in REWRITES and name not in self.found
        if is_new and next((site[:2] for site in calling_sites()), None) == self._line:
            copies, named = private_copy((args, kwargs))  # It may write into them.
            with contextlib.suppress(Exception):  # It cannot take these arguments.
                if REWRITES[name](*copies, **named) is not NotImplemented:
                    self.found[name] = operator_name(name, func)
        return func(*args, **kwargs)
