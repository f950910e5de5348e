"""Watching an eager run for results that PyTorch leaves unspecified, and for tests of sizes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from onnxconform.pytorch.tree import tensors_in

_CASTS = frozenset({"to", "type", "type_as", "long", "int", "short", "char", "byte"})


class Watcher(TorchFunctionMode):
    """Sees each call of a torch function, by name."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        return self.call(getattr(func, "__name__", ""), func, *args, **(kwargs or {}))

    def call(self, name: str, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError


class Irregularities(Watcher):
    """Collects in `seen` what went out of range on the way, even if the output hides it."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: set[str] = set()

    def call(self, name: str, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = func(*args, **kwargs)
        if "empty" in name:  # Uninitialised memory may hold anything.
            return result
        for tensor in tensors_in(result):
            if tensor.is_floating_point() and tensor.layout == torch.strided:
                self.seen |= {"NaN"} if tensor.isnan().any() else set()
                self.seen |= {"infinity"} if tensor.isinf().any() else set()
            elif name in _CASTS and _overflows(args[0], tensor.dtype):
                self.seen.add("a cast out of range")
        return result


class FirstOfTies(Watcher):
    """Has `topk` order ties by index, as ONNX does. PyTorch allows itself any order."""

    def __init__(self) -> None:
        super().__init__()
        self.used = False

    def call(self, name: str, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if name != "topk" or "out" in kwargs:
            return func(*args, **kwargs)
        self.used = True
        return _stable_topk(*args, **kwargs)


class SizeLimits(Watcher):
    """Collects in `seen` each size and the number that Python code has compared it with."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: set[tuple[int, int]] = set()

    def call(self, name: str, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = func(*args, **kwargs)
        if isinstance(result, torch.Size):
            return torch.Size([_Size(size, self.seen) for size in result])
        return _Size(result, self.seen) if name == "size" else result


def _noting(comparison: Callable[[int, Any], bool]) -> Callable[[_Size, Any], bool]:
    def compare(size: _Size, other: Any) -> bool:
        if type(other) is int:
            size.seen.add((int(size), other))
        return comparison(size, other)

    return compare


class _Size(int):
    seen: set[tuple[int, int]]

    def __new__(cls, value: int, seen: set[tuple[int, int]]) -> _Size:
        size = super().__new__(cls, value)
        size.seen = seen
        return size

    __lt__, __le__ = _noting(int.__lt__), _noting(int.__le__)
    __gt__, __ge__ = _noting(int.__gt__), _noting(int.__ge__)


def _stable_topk(
    input: torch.Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> Any:
    if input.ndim == 0:
        return input.topk(k)
    ordered = torch.sort(input, stable=True, dim=dim, descending=bool(largest))
    values, indices = (part.narrow(dim, 0, int(k)) for part in ordered)
    return torch.return_types.topk((values, indices))


def _overflows(source: Any, dtype: torch.dtype) -> bool:
    if not torch.is_tensor(source) or not source.is_floating_point():
        return False
    if dtype == torch.bool or dtype.is_complex or dtype.is_floating_point:
        return False
    limits = torch.iinfo(dtype)
    whole = source.double().trunc()
    return bool(((whole < float(limits.min)) | (whole > float(limits.max))).any())
