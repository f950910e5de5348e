"""Seeing each ATen operator that an eager run calls. This takes torch's private API."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class DispatchMode(TorchDispatchMode):
    """One under which any model runs as it otherwise does."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # `torch.cond` compiles its branches even in eager.

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Or the first operator imports dynamo, which takes over a second.


class OperatorWatcher(DispatchMode):
    """It is given each operator by its name, without underscores at either end."""

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if not hasattr(func, "overloadpacket"):  # It is of a higher order, as `cond` is.
            return func(*args, **(kwargs or {}))
        return self.call(func.overloadpacket.__name__.strip("_"), func, args, kwargs or {})

    def call(self, name: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


def named_arguments(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Those that were given, by their names in the operator's schema."""
    names = (argument.name for argument in func._schema.arguments)
    return dict(zip(names, args, strict=False)) | kwargs


def storage_of(tensor: torch.Tensor) -> int:
    """The same for a tensor and its views, as long as one of them lives."""
    return int(tensor.untyped_storage()._cdata)
