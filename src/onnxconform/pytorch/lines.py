"""The lines of a model's code that draw random numbers, or that change the model."""

from __future__ import annotations

import bisect
import contextlib
import math
import random
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from onnxconform.core.places import Place, Site
from onnxconform.core.sample import NamedValues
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


def line_that_keeps_state(copies: Copies, inputs: NamedValues) -> Place | None:
    """Looking the model over after each line would take too long, so runs are stopped early."""

    def run(most_lines: float) -> tuple[list[Place], set[str]]:
        lines: list[Place] = []

        def on_line(site: Site) -> None:
            if len(lines) >= most_lines:
                raise CutShort
            lines.append(Place("", site, stack.current))

        with (
            copies.lent(inputs) as loan,
            SubmoduleStack(loan.model) as stack,
            contextlib.suppress(CutShort),
        ):
            call_model(loan.model, loan.call, watchers=[following_lines(on_line)])
        return lines, set(loan.changed)

    lines, changed = run(math.inf)
    changed -= run(0)[1]  # What cannot be looked into always counts as changed.
    if not (lines and changed):
        return None
    count = bisect.bisect_left(range(len(lines)), True, key=lambda n: bool(run(n)[1] & changed))
    return lines[count - 1]
