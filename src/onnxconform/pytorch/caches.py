"""The caches of transformers as containers of tensors, told without importing it.

This runs inside the exported module, so it keeps to the Python that strict tracing can follow.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch

_MODULE = "transformers.cache_utils"
# A sliding layer counts the tokens that it has dropped, so its tensors are not all of its state.
_COUNTER = "cumulative_length"


def is_cache(node: object) -> bool:
    """A whole cache, or one of its layers."""
    return any(kind.__module__ == _MODULE for kind in type(node).__mro__)


def open_cache(node: Any) -> tuple[list[tuple[Any, str]], list[Any], Callable[[list[Any]], Any]]:
    """Its children's keys, the children, and a function that makes a like cache of others."""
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

    keys: list[tuple[Any, str]] = [(name, f".{name}") for name in names]
    keys += [(number, f".layers[{number}]") for number in range(len(layers))]
    return keys, [*(getattr(node, name) for name in names), *layers], rebuild


def _is_state(name: str, value: Any) -> bool:
    if name.startswith("_") or name == "layers":
        return False
    items = value.values() if isinstance(value, dict) else value
    held = items if isinstance(value, (list, dict)) else [value]
    return name == _COUNTER or any(isinstance(x, torch.Tensor) or is_cache(x) for x in held)
