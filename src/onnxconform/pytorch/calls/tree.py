"""Nested inputs and outputs: torch's pytrees, and the containers that those leave out.

Among those are the caches of transformers, which are recognised without importing it.
This runs inside the exported module, so it keeps to the Python that strict tracing can follow.
"""

from __future__ import annotations

import copy
import dataclasses
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree

from onnxconform.core.errors import UsageError
from onnxconform.core.limits import DEEPEST_NESTING

_CACHE_MODULE = "transformers.cache_utils"
# A sliding layer counts the tokens that it has dropped, so its tensors are not all of its state.
_COUNTER = "cumulative_length"


class TreeStep(NamedTuple):
    """How a container leads to one of its children."""

    position: int
    key: Any
    text: str


class TreeLeaf(NamedTuple):
    steps: tuple[TreeStep, ...]
    value: Any

    @property
    def path(self) -> str:
        return "".join(step.text for step in self.steps)


class _Container(NamedTuple):
    keys: list[tuple[Any, str]]
    children: list[Any]
    rebuild: Callable[[list[Any]], Any]


def leaves(node: Any, steps: tuple[TreeStep, ...] = ()) -> Iterator[TreeLeaf]:
    container = _open(node)
    if container is None:
        yield TreeLeaf(steps, node)
        return
    if len(steps) > DEEPEST_NESTING:
        raise UsageError(f"arguments and results may be nested {DEEPEST_NESTING} levels at most")
    for position, child in enumerate(container.children):
        yield from leaves(child, (*steps, TreeStep(position, *container.keys[position])))


def tensors_in(node: Any) -> list[torch.Tensor]:
    return [leaf.value for leaf in leaves(node) if isinstance(leaf.value, torch.Tensor)]


def with_tensors(node: Any, tensors: Iterable[Any]) -> Any:
    """The same structure, with `tensors` in the places of its own."""
    return _replace(node, iter(tensors))


def with_leaves(
    node: Any, change: Callable[[TreeLeaf], Any], steps: tuple[TreeStep, ...] = ()
) -> Any:
    if (container := _open(node)) is None:
        return change(TreeLeaf(steps, node))
    further = ((*steps, TreeStep(n, *key)) for n, key in enumerate(container.keys))
    pairs = zip(container.children, further, strict=True)
    return container.rebuild([with_leaves(child, change, path) for child, path in pairs])


def cloned(node: Any) -> Any:
    """The same structure, with tensors that share no memory with its own."""
    return with_tensors(node, [tensor.detach().clone() for tensor in tensors_in(node)])


def is_from_transformers(model: object) -> bool:
    """Without importing it: whoever has such a model has done that."""
    module = sys.modules.get("transformers.modeling_utils")
    return isinstance(model, getattr(module, "PreTrainedModel", ()))


def _replace(node: Any, tensors: Iterator[torch.Tensor]) -> Any:
    if isinstance(node, torch.Tensor):
        return next(tensors)
    container = _open(node)
    if container is None or not (tensors_in(node) or _is_cache(node)):  # A call fills a cache.
        return node
    return container.rebuild([_replace(child, tensors) for child in container.children])


def _open(node: Any) -> _Container | None:
    if node is None or isinstance(node, (torch.Tensor, bool, int, float, str)):
        return None
    if isinstance(node, Mapping):
        return _open_mapping(node)
    if isinstance(node, (list, tuple)):
        return _open_sequence(node)
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return _open_dataclass(node)
    if _is_cache(node):
        return _open_cache(node)
    children, spec = pytree.tree_flatten(node, is_leaf=lambda child: id(child) != id(node))
    return None if spec.is_leaf() else _Container(_index_keys(children), children, spec.unflatten)


def _open_sequence(node: Any) -> _Container:
    kind = type(node)
    if hasattr(node, "_fields"):
        return _Container(_attribute_keys(kind._fields), list(node), lambda new: kind(*new))
    fields = getattr(kind, "__match_args__", ())  # As the results of `topk` and `max` have.
    keys = _attribute_keys(fields) if len(fields) == len(node) else _index_keys(node)
    return _Container(keys, list(node), kind)


def _open_mapping(node: Any) -> _Container:
    """A key that is a tensor is a child too, just before its value, as tracing has it."""
    keys: list[tuple[Any, str]] = []
    children = []
    for position, (key, value) in enumerate(node.items()):
        if isinstance(key, torch.Tensor):
            keys += [(None, f".keys()[{position}]"), (None, f".values()[{position}]")]
            children += [key, value]
        else:
            keys.append((key, f'["{key}"]' if isinstance(key, str) else f"[{key!r}]"))
            children.append(value)

    def rebuild(new_children: list[Any]) -> Any:
        new = iter(new_children)
        items = {(next(new) if isinstance(k, torch.Tensor) else k): next(new) for k in node}
        if type(node) is dict or not hasattr(node, "__setitem__"):
            return type(node)(items)
        rebuilt = copy.copy(node)
        for key in node:
            if isinstance(key, torch.Tensor):
                del rebuilt[key]
        for key, value in items.items():
            rebuilt[key] = value
        return rebuilt

    return _Container(keys, children, rebuild)


def _open_dataclass(node: Any) -> _Container:
    names = [field.name for field in dataclasses.fields(node)]

    def rebuild(children: list[Any]) -> Any:
        rebuilt = copy.copy(node)  # Not through __init__, which may compute or validate.
        for name, child in zip(names, children, strict=True):
            object.__setattr__(rebuilt, name, child)
        return rebuilt

    return _Container(_attribute_keys(names), [getattr(node, name) for name in names], rebuild)


def _open_cache(node: Any) -> _Container:
    names = [name for name, value in vars(node).items() if _is_state(name, value)]
    layers = node.layers if isinstance(getattr(node, "layers", None), list) else []

    def rebuild(children: list[Any]) -> Any:
        rebuilt = copy.copy(node)
        for name, value in {**vars(node), **dict(zip(names, children, strict=False))}.items():
            # A call writes into its lists and dicts.
            setattr(rebuilt, name, copy.copy(value) if isinstance(value, (list, dict)) else value)
        if layers:
            rebuilt.layers = children[len(names) :]
        return rebuilt

    keys = _attribute_keys(names)
    keys += [(number, f".layers[{number}]") for number in range(len(layers))]
    return _Container(keys, [*(getattr(node, name) for name in names), *layers], rebuild)


def _is_cache(node: object) -> bool:
    """A whole cache, or one of its layers."""
    return any(kind.__module__ == _CACHE_MODULE for kind in type(node).__mro__)


def _is_state(name: str, value: Any) -> bool:
    if name.startswith("_") or name == "layers":
        return False
    items = value.values() if isinstance(value, dict) else value
    held = items if isinstance(value, (list, dict)) else [value]
    return name == _COUNTER or any(isinstance(x, torch.Tensor) or _is_cache(x) for x in held)


def _index_keys(children: Iterable[Any]) -> list[tuple[Any, str]]:
    return [(position, f"[{position}]") for position, _ in enumerate(children)]


def _attribute_keys(names: Iterable[str]) -> list[tuple[Any, str]]:
    return [(name, f".{name}") for name in names]
