"""Outputs of which no input has shown anything, which make a check inconclusive."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from onnxconform.comparison.judgements import Excuse, Record, Showing
from onnxconform.core.compare import Output
from onnxconform.core.failure import Failure, Stage
from onnxconform.core.tolerance import Tolerance, in_blocks, is_inexact, largest_magnitude
from onnxconform.core.verdicts import Blame, Verdict

_WORDS = {
    Showing.EMPTY: (
        "was empty on every input, so none of its values was compared",
        "give an input on which it is not, such as one that passes the model's threshold",
    ),
    Showing.NAN: (
        "was NaN on every input, so none of its values was compared",
        "look for NaN in the weights and the example, and give an input on which it is finite",
    ),
    Showing.NOISE: (
        "was no larger than its own rounding on every input, so zeros would have passed too",
        "give an input on which its terms do not cancel",
    ),
}


def showing(output: Output, excuses: Iterable[Excuse], tolerance: Tolerance) -> Showing:
    values = output.counted(output.value)
    if not output.value.size:
        return Showing.EMPTY
    if any(excuse.covers_zeros for excuse in excuses if excuse.output == output.path):
        return Showing.NOISE
    if not is_inexact(values):
        return Showing.VALUES if np.count_nonzero(values) else Showing.ZEROS
    if largest_magnitude(values) > output.bounds(tolerance)[1]:
        return Showing.VALUES
    is_nan = values.size and all(np.isnan(block).all() for [block] in in_blocks(values))
    return Showing.NAN if is_nan else Showing.ZEROS


def doubts_in(records: Sequence[Record]) -> dict[str, Showing]:
    """By path. An output that is zero on every input is in no doubt: that is its value."""
    shown: defaultdict[str, set[Showing]] = defaultdict(set)
    for record in records:
        for path, each in record.shows.items():
            shown[path].add(each)
    found = {}
    for path, kinds in shown.items():
        if Showing.NOISE in kinds and Showing.VALUES not in kinds:
            found[path] = Showing.NOISE
        elif kinds <= {Showing.EMPTY, Showing.NAN}:
            found[path] = Showing.NAN if Showing.NAN in kinds else Showing.EMPTY
    return found


def inconclusive(doubts: dict[str, Showing]) -> Failure:
    (path, doubt), *others = doubts.items()
    finding, remedy = _WORDS[doubt]
    lines = [f"{path} {finding}"]
    if others:
        lines.append("  also in doubt: " + ", ".join(other for other, _ in others))
    lines.append(f"to settle it, {remedy}; or leave it out with outputs=[...]")
    message, kind = "\n".join(lines), doubt.name.lower()
    return Failure(Verdict.INCONCLUSIVE, Stage.COMPARE, message, kind, path, blame=Blame.UNKNOWN)
