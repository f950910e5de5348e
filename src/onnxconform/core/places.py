"""Places in a model's code, and the one at which a failure starts."""

from __future__ import annotations

import linecache
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import PurePath
from typing import NamedTuple

from onnxconform.core.errors import shortened

_LONGEST_SOURCE = 160
_PLACES_IN_FULL = 3
_LONGEST_NODES = 240


class Site(NamedTuple):
    """A place in the model's code. The columns tell two expressions on one line apart."""

    file: str
    line: int
    columns: tuple[int | None, int | None] = (None, None)

    @property
    def whole_source(self) -> str:
        return linecache.getline(self.file, self.line).strip()

    @property
    def source(self) -> str:
        return shortened(self.whole_source, _LONGEST_SOURCE)

    def __str__(self) -> str:
        if not self.line:  # A node of a graph.
            return self.file
        return f"{self.file}:{self.line}" + (f" (`{self.source}`)" if self.source else "")


class Submodule(NamedTuple):
    path: str = ""
    """Empty for the model itself."""
    kind: str = ""

    def __str__(self) -> str:
        return f"submodule {self.path} ({self.kind})" if self.kind else f"submodule {self.path}"


class Frozen(Enum):
    """What an export has kept from its example, because Python code took it out of a tensor."""

    BRANCH = auto()
    BRANCH_ON_A_SIZE = auto()
    NUMBER = auto()
    SIZE = auto()
    RANK = auto()
    LOOP = auto()
    ARRAY = auto()
    STATE = auto()


@dataclass(frozen=True)
class Place:
    what: str
    """The operator, as `aten.add`, or a few words."""
    site: Site | None = None
    """The innermost line of the model's own code."""
    submodule: Submodule | None = None
    """None in a graph, where there is no code to point at."""
    nodes: Sequence[str] = ()
    remark: str = ""
    frozen: Frozen | None = None

    def __str__(self) -> str:
        site, inside = self.site, self.submodule and self.submodule.path
        what = ", ".join(filter(None, [self.what, inside and f"in {self.submodule}"]))
        lines = [
            site and f"{site.file}:{site.line}: {site.source}".removesuffix(": "),
            "; ".join(filter(None, [what, self.remark])),
            self.nodes and f"nodes: {_as_many_as_fit(self.nodes)}",
        ]
        return "\n".join(str(line) for line in lines if line)

    @property
    def node_types(self) -> list[str]:
        """The operator of each node."""
        return [label.rpartition("(")[2].rstrip(")") for label in self.nodes]

    @property
    def in_brief(self) -> str:
        site = self.site
        return f"{self.what} ({PurePath(site.file).name}:{site.line})" if site else self.what


def describe_places(places: Sequence[Place]) -> str:
    lines = list(map(str, places[:_PLACES_IN_FULL]))
    if others := places[_PLACES_IN_FULL:]:
        lines.append(f"also {', '.join(place.in_brief for place in others)}")
    return "\n".join(lines)


def _as_many_as_fit(nodes: Sequence[str]) -> str:
    shown = [nodes[0]]
    while len(shown) < len(nodes) and len(", ".join(nodes[: len(shown) + 1])) <= _LONGEST_NODES:
        shown.append(nodes[len(shown)])
    rest = len(nodes) - len(shown)
    return ", ".join([*shown, f"and {rest} more"] if rest else shown)
