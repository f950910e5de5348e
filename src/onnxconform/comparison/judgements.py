"""How each input ends, as data. Notes and the verdict `inconclusive` are derived from that."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Protocol

import numpy as np

from onnxconform.core.compare import Output
from onnxconform.core.failure import Failure, Stage
from onnxconform.core.tolerance import Tolerance, in_blocks, is_inexact, largest_magnitude
from onnxconform.core.verdicts import Blame, Verdict


class Rule(Protocol):
    """An allowance, as far as a record needs to know it."""

    @property
    def is_rounding(self) -> bool: ...

    @property
    def gives_way(self) -> bool: ...

    @property
    def is_undefined(self) -> bool: ...

    def note(self, excuse: Excuse, record: InputRecord) -> str: ...

    def topic(self, excuse: Excuse) -> Hashable: ...


@dataclass(frozen=True)
class Excuse:
    """The elements of one output that miss the tolerance, and that one allowance covers."""

    allowance: Rule
    output: str
    positions: int
    """How many they are. None is counted where it is the shape that differs."""
    size: float
    """The largest of their finite errors."""
    cause: str = ""
    """What leads to them, such as the operator that leaves them open."""
    covers_zeros: bool = False
    """Whether it would have let an output of zeros pass as well."""


@dataclass(frozen=True)
class Compared:
    """Every element is within the tolerance, or every output meets its criterion."""

    error: float = 0.0


@dataclass(frozen=True)
class Excused:
    excuses: Sequence[Excuse]
    error: float = 0.0


class Reason(Enum):
    """Why a generated input is no fair test."""

    REJECTED = auto()
    """The reference raises on it."""
    UNDEFINED = auto()
    """The reference defines nothing of its result."""
    KNIFE_EDGE = auto()
    """Rounding alone could change a branch that it takes."""
    BROADCAST = auto()
    """The reference takes its size only by spreading one element over a weight."""
    UNCALIBRATED = auto()
    """Its values are beyond those that a lossy graph was made for."""
    MEMORY = auto()
    NO_MASK = auto()
    NO_RESULT = auto()
    MOVED_SHAPE = auto()
    CAVEAT = auto()


@dataclass(frozen=True)
class Dropped:
    reason: Reason
    detail: str = ""
    caveat: str = ""
    """The sample's own, in place of the reason's usual note."""


@dataclass(frozen=True)
class Failed:
    failure: Failure
    excuses: Sequence[Excuse] = ()
    """Those that would have done, had the caller not chosen the tolerance."""


Judgement = Compared | Excused | Dropped | Failed


class Showing(Enum):
    """What one input shows of one output."""

    VALUES = auto()
    """Zeros in its place would have failed."""
    ZEROS = auto()
    EMPTY = auto()
    NAN = auto()
    NOISE = auto()
    """Rounding would have excused zeros in its place."""


@dataclass(frozen=True)
class InputRecord:
    """It holds no array, so that any number of them fit in memory."""

    label: str
    is_probe: bool
    judgement: Judgement
    is_generated: bool = True
    has_own_tolerance: bool = False
    sizes: Mapping[str, int] = field(default_factory=dict)
    """By the name of each dynamic axis."""
    shows: Mapping[str, Showing] = field(default_factory=dict)
    """By the path of each output of which no earlier input has shown the values."""

    @property
    def was_compared(self) -> bool:
        return not isinstance(self.judgement, Dropped)

    @property
    def excuses(self) -> Sequence[Excuse]:
        return self.judgement.excuses if isinstance(self.judgement, Excused | Failed) else ()

    @property
    def error(self) -> float:
        return self.judgement.error if isinstance(self.judgement, Compared | Excused) else 0.0


_NOTES = {
    Reason.MEMORY: "a probe was dropped, as it needs far more memory than the example",
    Reason.NO_MASK: "a probe without a mask was dropped",
    Reason.NO_RESULT: "a probe was dropped, as postprocess has no result for it",
    Reason.MOVED_SHAPE: (
        "a probe was dropped, as an error that accept allows may change a data-dependent shape"
    ),
}


def notes_on(records: Iterable[InputRecord]) -> list[str]:
    """One for each allowance and each reason, from the first input that needed it."""
    first: dict[object, str] = {}
    for record in records:
        for topic, note in _notes(record):
            if note:
                first.setdefault(topic, note)
    return list(first.values())


def _notes(record: InputRecord) -> Iterator[tuple[object, str]]:
    for excuse in record.excuses:
        yield excuse.allowance.topic(excuse), excuse.allowance.note(excuse, record)
    dropped = record.judgement
    if isinstance(dropped, Dropped) and (gist := dropped.caveat or _NOTES.get(dropped.reason)):
        yield gist, f"{gist} ({': '.join(filter(None, (record.label, dropped.detail)))})"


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


def doubts_in(records: Sequence[InputRecord]) -> dict[str, Showing]:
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


LOST_IN_FLOAT16 = "was lost in float16's rounding or range on every input"
_WORDS_FOR_FLOAT16 = _WORDS | {
    Showing.NOISE: (
        f"{LOST_IN_FLOAT16}, so wrong values would have passed too",
        "give an input whose values float16 can hold, and on which no terms cancel",
    )
}


def inconclusive(doubts: dict[str, Showing], *, is_in_float16: bool = False) -> Failure:
    (path, doubt), *others = doubts.items()
    finding, remedy = (_WORDS_FOR_FLOAT16 if is_in_float16 else _WORDS)[doubt]
    lines = [f"{path} {finding}"]
    if others:
        lines.append("  also in doubt: " + ", ".join(other for other, _ in others))
    lines.append(f"to settle it, {remedy}; or leave it out with outputs=[...]")
    message, kind = "\n".join(lines), doubt.name.lower()
    return Failure(Verdict.INCONCLUSIVE, Stage.COMPARE, message, kind, path, blame=Blame.UNKNOWN)
