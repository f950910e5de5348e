"""The names by which a caller may refer to an input or an output."""

from __future__ import annotations

import re
import string
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import TypeVar

from onnxconform.core.errors import UsageError

T = TypeVar("T")

_CACHE_TENSOR = re.compile(r"(?:\.(self|cross)_attention_cache)?\.layers\[(\d+)\]\.(key|value)s$")
_ATTENTIONS = {"self": "decoder", "cross": "encoder"}


def aliases(path: str) -> tuple[str, ...]:
    """A graph may call `batch["ids"]` `batch.ids`, `batch_ids` or just `ids`."""
    if in_cache := _CACHE_TENSOR.search(path):  # These are optimum's names.
        attention, layer, kind = in_cache.groups()
        place = ".".join(filter(None, (layer, _ATTENTIONS.get(attention), kind)))
        return f"past_key_values.{place}", f"present.{place}"
    parts = [key or word for key, word in re.findall(r'\["(.*?)"\]|(\w+)', path)]
    if all(map(str.isdecimal, parts)):
        return ()
    return ".".join(parts), "_".join(parts), *(parts[-1:] if not parts[-1].isdecimal() else ())


def output_names(paths: Mapping[int, str], taken: Collection[str]) -> list[str]:
    """A distinct name for the path at each position: one of its `aliases` if that is free."""
    wanted = {n: _key_name(path.removeprefix("out")) for n, path in paths.items()}
    wanted = dict(sorted(wanted.items(), key=lambda item: not item[1]))  # Keys choose first.
    names: dict[int, str] = {}
    used = set(taken)
    for may_differ in (False, True):
        for position, key in wanted.items():
            name = key or f"output_{position}"
            while may_differ and name in used:
                name += "_"
            if position not in names and name not in used:
                names[position] = name
                used.add(name)
    return [names[position] for position in paths]


def _key_name(path: str) -> str:
    """Empty if the path has only positions, or keys that would make no name."""
    known = aliases(path)
    name = known[-1] if _CACHE_TENSOR.search(path) else next(iter(known), "")
    return name if name.isprintable() and name.strip(string.digits + ". ") else ""


def require_own_names(
    option: str, given: Sequence[str], paths: Sequence[str], own: Sequence[str]
) -> None:
    """Refuse a name that the model has for another value. `own` starts with one for each path.

    The graph would pass, and then be fed, or read, by the names that its users know.
    """
    for name, path, right in zip(given, paths, own, strict=False):
        is_renumbered = name.rstrip(string.digits) == right.rstrip(string.digits)
        if name in own and not is_renumbered:
            raise UsageError(
                f"{option} gives the name {name!r} to {path}, but that is the model's own name "
                f"for another; list them in the model's order: {', '.join(paths)}"
            )


class ByOutput(Mapping[str, T]):
    """Keyed by each output's path, as `out["logits"]`.

    An output is also found by its name in the graph, by its key or field, and by its position.
    """

    def __init__(
        self,
        values: Mapping[str, T] | None = None,
        paths: Sequence[str] = (),
        graph_names: Sequence[str] = (),
    ) -> None:
        """`paths` are those of all the outputs, in order."""
        self._values = dict(values or {})
        self._paths = paths
        self._graph_names = graph_names

    def __getitem__(self, key: str | int) -> T:
        if isinstance(key, int):
            found = list(self._paths[key : key + 1 or None])
        elif key in self._values:
            found = [key]
        elif key in self._graph_names:
            found = list(self._paths[self._graph_names.index(key) :][:1])
        else:
            found = [path for path in self._paths if key in aliases(re.sub(r"^out\b", "", path))]
        if len(found) != 1:
            raise KeyError(key)
        return self._values[found[0]]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return repr(self._values)


def some_of(names: Sequence[str], most: int = 5) -> str:
    shown, rest = names[:most], names[most:]
    return ", ".join(shown) + (f" and {len(rest)} more" if rest else "")
