"""Eager runs with other values wherever PyTorch leaves a result open.

They are watched at the dispatcher, which sees into scripted code and into torch's own layers.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor

from onnxconform.core.sample import MASKED
from onnxconform.pytorch.modes.watcher import OperatorWatcher, named_arguments, operands, storage_of

ATTEMPTS = 6
_LARGE = 1e4
# IEEE 754 says what these make of NaN and infinities, or they only move values or test for those.
_DEFINED = frozenset(
    {"add", "sub", "rsub", "mul", "div", "neg", "abs", "reciprocal", "sqrt", "rsqrt", "exp", "log"}
    | {"sum", "mean", "gt", "ge", "lt", "le", "eq", "ne", "isnan", "isinf", "nan_to_num", "nansum"}
    | {"where", "masked_fill", "masked_select", "cat", "stack", "index", "index_select", "gather"}
    | {"index_put", "clone", "copy", "fill", "zero", "to_copy", "unsafe_view", "constant_pad_nd"}
    | {"flip", "roll", "repeat", "local_scalar_dense", "sigmoid", "tanh", "isposinf", "isneginf"}
)
_SHIFTS = frozenset({"lshift", "rshift", "ilshift", "irshift"}) | {
    f"bitwise_{side}_shift" for side in ("left", "right")
}


class IrregularityKind(Enum):
    NAN = auto()
    """One reaches an operator that may swallow it, as `argmax` and `relu` do."""
    OVERFLOW = auto()
    OUT_OF_DOMAIN = auto()
    """A cast or a shift out of range, a search among unsorted values, two writes to one place."""
    DRAW = auto()


class Irregularity(NamedTuple):
    kind: IrregularityKind
    operator: str


class Irregularities(OperatorWatcher):
    """Collects them in `seen`, and gives other values for those that are `varied`."""

    def __init__(self, varied: Collection[Irregularity] = (), attempt: int = 0) -> None:
        super().__init__()
        self.seen: set[Irregularity] = set()
        self._varied, self._attempt = varied, attempt
        self._generator = torch.Generator().manual_seed(attempt)
        self._overflowed: dict[int, Tensor] = {}
        """By storage, the results whose infinities come from an overflow."""

    def __exit__(self, *details: Any) -> None:
        """Only now, since the model may test for infinities. Any of these may be an output."""
        super().__exit__(*details)  # type: ignore[no-untyped-call]
        with torch.no_grad():
            for tensor in self._overflowed.values():
                tensor.masked_fill_(tensor.isinf(), 0)

    def call(self, name: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if func.is_view or "empty" in name:  # Uninitialised memory may hold anything.
            return func(*args, **kwargs)
        if name not in _DEFINED and not name.endswith("_like"):
            is_in_place = func.overloadpacket.__name__.endswith("_")
            args = [self._regular(x, name, is_in_place and not n) for n, x in enumerate(args)]
        floats = list(filter(_holds_floats, operands([*args, *kwargs.values()])))
        has_overflowed = any(storage_of(x) in self._overflowed for x in floats)
        is_asked_for = not has_overflowed and _asks_for_infinity(name, args, floats)
        arguments = named_arguments(func, args, kwargs)
        is_certain = _is_certain(name, arguments)
        result = func(*args, **kwargs)
        for y in filter(_holds_floats, () if is_asked_for else operands([result])):
            if y.isinf().any() and (has_overflowed or self._meets(IrregularityKind.OVERFLOW, name)):
                self._overflowed[storage_of(y)] = y
        if (
            is_certain is not None
            and not is_certain.all()
            and self._meets(IrregularityKind.DRAW, name)
        ):
            choices = arguments["self"].shape[-1] if name == "multinomial" else 2
            result.copy_(torch.where(is_certain, result, (result + 1 + self._attempt) % choices))
        is_open = _left_open(name, arguments, result)
        if (
            is_open is not None
            and is_open.any()
            and self._meets(IrregularityKind.OUT_OF_DOMAIN, name)
        ):
            result.copy_(torch.where(is_open, self._other_than(result), result))
        return result

    def _meets(self, kind: IrregularityKind, operator: str) -> bool:
        """Whether it is to be varied."""
        self.seen.add(irregularity := Irregularity(kind, operator))
        return irregularity in self._varied

    def _regular(self, x: Any, operator: str, is_written: bool) -> Any:
        if not isinstance(x, Tensor) or not _holds_floats(x):
            return x
        is_open = x.isnan()
        is_open &= bool(is_open.any()) and self._meets(IrregularityKind.NAN, operator)
        if storage_of(x) in self._overflowed:
            is_open |= x.isinf()
        if not is_open.any():
            return x
        regular = torch.where(is_open, self._other_than(x), x)
        return x.copy_(regular) if is_written else regular

    def _other_than(self, x: Tensor) -> Tensor:
        """The largest, the smallest, zeros, and then ordinary values."""
        if x.dtype == torch.bool:
            return ~x
        is_float = x.is_floating_point() or x.is_complex()
        most, least = (
            (_LARGE, -_LARGE) if is_float else (torch.iinfo(x.dtype).max, torch.iinfo(x.dtype).min)
        )
        if self._attempt < 3:
            return torch.full_like(x, (most, least, 0)[self._attempt])
        drawn = torch.randn(x.shape, generator=self._generator, dtype=torch.float32)
        return (drawn if is_float else drawn.abs() * 4).to(x)


class UnmaskedRows(OperatorWatcher):
    """Gives arbitrary weights to each row of attention in which every key is masked."""

    def __init__(self, attempt: int) -> None:
        super().__init__()
        self.has_seen_one = False
        self._generator = torch.Generator().manual_seed(attempt)

    def call(self, name: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if name not in ("softmax", "safe_softmax") and not name.startswith("scaled_dot_product"):
            return func(*args, **kwargs)
        arguments = named_arguments(func, args, kwargs)
        for key in ("self", "attn_mask", "attn_bias"):
            scores = arguments.get(key)
            if scores is not None and _holds_floats(scores) and scores.numel():
                is_masked = (scores <= MASKED).all(arguments.get("dim", -1), keepdim=True)
                self.has_seen_one |= bool(is_masked.any())
                drawn = torch.randn(scores.shape, generator=self._generator, dtype=torch.float32)
                arguments[key] = torch.where(is_masked, 4 * drawn.to(scores), scores)
        return func(**arguments)


def _left_open(name: str, arguments: dict[str, Any], result: Any) -> Tensor | None:
    """The elements of the result for which the arguments are outside the operator's domain."""
    if name in ("to_copy", "copy"):
        return _out_of_range(arguments.get("src", arguments["self"]), result)
    if name in _SHIFTS and isinstance(by := arguments["other"], Tensor):
        return torch.logical_or(by < 0, by >= 8 * result.itemsize - 1)
    if name in ("searchsorted", "bucketize") and arguments.get("sorter") is None:
        ends = arguments["sorted_sequence" if name == "searchsorted" else "boundaries"]
        is_unsorted: Tensor = (ends[..., 1:] < ends[..., :-1]).any(-1, keepdim=ends.ndim > 1)
        return is_unsorted
    if (places := _places_written(name, arguments)) is not None:
        return (places.reshape(-1).bincount(minlength=result.numel()) > 1).view(result.shape)
    return None


def _out_of_range(source: Tensor, result: Tensor) -> Tensor | None:
    is_integer = not (result.is_floating_point() or result.is_complex() or result.is_quantized)
    if not _holds_floats(source) or not is_integer or result.dtype == torch.bool:
        return None
    limits, whole = torch.iinfo(result.dtype), source.double().trunc().to(result.device)
    return ~((whole >= float(limits.min)) & (whole <= float(limits.max)))


def _places_written(name: str, arguments: dict[str, Any]) -> Tensor | None:
    """By an operator that overwrites them with several values, of which any one may stay."""
    if name not in ("scatter", "index_copy", "index_put", "index_put_impl", "put"):
        return None
    sources = operands(arguments.get(key) for key in ("src", "source", "values"))
    if not sources or sources[0].numel() < 2 or any(map(arguments.get, ("reduce", "accumulate"))):
        return None
    x = arguments["self"]
    places = torch.arange(x.numel(), device=x.device).view(x.shape)
    if name == "scatter":
        return places.gather(arguments["dim"], arguments["index"])
    if name == "index_copy":
        return places.index_select(arguments["dim"], arguments["index"])
    if name == "put":
        return places.take(arguments["index"])
    return places[tuple(slice(None) if each is None else each for each in arguments["indices"])]


def _is_certain(name: str, arguments: dict[str, Any]) -> Tensor | None:
    """Where a draw among a few outcomes has only one. Other seeds may well repeat such a draw."""
    if name == "multinomial":
        is_alone: Tensor = (arguments["self"] != 0).sum(-1, keepdim=True) <= 1
        return is_alone
    if name != "bernoulli":
        return None
    chance = torch.as_tensor(arguments.get("p", arguments["self"]), device=arguments["self"].device)
    return (chance == 0) | (chance == 1)


def _asks_for_infinity(name: str, args: Sequence[Any], floats: Sequence[Tensor]) -> bool:
    """As a mask does, which is filled with one, is the logarithm of a zero, or sums two minima."""
    if any(isinstance(value, float) and math.isinf(value) for value in args):
        return True
    if name == "log" and floats and ((floats[0] == 0) | (floats[0] == 1)).all():
        return True
    return not floats or any((x.isinf() | (x == torch.finfo(x.dtype).min)).any() for x in floats)


def _holds_floats(tensor: Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not tensor.is_nested
    return tensor.is_floating_point() and tensor.itemsize > 1 and is_dense
