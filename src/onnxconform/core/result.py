"""What a check found: its verdict, notes, coverage and ranking of layers."""

from __future__ import annotations

import dataclasses
import itertools
import os
import re
import textwrap
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol

from onnxconform.core.errors import UsageError, printable
from onnxconform.core.fingerprint import Fingerprint
from onnxconform.core.naming import ByOutput
from onnxconform.core.operators import Operators
from onnxconform.core.places import Place, describe_places
from onnxconform.core.verdicts import Blame, KnownFailure, Verdict

if TYPE_CHECKING:
    import onnx

    from onnxconform.core.accuracy import Metrics
    from onnxconform.core.tolerance import Array
EXAMPLE_PASSED = "the example itself passed"
"""In the message of each failure on another input."""
_OUTPUTS_SHOWN = 4
# With the verdict, the blame and the ends of its lines, a report then has at most 2,000 characters.
_SCREEN = 1850
_AFTER_THE_MESSAGE = re.compile(
    r"\n(?:(?:evidence|location):\n  |(?:known fault|note|bundle|next): )"
)


class NamedNote(str):
    parts: tuple[str, str, str]


def about(before: str, name: str, after: str = "") -> str:
    note = NamedNote(f"{before}{name}{after}")
    note.parts = before, name, after
    return note


def joined(notes: Iterable[str]) -> tuple[str, ...]:
    """Each once, in their order."""
    names: dict[tuple[str, str], dict[str, None]] = {}
    for note in notes:
        before, name, after = note.parts if isinstance(note, NamedNote) else (note, "", "")
        names.setdefault((before, after), {})[name] = None
    return tuple(f"{before}{', '.join(each)}{after}" for (before, after), each in names.items())


@dataclass(frozen=True)
class Coverage:
    inputs: int = 0
    """How many inputs were compared, the example included."""
    sizes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """By the name of each dynamic axis, the sizes that were compared, in ascending order."""
    untested: tuple[str, ...] = ()
    """The decisions that no input changed, each as its file, line number and source line."""
    dropped: int = 0
    """How many probes were no fair test, as when the reference rejected them."""
    rounded: int = 0
    """How many inputs had values that miss the tolerance by rounding alone."""
    worst_error: float = 0.0
    """The largest absolute difference in a floating-point output, on any of the inputs."""
    undefined: int = 0
    """How many inputs differed in elements for which the reference defines no value."""

    @classmethod
    def of_all(cls, parts: Sequence[Coverage]) -> Coverage:
        sizes: dict[str, tuple[int, ...]] = {}
        for name, own in (each for part in parts for each in part.sizes.items()):
            sizes[name] = tuple(sorted({*sizes.get(name, ()), *own}))
        return cls(
            sum(part.inputs for part in parts),
            sizes,
            tuple(dict.fromkeys(site for part in parts for site in part.untested)),
            sum(part.dropped for part in parts),
            sum(part.rounded for part in parts),
            max(part.worst_error for part in parts),
            sum(part.undefined for part in parts),
        )

    def __str__(self) -> str:
        tried = [_count(self.inputs, "input") + " compared"]
        tried += [f"{name} {_span(sizes)}" for name, sizes in self.sizes.items()]
        if self.dropped:
            tried.append(_count(self.dropped, "probe") + " dropped")
        if self.untested:
            tried.append(_count(len(self.untested), "decision") + " untested")
        errors = [f"worst error {self.worst_error:.2g}"]
        if self.rounded:
            errors.append(f"{_count(self.rounded, 'input')} out of tolerance by rounding alone")
        if self.undefined:
            errors.append(f"{_count(self.undefined, 'input')} with undefined elements left out")
        return f"{', '.join(tried)}; {', '.join(errors)}"


def _count(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number} {noun}s"


def _span(sizes: tuple[int, ...]) -> str:
    return f"{sizes[0]} to {sizes[-1]}" if len(sizes) > 1 else f"only {sizes[0]}"


class LayerError(NamedTuple):
    """How far a layer's result in the graph is from the reference's, on the same input."""

    layer: str
    sqnr_db: float
    max_abs: float
    node: str
    """The graph's node that gives the result."""


class Fix(NamedTuple):
    """One thing that `fix` has changed."""

    summary: str
    code: str
    """A script that writes the graph without onnxconform. It has all the result's fixes."""


class Tested(Protocol):
    @property
    def whole(self) -> onnx.ModelProto: ...

    def save(self, path: Path) -> None: ...

    def move_out_of(self, scratch: Path) -> None: ...


@dataclass(frozen=True)
class Result:
    """The outcome of one check. `str()` of it is the report to read."""

    verdict: Verdict
    blame: Blame | None = None
    message: str = ""
    evidence: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    bundle: Path | None = None
    known: bool = False
    """Whether a baseline expects this failure, and so supplied the blame."""
    tested: Tested | None = field(default=None, repr=False, compare=False)
    outputs: tuple[Array, ...] = field(default=(), repr=False, compare=False)
    """On a pass, what the backend gave for the example."""
    known_as: KnownFailure | None = field(default=None, repr=False, compare=False)
    coverage: Coverage = field(default_factory=Coverage, repr=False, compare=False)
    """What was tried; a probe that fails is the last."""
    metrics: ByOutput[Metrics] = field(default_factory=ByOutput, repr=False, compare=False)
    """By output, pooled over the caller's own inputs."""
    shows_metrics: bool = field(default=False, repr=False, compare=False)
    whole_message: str = field(default="", repr=False, compare=False)
    """Where `message` is an excerpt, the text that baselines match and a bundle keeps."""
    places: tuple[Place, ...] = ()
    """Where it goes wrong. There are several only for an exporter that refuses several things."""
    layers: tuple[LayerError, ...] = field(default=(), repr=False, compare=False)
    """Where the location is a ranking of layers, the whole of it."""
    ranking: str = field(default="", repr=False)
    """Its start, in words."""
    known_fault: str = field(default="", repr=False, compare=False)
    """The reason of a shipped entry that describes this failure, though not this model."""
    advice: tuple[str, ...] = field(default=(), repr=False, compare=False)
    operators: Operators = field(default_factory=dict, repr=False, compare=False)
    """Those that the model and its graph use. They are recorded only for the `conform` fixture."""
    wrapped: frozenset[str] = field(default=frozenset(), repr=False, compare=False)
    """Likewise, the built-in exporters that the user's own has called."""
    changed: tuple[bool, ...] = field(default=(), repr=False, compare=False)
    """Likewise, for each graph that the passes were given, whether they changed it."""
    fingerprint: Fingerprint | None = field(default=None, repr=False, compare=False)
    is_wrong_before_passes: bool = field(default=False, repr=False, compare=False)
    """Whether the diagnosis has found the graph at fault as the exporter left it."""
    guilty_step: str = field(default="", repr=False, compare=False)
    """The one rule or pass of the exporter's optimizer that the graph is right without."""
    fixes: tuple[Fix, ...] = field(default=(), repr=False, compare=False)
    """From `fix`, what it took to pass."""
    tried: tuple[str, ...] = field(default=(), repr=False, compare=False)
    """From `fix`, where nothing has helped: each attempt, and how it ended."""

    @property
    def ok(self) -> bool:
        return self.verdict is Verdict.PASS

    def __bool__(self) -> bool:
        return self.ok

    @property
    def model(self) -> onnx.ModelProto | None:
        """The graph that was tested, with its weights. Past 64 MB, this reads them from disk."""
        return self.tested.whole if self.tested else None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the graph that was tested, or a generation check's graphs into a folder.

        Past 2 GB, a graph's weights go beside it, into NAME.data.
        """
        if self.tested is None:
            raise UsageError(f"there is no model to save: the verdict is {self.verdict}")
        self.tested.save(Path(path))

    @property
    def messages(self) -> list[str]:
        """The whole, if there is more, and what is shown."""
        return [self.whole_message, self.message] if self.whole_message else [self.message]

    @property
    def location(self) -> str:
        return "\n".join(filter(None, [self.ranking, describe_places(self.places)]))

    @property
    def details(self) -> str:
        """Everything but the verdict and the blame: what, where, why, and what to do."""
        found = [
            self.message,
            _section("location", self.location),
            _section("evidence", "\n".join(self.evidence)),
            self.known_fault and f"known fault: {self.known_fault}",
            _section("fixes", "\n".join(fix.summary for fix in self.fixes)),
        ]
        ending = [
            self.bundle and f"bundle: {self.bundle}",
            self.advice and "next: " + "\n  ".join(self.advice),
        ]
        notes = [f"note: {note}" for note in self.notes]
        if not self.ok:
            room = _SCREEN - sum(len(str(each)) for each in (*found, *ending))
            tried = _fitted(self.tried, room // 2, "and {} more, in result.tried")
            found.append(_section("tried", "\n".join(tried)))
            notes = _fitted(
                notes, room - len(found[-1]), "note: {} more, in result.notes or a bundle"
            )
        return printable("\n".join(str(each) for each in (*found, *notes, *ending) if each))

    @property
    def _measured(self) -> str:
        lines = [f"{path}: {each}" for path, each in self.metrics.items() if self.shows_metrics]
        if len(lines) > _OUTPUTS_SHOWN:
            lines[_OUTPUTS_SHOWN:] = [f"and {len(lines) - _OUTPUTS_SHOWN} more outputs"]
        return printable(_section("metrics", "\n".join(lines)))

    def raise_for_failure(self) -> None:
        """Raise `ConformanceError` unless the verdict is a pass."""
        __tracebackhide__ = True
        if not self.ok:
            raise ConformanceError(self)

    def warn_of_notes(self) -> None:
        """For the caller of a function whose result few people print."""
        if self.notes:
            text = "\n  ".join(["the check passed, but:", *self.notes])
            warnings.warn(printable(text), ConformanceWarning, stacklevel=3)

    def noting(self, *notes: str) -> Result:
        return dataclasses.replace(self, notes=(*self.notes, *joined(notes)))

    def recognised_as(self, known: KnownFailure) -> Result:
        return dataclasses.replace(self, known=True, known_as=known, blame=known.blame)

    def __str__(self) -> str:
        if self.ok:
            covered = printable(f"coverage: {self.coverage}") if self.coverage.inputs else ""
            return "\n".join(filter(None, [self.verdict, covered, self._measured, self.details]))
        return f"{self.verdict} (blame: {self.blame}): {self.details}"


class ConformanceError(AssertionError):
    """A check did not pass. `result` says how, and whose fault it is."""

    def __init__(self, result: Result) -> None:
        super().__init__(result)
        self.result = result


class ConformanceWarning(UserWarning):
    """A check passed, and its notes say what that pass does not cover."""


def _section(title: str, body: str) -> str:
    return f"{title}:\n{textwrap.indent(body, '  ')}" if body else ""


def _fitted(lines: Sequence[str], room: int, others: str) -> list[str]:
    fitting = sum(end <= room for end in itertools.accumulate(map(len, lines)))
    rest = len(lines) - fitting
    return [*lines[:fitting], others.format(rest)] if rest else list(lines)


def message_in(details: str) -> str:
    """The message with which `Result.details` starts. Results files store only the whole."""
    return _AFTER_THE_MESSAGE.split(details, maxsplit=1)[0]
