"""The operators that choose among values, and the orders that PyTorch leaves open in them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from onnxconform.comparison.noise import Choice
from onnxconform.pytorch.calls.outputs import to_numpy
from onnxconform.pytorch.modes.watcher import Watcher, argument, operands

# For each operator that chooses among equal values, the position of its `dim`.
_ORDERING = {"sort": 1, "argsort": 1, "topk": 2, "kthvalue": 2, "median": 1, "mode": 1}
_CHOOSING = _ORDERING | dict.fromkeys(("argmax", "argmin", "max", "min"), 1)
WITH_OPEN_ORDERS = frozenset({*_ORDERING, "unique"})


class Choices(Watcher):
    """Collects in `seen` the positions that each such operator chose."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: list[Choice] = []

    def call(self, name: str, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = func(*args, **kwargs)
        gives_indices = name.startswith("arg") or isinstance(result, tuple)
        if name not in _CHOOSING or not gives_indices:
            return result
        x, dim = argument(args, kwargs, 0, "input"), argument(args, kwargs, _CHOOSING[name], "dim")
        dim, indices = kwargs.get("axis", dim), operands([result])[-1]
        if dim is None and name in ("argmax", "argmin"):
            x = x.reshape(-1)
        if x.ndim and x.numel() and not isinstance(dim, bool):
            axis = (-1 if dim is None else int(dim)) % x.ndim
            shape = [*x.shape[:axis], -1, *x.shape[axis + 1 :]]
            self.seen.append(
                Choice(to_numpy(x).copy(), axis, to_numpy(indices).reshape(shape).copy())
            )
        return result


class OpenOrders(Watcher):
    """Chooses anew where any order will do: by index as ONNX does, reversed, then at random."""

    def __init__(self, attempt: int) -> None:
        super().__init__()
        self.operator = ""
        """The last that was free to choose."""
        self._attempt = attempt
        self._generator = torch.Generator().manual_seed(attempt)

    def call(self, name: str, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = func(*args, **kwargs)
        if name == "unique" and kwargs.get("sorted") is False and kwargs.get("dim") is None:
            return self._unique(result, has_inverse=bool(kwargs.get("return_inverse")))
        is_open = name in _ORDERING and not kwargs.get("stable") and "out" not in kwargs
        if not is_open or (name == "median" and torch.is_tensor(result)):
            return result
        x, dim = argument(args, kwargs, 0, "input"), argument(args, kwargs, _ORDERING[name], "dim")
        if x.ndim == 0 or isinstance(dim, bool) or not x.numel():
            return result
        self.operator = name
        dim = kwargs.get("axis", -1) if dim is None else int(dim)
        order = self._order(x.shape[dim]).to(x.device)
        x = x.index_select(dim, order)
        if name in ("sort", "argsort"):
            descending = bool(argument(args, kwargs, 2, "descending"))
            values, indices = x.sort(stable=True, dim=dim, descending=descending)
        elif name == "topk":
            values, indices = self._topk(x, result[1].shape[dim], dim, args, kwargs)
        else:
            values, indices = func(
                x, *args[1:], **{k: v for k, v in kwargs.items() if k != "input"}
            )
        return order[indices] if name == "argsort" else type(result)((values, order[indices]))

    def _topk(
        self, x: torch.Tensor, k: int, dim: int, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> list[torch.Tensor]:
        largest, ordered = argument(args, kwargs, 3, "largest"), argument(args, kwargs, 4, "sorted")
        whole = x.sort(stable=True, dim=dim, descending=largest is None or bool(largest))
        taken = torch.arange(k) if ordered is None or ordered else self._order(k)
        return [part.index_select(dim, taken.to(x.device)) for part in whole]

    def _unique(self, result: Any, *, has_inverse: bool) -> Any:
        self.operator = "unique"
        parts = operands([result])
        order = self._order(len(parts[0])).to(parts[0].device)
        shuffled = [
            order.argsort()[part] if has_inverse and position == 1 else part[order]
            for position, part in enumerate(parts)
        ]
        return shuffled[0] if torch.is_tensor(result) else tuple(shuffled)

    def _order(self, length: int) -> torch.Tensor:
        if self._attempt > 1:
            return torch.randperm(length, generator=self._generator)
        return torch.arange(length).flip(0) if self._attempt else torch.arange(length)
