"""The lines of a model's code that draw random numbers, or that change the model."""

from __future__ import annotations

import bisect
import contextlib
import math
import random
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from onnxconform.core.compare import agree
from onnxconform.core.places import Place, Site
from onnxconform.core.sample import NamedValues
from onnxconform.core.tolerance import Array
from onnxconform.pytorch.modes.paths import CutShort
from onnxconform.pytorch.modes.submodules import SubmoduleStack
from onnxconform.pytorch.modes.watcher import following_lines
from onnxconform.pytorch.state.copies import Copies, call_model


def lines_that_draw(copies: Copies, inputs: NamedValues) -> list[Place]:
    """From the global generators of torch, NumPy and Python. Or that write to a shared variable."""
    found: list[Place] = []
    last: Place | None = None
    draws, variables = None, None

    def on_line(site: Site | None) -> None:
        nonlocal last, draws, variables
        if draws != (draws := _generators()) and last:
            found.append(replace(last, what="a random draw"))
        if variables != (variables := copies.shared_state) and last:
            found.append(replace(last, what="a write to a variable outside the model"))
        last = Place("", site, stack.current)

    with copies.fresh(inputs) as (model, call), SubmoduleStack(model) as stack:
        call_model(model, call, watchers=[following_lines(on_line)])
        on_line(None)
    return found


def _generators() -> Any:
    _, key, position, *_ = np.random.get_state()
    of_torch = torch.get_rng_state().numpy().tobytes()
    return random.getstate(), np.asarray(key).tobytes(), position, of_torch


def line_that_keeps_state(
    copies: Copies, earlier: Sequence[NamedValues], inputs: NamedValues
) -> Place | None:
    """The earlier calls are stopped ever later, until they make a difference to the last one."""

    def after(most_lines: float) -> tuple[list[Place], list[Array]]:
        lines: list[Place] = []

        def on_line(site: Site) -> None:
            if len(lines) >= most_lines:
                raise CutShort
            lines.append(Place("", site, stack.current))

        with copies.fresh() as (model, _):
            for each in earlier:
                lines.clear()
                with SubmoduleStack(model) as stack, contextlib.suppress(CutShort):
                    call_model(model, copies.arguments(each), watchers=[following_lines(on_line)])
            with contextlib.suppress(Exception):  # Its state may be only half updated.
                return lines, [
                    output.value for output in call_model(model, copies.arguments(inputs))
                ]
        return lines, []

    (lines, _), (_, alone) = after(math.inf), after(0)
    count = bisect.bisect_left(range(len(lines)), True, key=lambda n: not agree(alone, after(n)[1]))
    return lines[count - 1] if lines else None
