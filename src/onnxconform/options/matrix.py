"""From exporters, opsets, backends and the rest to the targets that they make."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from onnxconform.backends.interface import BUILT_IN as BUILT_IN_BACKENDS
from onnxconform.backends.interface import Backend
from onnxconform.backends.request import short_name
from onnxconform.core.errors import UsageError, unknown_name
from onnxconform.core.loading import name_of
from onnxconform.core.target import (
    FLOAT32,
    INITIALIZER_STYLES,
    Target,
    format_opsets,
    parse_opsets,
    require_precision,
)
from onnxconform.exporters.interface import (
    BUILT_IN,
    Exporter,
    default_opset_of,
    family_of,
    packages_of,
    resolve_exporter,
)
from onnxconform.graph.reading import require_known_opset
from onnxconform.isolation.supervisor import Isolation, Job
from onnxconform.options.flags import comma_separated
from onnxconform.options.parsed import Options
from onnxconform.testdata.folders import StoredCase
from onnxconform.verifier.source import Pass
from onnxconform.verifier.workspace import Checkpoint, Workspace

ALL = "all"
_PREFLIGHT_SECONDS = 20


@dataclass(frozen=True)
class Cell:
    """A target, with the things that its names stand for."""

    target: Target
    exporter: Exporter
    options: Mapping[str, Any]
    """The options of a check on this target."""
    stored: StoredCase | None = None
    """In a run of a corpus, the one case that it is for."""

    @property
    def family(self) -> str | None:
        """The built-in exporter that this one is or extends."""
        return self.stored.family if self.stored else family_of(self.exporter)

    @property
    def label(self) -> str:
        """In a test's node id."""
        return f"{self.stored.case}-{self.target}" if self.stored else str(self.target)

    @property
    def packages(self) -> list[str]:
        """Those of its exporter, passes and backend."""
        return [*packages_of(self.exporter), *Options(self.options).packages]

    @property
    def modules(self) -> list[str]:
        """Those that define its exporter, passes and backend."""
        tools = Options(self.options).tools
        wrapped = (getattr(self.exporter, "function", self.exporter), *tools)
        return [name_of(getattr(each, "api", each)).partition(":")[0] for each in wrapped]

    @property
    def flags(self) -> list[tuple[str, str]]:
        """The options that select this target alone, but for what was not given by name."""
        target, options = self.target, self.options
        flags = (
            [] if self.stored else [("exporter", options["exporter"]), ("opset", str(target.opset))]
        )
        flags += [("pass", spec) for spec in options["passes"]]
        for name in ("initializers", "backend", "provider"):
            if getattr(target, name) != getattr(Target, name):
                flags.append((name, options.get(name, getattr(target, name))))
        flags.append(("precision", options.get("precision")))
        return [(name, value) for name, value in flags if isinstance(value, str)]


@dataclass(frozen=True)
class Matrix:
    exporters: tuple[Any, ...] = tuple(BUILT_IN)
    opsets: tuple[int, ...] | str | None = None
    """None for each exporter's default, or `ALL` for as much of its range as onnxruntime runs."""
    initializers: tuple[str, ...] = (Target.initializers,)
    passes: tuple[Any, ...] = ()
    backends: tuple[Any, ...] = (Target.backend,)
    providers: tuple[str, ...] = (Target.provider,)
    precision: str = FLOAT32

    @classmethod
    def from_options(cls, values: Mapping[str, Any]) -> Matrix:
        """`values` has what was given for each flag, by the flag's name."""
        return cls(**cls.chosen_by(values))

    @staticmethod
    def chosen_by(values: Mapping[str, Any]) -> dict[str, Any]:
        opsets = ",".join(values["opset"] or ())
        chosen: dict[str, Any] = {
            "exporters": comma_separated(values["exporter"]),
            "opsets": _opsets(opsets) if values["opset"] else None,
            "initializers": _initializer_styles(values["initializers"]),
            "passes": comma_separated(values["pass"]),
            "backends": comma_separated(values["backend"]),
            "providers": tuple(map(short_name, comma_separated(values["provider"]))),
            "precision": require_precision(values.get("precision") or FLOAT32),
        }
        return {name: value for name, value in chosen.items() if value}

    def for_class(self, cls: type | None) -> Matrix:
        """A class's own attributes come first, though `--onnx-opset` narrows its opsets."""
        changes: dict[str, Any] = {}
        if (exporter := getattr(cls, "exporter", None)) is not None:
            changes["exporters"] = (exporter,)
        if (backend := getattr(cls, "backend", None)) is not None:
            changes["backends"] = (backend,)
        if (passes := getattr(cls, "passes", None)) is not None:
            changes["passes"] = tuple(passes) if isinstance(passes, list | tuple) else (passes,)
        if (written := getattr(cls, "opsets", None)) is not None:
            listed = [written] if isinstance(written, int | str) else written
            own = _opsets(",".join(map(str, listed)))
            if isinstance(self.opsets, tuple):
                own = tuple(opset for opset in self.opsets if own == ALL or opset in tuple(own))
            changes["opsets"] = own
        return dataclasses.replace(self, **changes)

    @property
    def shares_exports(self) -> bool:
        return len(self.backends) * len(self.providers) > 1

    def shares_captures(self, cell: Cell) -> bool:
        """Whether the cell is one of several dynamo exports of each case."""
        exports = len(self._opsets_of(cell.exporter)) * len(self.initializers)
        return cell.family == "dynamo" and exports > 1

    def cells(self) -> list[Cell]:
        pass_names, runs_on = self._pass_names(), self._runs_on()
        cells = {}
        for spec in self.exporters:
            exporter = resolve_exporter(spec)
            for opset, style, (backend, provider, run_options) in itertools.product(
                self._opsets_of(exporter), self.initializers, runs_on
            ):
                target = Target(exporter.name, opset, pass_names, style, backend, provider)
                options = run_options | {
                    "exporter": spec,
                    "opset_version": opset,
                    "passes": self.passes,
                    "keep_initializers_as_inputs": style == "inputs",
                }
                cells[target] = Cell(target, exporter, options)
        return list(cells.values())

    @property
    def packages(self) -> list[str]:
        return packages_of_all(self.cells())

    def require_usable(self, *, isolated: bool = True) -> None:
        """Raise now whatever would make every check a usage error."""
        self.require_opsets()
        for spec, provider in itertools.product(self.backends, self.providers):
            _preflight(spec, provider, isolated=isolated)

    def require_opsets(self) -> None:
        if not self.cells():
            exporters = map(resolve_exporter, self.exporters)
            ranges = ", ".join(f"{e.name} has {format_opsets(e.opsets)}" for e in exporters)
            raise UsageError(f"no exporter has opset {format_opsets(self._asked())}: {ranges}")

    def description(self) -> list[str]:
        lines = self._exports_described()
        if self.passes:
            lines.append("then " + ", ".join(self._pass_names()))
        backends = ", ".join(Backend.resolve(spec).name for spec in self.backends)
        last = f"run by {backends} on {', '.join(self.providers)}"
        if self.precision != FLOAT32:
            last += f", judged as computing in {self.precision}"
        if self.initializers:
            last = f"initializers as {' and as '.join(self.initializers)}; {last}"
        return [*lines, last]

    def _exports_described(self) -> list[str]:
        lines = []
        for exporter in map(resolve_exporter, self.exporters):
            line = f"{exporter.name} at opset {format_opsets(self._opsets_of(exporter)) or 'none'}"
            if left_out := set(self._asked()) - set(exporter.opsets):
                line += f" (left out, as outside its range: {format_opsets(left_out)})"
            lines.append(line)
        return lines

    def _pass_names(self) -> tuple[str, ...]:
        return tuple(Pass.resolve(spec).name for spec in self.passes)

    def _runs_on(self) -> list[tuple[str, str, dict[str, Any]]]:
        """Each backend's name and provider, with the options of a check there."""
        judged = {} if self.precision == FLOAT32 else {"precision": self.precision}
        return [
            (
                Backend.resolve(spec).name,
                provider,
                {"backend": spec, "providers": provider} | judged,
            )
            for spec, provider in itertools.product(self.backends, self.providers)
        ]

    def _asked(self) -> tuple[int, ...]:
        return self.opsets if isinstance(self.opsets, tuple) else ()

    def _opsets_of(self, exporter: Exporter) -> Sequence[int]:
        if self.opsets is None:
            return [default_opset_of(exporter)]
        if self.opsets != ALL:
            return [opset for opset in exporter.opsets if opset in self._asked()]
        from onnxconform.backends.onnxruntime import newest_opset

        # onnx defines an opset some months before onnxruntime runs it.
        return [opset for opset in exporter.opsets if opset <= newest_opset()]


def packages_of_all(cells: Iterable[Cell]) -> list[str]:
    by_code = {(c.target.exporter, c.target.passes, c.target.backend): c for c in cells}
    return list(dict.fromkeys(name for cell in by_code.values() for name in cell.packages))


def _opsets(written: str) -> tuple[int, ...] | str:
    if ALL in map(str.strip, written.split(",")):
        return ALL
    return tuple(map(require_known_opset, parse_opsets(written)))


def _initializer_styles(written: str | None) -> tuple[str, ...]:
    choices = {style: (style,) for style in INITIALIZER_STYLES} | {"both": INITIALIZER_STYLES}
    if written and written not in choices:
        raise unknown_name("initializer style", written, choices)
    return choices[written] if written else ()


def _try_out(backend: object, provider: str, workspace: Workspace) -> None:
    workspace.report(Checkpoint())
    Backend.resolve(backend, provider).require_working()


def _preflight(backend: object, provider: str, *, isolated: bool) -> None:
    """Raise a `UsageError` if it is not usable. A crash or a hang is left for the cases to find."""
    is_harmless = (
        isinstance(backend, str) and backend in BUILT_IN_BACKENDS and provider == Target.provider
    )
    if is_harmless or not isolated:
        Backend.resolve(backend, provider).require_working()
        return
    isolation = Isolation()
    try:
        with isolation.run(Job(partial(_try_out, backend, provider), _PREFLIGHT_SECONDS)):
            pass
    finally:
        isolation.stop()
