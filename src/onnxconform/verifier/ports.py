"""Pairing a graph's inputs and outputs with the other side's: by name, else by position."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx

from onnxconform.core.compare import Output
from onnxconform.core.errors import UsageError, unknown_name
from onnxconform.core.naming import ByOutput
from onnxconform.graph.reading import declared_dtype, declared_shape

OutputsSpec = Sequence[str | int]


@dataclass(frozen=True)
class Port:
    """An input or an output, as far as its side declares it."""

    name: str
    dtype: np.dtype[Any] | None = None
    shape: Sequence[int | str] | None = None
    aliases: Sequence[str] = ()
    """What a graph may call it besides."""
    may_be_narrowed: bool = False
    """Whether its float16 may stand for the other side's float32."""

    @classmethod
    def declared(cls, value: onnx.ValueInfoProto, *, may_be_narrowed: bool = False) -> Port:
        return cls(value.name, declared_dtype(value), declared_shape(value), (), may_be_narrowed)

    @classmethod
    def holding(cls, name: str, value: Any, aliases: Sequence[str] = ()) -> Port:
        if isinstance(value, np.ndarray):
            return cls(name, value.dtype, value.shape, aliases)
        return cls(name, aliases=aliases)

    def fits(self, other: Port) -> bool:
        """Whether one value could be both."""
        are_known = self.dtype is not None and other.dtype is not None
        if are_known and self.dtype != other.dtype and not self.narrows(other):
            return False
        if self.shape is None or other.shape is None:
            return True
        return len(self.shape) == len(other.shape) and all(
            a == b or isinstance(a, str) or isinstance(b, str)
            for a, b in zip(self.shape, other.shape, strict=True)
        )

    def narrows(self, other: Port) -> bool:
        return self.may_be_narrowed and self.dtype == np.float16 and other.dtype == np.float32

    @property
    def form(self) -> str:
        sizes = (str(size) or "?" for size in self.shape or ())
        shape = "" if self.shape is None else f"[{', '.join(sizes)}]"
        return f"{'' if self.dtype is None else self.dtype}{shape}"

    def __str__(self) -> str:
        return f"{self.name}: {self.form}" if self.form else self.name


@dataclass(frozen=True)
class Side:
    name: str
    ports: Sequence[Port]

    @classmethod
    def declared(
        cls, name: str, values: Iterable[onnx.ValueInfoProto], *, may_be_narrowed: bool = False
    ) -> Side:
        return cls(
            name, [Port.declared(value, may_be_narrowed=may_be_narrowed) for value in values]
        )

    def __str__(self) -> str:
        return f"{self.name} has ({', '.join(map(str, self.ports))})"


def _match_outputs(graph: Side, other: Side) -> list[int]:
    """For each of the graph's outputs, its position among the other side's."""
    positions, _ = _match("outputs", graph, other, "each of its outputs needs one to be held to")
    return positions


def match_inputs(graph: Side, other: Side, remedy: str) -> list[int]:
    """The same for inputs, which also have to fit, since the graph is to be run on them."""
    positions, is_certain = _match("inputs", graph, other, remedy)
    if not is_certain:
        raise UsageError(f"cannot tell which inputs belong together: {graph}, {other}; {remedy}")
    for port, position in zip(graph.ports, positions, strict=True):
        if not port.fits(partner := other.ports[position]):
            raise UsageError(
                f"input {port.name!r} of {graph.name} is {port.form}, but {partner.name!r} of "
                f"{other.name} is {partner.form}; give both the same {_misfit(port, partner)}"
            )
    return positions


def unmatched(side: Side, positions: Sequence[int]) -> list[str]:
    return [port.name for position, port in enumerate(side.ports) if position not in positions]


def narrowed(graph: Side, other: Side, positions: Sequence[int | str]) -> list[str]:
    pairs = zip(graph.ports, positions, strict=False)
    return [port.name for port, n in pairs if isinstance(n, int) and port.narrows(other.ports[n])]


def _match(kind: str, graph: Side, other: Side, remedy: str) -> tuple[list[int], bool]:
    """The positions, and whether no others would do as well."""
    if len(graph.ports) > len(other.ports):
        raise UsageError(f"cannot match the {kind}: {graph}, but {other}; {remedy}")
    found: dict[int, int] = {}
    free = dict(enumerate(other.ports))
    for is_called in (lambda p, name: p.name == name, lambda p, name: name in p.aliases):
        for number, port in enumerate(graph.ports):
            namesakes = [n for n, candidate in free.items() if is_called(candidate, port.name)]
            if number not in found and len(namesakes) == 1:
                found[number] = namesakes[0]
                del free[namesakes[0]]
    left = {number: port for number, port in enumerate(graph.ports) if number not in found}
    # Where the graph has fewer, as exporters drop what is unused, types and shapes decide.
    earliest = _in_order(left.items(), free.items())
    latest = _in_order(reversed(left.items()), reversed(free.items()))
    found |= earliest if len(earliest) == len(left) else dict(zip(left, free, strict=False))
    is_certain = len(left) == len(free) or (len(earliest) == len(left) and earliest == latest)
    return [found[number] for number in range(len(graph.ports))], is_certain


def _in_order(
    ports: Iterable[tuple[int, Port]], candidates: Iterable[tuple[int, Port]]
) -> dict[int, int]:
    """Each port takes the next candidate that fits."""
    supply = iter(candidates)
    pairs = ((n, next((m for m, other in supply if port.fits(other)), None)) for n, port in ports)
    return {number: partner for number, partner in pairs if partner is not None}


def _misfit(first: Port, second: Port) -> str:
    if not Port("", first.dtype, may_be_narrowed=True).fits(second):
        return "dtype"
    if not Port("", first.dtype, may_be_narrowed=first.may_be_narrowed).fits(second):
        return "dtype, or say with accept, rtol or atol how close float16 has to come"
    return "rank" if len(first.shape or ()) != len(second.shape or ()) else "shape"


@dataclass(frozen=True)
class OutputSelection:
    order: Sequence[int | str] | None = None
    """For each of the graph's, its position in the reference, or its name if that has none."""
    ignored: Collection[int] = ()
    """Among the graph's, the positions of those that are not compared."""

    def __call__(self, outputs: Sequence[Output]) -> list[Output]:
        if self.order is not None:
            outputs = [outputs[x] if isinstance(x, int) else stand_in(x) for x in self.order]
        return [
            replace(output, is_compared=False) if position in self.ignored else output
            for position, output in enumerate(outputs)
        ]


def stand_in(name: str) -> Output:
    """It holds the place of an output that only the graph has."""
    return Output(name, np.empty(0, np.float32), is_compared=False)


def chosen_outputs(
    outputs: OutputsSpec | None, paths: Sequence[str], graph_names: Sequence[str]
) -> set[int]:
    """Their positions among `paths`. Each may also go by its name in the graph, if it has one."""
    positions = ByOutput({path: n for n, path in enumerate(paths)}, paths, graph_names)
    for name in outputs or ():
        if name not in positions:
            known = [*paths, *filter(None, graph_names)]
            raise UsageError(f"outputs: {unknown_name('output', name, known)}")
    return set(range(len(paths)) if outputs is None else map(positions.__getitem__, outputs))


def paired_outputs(
    graph: Side, other: Side, outputs: OutputsSpec | None, *, may_lack_some: bool
) -> OutputSelection:
    """An output that is needed, and that the graph lacks, comes last, so that the counts differ."""
    order: list[int | str]
    if outputs is None or len(graph.ports) <= len(other.ports):
        order = list(_match_outputs(graph, other))
    else:
        order = [port.name for port in graph.ports]
        for position, place in enumerate(_match_outputs(other, graph)):
            order[place] = position
    names = {position: port.name for position, port in zip(order, graph.ports, strict=True)}
    paths = [port.name for port in other.ports]
    chosen = chosen_outputs(outputs, paths, [names.get(n, "") for n in range(len(paths))])
    if outputs is not None or not may_lack_some:
        order += sorted(chosen.difference(order))
    return OutputSelection(order, {n for n, position in enumerate(order) if position not in chosen})


def lacking_outputs(
    graph: Side, other: Side, selection: OutputSelection, outputs: OutputsSpec | None
) -> list[str]:
    """Those of the other side's that the graph lacks, unless the caller has left them out."""
    order = list(selection.order or ())
    wanted = range(len(other.ports)) if outputs is None else order
    lacking = (n for n in wanted if isinstance(n, int) and n not in order[: len(graph.ports)])
    return [other.ports[position].name for position in lacking]
