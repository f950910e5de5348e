"""The shipped entry that describes a failure of a model which no baseline names.

A false claim is worse than none, so an entry counts only if its `when` holds for the located call.
CONTRIBUTING.md says how that is written.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import operator
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from onnxconform.backends.request import short_name
from onnxconform.baselines.entries import Entry, Trait, shipped_baselines
from onnxconform.core.places import Place
from onnxconform.core.result import Result
from onnxconform.core.target import Target
from onnxconform.core.tolerance import Array, in_blocks, widen
from onnxconform.core.verdicts import RUNTIME_BLAMES, Blame
from onnxconform.diagnosis.location import Locator
from onnxconform.diagnosis.operators import Culprit
from onnxconform.verifier.source import OnnxFile
from onnxconform.verifier.trace import TracedValue

_ELEMENTS = 16
_KINDS = {"b": "bool", "i": "int", "u": "int", "f": "float", "V": "float"}
_RELATIONS = {"<": operator.lt, ">": operator.gt, "=": operator.eq}
_NODE_NAMES = {"dynamo": r"node_\w+", "torchscript": r"/.+|[A-Z]\w*_\d+"}
OF_TENSORS: Mapping[str, Callable[[Array], Any]] = {
    **{name: operator.attrgetter(name) for name in ("ndim", "size", "shape")},
    "dtype": lambda x: x.dtype.name,
    "kind": lambda x: _KINDS.get(x.dtype.kind),
    "height": lambda x: x.shape[-2:-1],
    "width": lambda x: x.shape[-1:],
    "repeats": lambda x: np.unique(x).size < x.size,
    "any": lambda x: [f.reduce(x, None).item() for f in (np.fmin, np.fmax, np.maximum) if x.size],
    "largest": lambda x: max(np.abs(widen(part)).max(initial=0) for [part] in in_blocks(x)),
}
OF_NUMBERS: Mapping[str, Callable[[float], Any]] = {
    "value": lambda x: x,
    "abs": abs,
    "sign": lambda x: math.copysign(1, x),
    "odd": lambda x: x % 2 == 1,
    "fraction": lambda x: x % 1 > 0,
}


def known_fault(result: Result, locator: Locator, culprits: Sequence[Culprit]) -> str:
    """Its reason, else an empty string. Of several entries, the one with most conditions wins."""
    entries = sorted(_candidates(result, locator), key=lambda entry: -len(entry.when))
    calls = [_Located(each, locator) for each in culprits or [Culprit(Place(""))] if entries]
    return next((entry.reason for entry in entries if any(c.fits(entry) for c in calls)), "")


def _candidates(result: Result, locator: Locator) -> Iterator[Entry]:
    check, blames, torch = locator.check, {result.blame}, ""
    if check.passes and not (result.is_wrong_before_passes or result.blame in RUNTIME_BLAMES):
        return
    if isinstance(check.source, OnnxFile):
        file = check.source.model.proto
        names = [node.name for node in file.graph.node if file.producer_name == "pytorch"]
        found = (k for k, form in _NODE_NAMES.items() if any(re.fullmatch(form, n) for n in names))
        exporter, torch = next(found, None), file.producer_version
        blames |= {Blame.OPTIMIZER} if result.blame is Blame.EXPORTER else set()
    else:
        exporter = check.source.family
    if exporter is None:
        return
    provider = short_name(check.backend.providers[0][0])
    target = Target(exporter, check.target["opset"], backend=check.backend.name, provider=provider)
    if result.blame is Blame.UNKNOWN and target == target.at_home:
        blames |= {Blame.EXPORTER, Blame.RUNTIME}  # The experiments could not tell these apart.
    for entry in (e for baseline in shipped_baselines() for e in baseline.entries if e.when):
        is_alike = entry.failure.reads_like(result)
        is_old = torch and "torch" in entry.versions and torch not in entry.versions["torch"]
        is_current = entry.fits_installed_versions and not is_old
        if is_alike and is_current and entry.failure.blame in blames and entry.covers(target):
            yield entry


class _Located:
    def __init__(self, culprit: Culprit, locator: Locator) -> None:
        place, value, twin = culprit.place, culprit.value, culprit.twin
        right, wrong = (each.array if each else None for each in (value, twin))
        call, parents = value and value.call, value.parents if value else ()
        samples = locator.check.example, locator.failure.sample or locator.check.example
        shapes = {tuple(getattr(x, "shape", ()) for x in s.inputs.values()) for s in samples}
        self._shape = () if right is None else right.shape
        self._facts = _arguments(value) | {
            "op": [place.what.removeprefix("aten."), place.frozen and place.frozen.name],
            "line": re.findall(r"\w+", place.site.source) if place.site else [],
            "node": place.node_types,
            "removed": bool(twin and not place.nodes),
            "resized": len(shapes) > 1,
            "result": value,
            "graph": twin,
            # The tracer gives a tensor that shares memory with a written one these two parents.
            "alias": parents[0] if call and parents[1:] and parents[1].call is call else [],
        }
        self._elements: list[dict[str, Any]] = [{}]
        if right is not None and wrong is not None:
            forms = [k for k in ("dtype", "shape") if getattr(right, k) != getattr(wrong, k)]
            self._facts["differs"] = forms or "values"
            self._elements = ("shape" not in forms and list(_worst(right, wrong))) or [{}]

    def fits(self, entry: Entry) -> bool:
        """At half of the wrong elements or more, since one call may have two faults."""
        fitting = (
            all(any(self._holds(trait, element) for trait in either) for either in entry.when)
            for element in self._elements
        )
        return 2 * sum(fitting) >= len(self._elements)

    def _holds(self, trait: Trait, element: Mapping[str, Any]) -> bool:
        found = self._follow(trait.path, element)
        if not trait.relation:
            return trait.is_denied != any(x is not None and x is not False for x in found)
        held = [trait.relation == "=" and str(x) in trait.values for x in found]
        for text in trait.values:
            try:
                others = [float(text)]
            except ValueError:
                others = self._follow(text.split("."), element) if "." in text else []
            for one, other in itertools.product(found, others):
                with contextlib.suppress(TypeError):
                    held.append(one is not None and _RELATIONS[trait.relation](one, other))
        return trait.is_denied != any(held)

    def _follow(self, path: Sequence[str], element: Mapping[str, Any]) -> list[Any]:
        found, at = element.get(path[0], self._facts.get(path[0], [])), element.get("at")
        for step in path[1:]:
            if step == "length":
                found = len(found) if isinstance(found, list | tuple) else []
            else:
                found = [self._step(each, step, at) for each in _flat(found)]
        return [self._number(each, at) for each in _flat(found)]

    def _step(self, item: Any, step: str, at: int | None) -> Any:
        if step in OF_NUMBERS:
            number = self._number(item, at)
            return OF_NUMBERS[step](number) if isinstance(number, int | float) else []
        if not isinstance(item, TracedValue):
            has_it = isinstance(item, int | float) and step in ("kind", "largest")
            return OF_TENSORS[step](np.array(item)) if has_it else []
        if step in OF_TENSORS:
            return [] if (array := item.array) is None else OF_TENSORS[step](array)
        maker = item.call and item.call.operator.removeprefix("aten.")
        return (_arguments(item) | {"constant": not item.is_data, "from": maker}).get(step, [])

    def _number(self, item: Any, at: int | None) -> Any:
        """A tensor stands for its element at that place of the result, if it lines up with that."""
        if not isinstance(item, TracedValue):
            return item
        if (array := item.array) is None or array.size == 1:
            return None if array is None else array.item()
        with contextlib.suppress(ValueError):
            return None if at is None else np.broadcast_to(array, self._shape).item(at)
        return None


def _arguments(value: TracedValue | None) -> dict[str, Any]:
    named = dict(value.call.arguments()) if value and value.call else {}
    every = _flat(list(named.values()))
    fixed = [x for x in every if not (isinstance(x, TracedValue) and x.is_data)]
    first_two = dict(zip(("input", "second"), named.values(), strict=False))
    return first_two | named | {"operand": every, "fixed": fixed}


def _flat(item: Any) -> list[Any]:
    is_list = isinstance(item, list) or (isinstance(item, tuple) and item)
    return [leaf for each in item for leaf in _flat(each)] if is_list else [item]


def _worst(right: Array, wrong: Array) -> Iterator[dict[str, Any]]:
    """A few elements whose relative error is near the worst. A wrong NaN or infinity is worst."""
    parts = []
    for one, other in in_blocks(right, wrong):
        x, y = widen(one), widen(other)
        with np.errstate(all="ignore"):  # Large integers may be equal once they are widened.
            errors = np.nan_to_num(abs(x - y) / np.maximum(abs(x), abs(y)), nan=100) + 1e-30
        is_same = (one == other) | (np.isnan(x) & np.isnan(y))
        parts.append(np.where(is_same, 0, errors).astype(np.float32))
    errors = np.concatenate(parts)
    found = np.flatnonzero(errors > errors.max(initial=0) / 10)
    for at in found[:: found.size // _ELEMENTS + 1].tolist():
        excess = wrong.item(at) - right.item(at)
        yield {"at": at, "excess": excess, "error": abs(excess) / (abs(right.item(at)) or math.nan)}
