"""Finding the branches that test again what an earlier branch has tested."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from onnxconform.core.places import Site
from onnxconform.pytorch.modes.watcher import Watcher, calling_frame, site_of


class RepeatedTests(Watcher):
    """Value numbering: tensors have one number if the same operators made them from the same."""

    def __init__(self) -> None:
        super().__init__()
        self._numbers: dict[Hashable, int] = {}
        self._tensors = WeakIdKeyDictionary()
        self._tested: set[Hashable] = set()
        self._first: set[Site] = set()
        self._again: set[Site] = set()

    @property
    def sites(self) -> set[Site]:
        return self._again - self._first

    def call(self, name: str, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        expression = name, self._numbered(args), self._numbered(list(kwargs.items()))
        result = func(*args, **kwargs)
        if name == "__bool__":
            sites = self._again if expression in self._tested else self._first
            sites.add(site_of(calling_frame()[0]))
            self._tested.add(expression)
        elif name == "__getitem__" and result.is_set_to(args[0]):  # A slice that takes it all.
            self._tensors[result] = self._tensors[args[0]]
        elif torch.is_tensor(result) and result not in self._tensors:
            self._tensors[result] = self._number(expression)
        return result

    def _numbered(self, value: Any) -> Hashable:
        if isinstance(value, list | tuple):
            return tuple(map(self._numbered, value))
        if not torch.is_tensor(value):
            return value if isinstance(value, int | float | str | None) else object()
        if value not in self._tensors:
            self._tensors[value] = self._number(object())
        return "tensor", self._tensors[value], value._version  # It counts writes in place.

    def _number(self, expression: Hashable) -> int:
        return self._numbers.setdefault(expression, len(self._numbers))
