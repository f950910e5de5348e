"""Running a model for its path alone, on sizes that would be too costly to compute."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import torch

from onnxconform.core.tolerance import Array, is_inexact
from onnxconform.pytorch.calls.outputs import from_numpy
from onnxconform.pytorch.modes.paths import ESCAPES, CutShort
from onnxconform.pytorch.modes.watcher import Watcher, argument, operands
from onnxconform.verifier.references import LARGEST_IN_OUTLINE

_META = torch.device("meta")
# Even on meta tensors, these take a step for each position of a sequence.
_STEPWISE = frozenset({"lstm", "gru", "rnn_tanh", "rnn_relu", "unbind", "__iter__"})
_MOST_STEPS = 64
# Their meta kernels are slow Python, and each layer of a deep model would ask them the same.
_RECURRING = frozenset(
    {"linear", "conv2d", "layer_norm", "batch_norm", "gelu", "scaled_dot_product_attention"}
    | {"add", "mul", "addmm", "matmul", "softmax"}
)


class Outliner(Watcher):
    """Whatever involves a weight, a meta tensor or a large result is done on meta tensors.

    The rest is computed, because a model may well decide on small tensors that follow from sizes
    and masks alone, as in `position_ids.max() > limit`.
    """

    def __init__(self) -> None:
        super().__init__()
        self._overwritten: dict[int, torch.Tensor] = {}
        """Real tensors that a meta tensor has been written into."""
        self._results: dict[Hashable, torch.Tensor] = {}

    def call(self, name: str, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if name == "device":  # Or all that the model makes on its input's device would be meta.
            return torch.device("cpu") if args[0].is_meta else func(*args)
        if name in ("cpu", "cuda") and args[0].is_meta:
            return args[0]
        read = operands([*args, *kwargs.values()])
        if name in _STEPWISE and _steps(name, args, kwargs) > _MOST_STEPS:
            raise CutShort
        is_known = not any(x.is_meta or id(x) in self._overwritten for x in read)
        if name in ESCAPES:
            if not is_known:
                raise CutShort
            return func(*args, **kwargs)
        is_computable = is_known and not any(isinstance(x, torch.nn.Parameter) for x in read)
        try:
            result = self._on_meta_tensors(name, func, args, kwargs)
        except Exception as error:
            if is_computable:
                return func(*args, **kwargs)
            if isinstance(error, NotImplementedError) or "meta" in str(error).lower():
                raise CutShort from error
            raise
        if is_computable and all(x.numel() <= LARGEST_IN_OUTLINE for x in operands([result])):
            return func(*args, **kwargs)
        if name == "__setitem__" or (name.endswith("_") and not name.endswith("__")):
            self._overwritten |= {id(x): x for x in read[:1]}
        return result

    def _on_meta_tensors(
        self, name: str, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        key = (func, repr(_layouts([args, list(kwargs.items())]))) if name in _RECURRING else None
        if key in self._results:
            return torch.empty_like(self._results[key])
        with _META:
            result = func(*map(_on_meta, args), **{k: _on_meta(v) for k, v in kwargs.items()})
        if key and isinstance(result, torch.Tensor):
            self._results[key] = torch.empty_like(result)
        return result


def outline_of(array: Array, like: torch.Tensor) -> torch.Tensor:
    """An input for an `Outliner`. An array that is one broadcast value gives only its shape."""
    if is_inexact(array) or (array.size > 1 and not any(array.strides)):
        return torch.empty(array.shape, dtype=like.dtype, device=_META)
    return from_numpy(np.require(array, requirements=["C", "W"]), like)


def _steps(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> int:
    if name in ("unbind", "__iter__"):
        return int(args[0].shape[argument(args, kwargs, 1, "dim") or 0])
    return int(max(args[0].shape[:-1]))


def _layouts(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype
    return list(map(_layouts, value)) if isinstance(value, list | tuple) else value


def _on_meta(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value if value.is_meta else value.detach().to(_META)
    if isinstance(value, torch.device) or (isinstance(value, str) and value == "cpu"):
        return _META
    return type(value)(map(_on_meta, value)) if type(value) in (list, tuple) else value
