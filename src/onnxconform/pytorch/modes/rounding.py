"""Eager runs that round as another right implementation might: less, or the other way."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from onnxconform.comparison.noise import Nudge
from onnxconform.core.tolerance import BLOCK
from onnxconform.pytorch.calls.outputs import from_numpy, to_numpy
from onnxconform.pytorch.modes.watcher import Watcher, argument, operands

_HALVES = (torch.float16, torch.bfloat16)
_CASTS = frozenset({"to", "_to_copy", "type", "type_as", "half", "bfloat16", "float", "double"})
# Operators that are not named here move, choose or compare values, and so are exact.
_ARITHMETIC = frozenset(
    {"add", "radd", "sub", "rsub", "mul", "rmul", "div", "rdiv", "truediv", "rtruediv", "sqrt"}
    | {"true_divide", "divide", "multiply", "subtract", "reciprocal", "square"}
    | {"leaky_relu", "prelu", "hardswish", "hardsigmoid", "prod", "cumprod"}
    | {"deg2rad", "rad2deg"}
)
_FUSED = frozenset({"addcmul", "addcdiv", "lerp"})
# Runtimes approximate these. Those of the second set are then off by a share of 1, however small
# the result is: a sigmoid is often computed from a tanh.
_FUNCTIONS = frozenset(
    {"exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "pow", "rpow", "rsqrt", "tanh", "erf"}
    | {"sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "softsign"}
    | {"asinh", "acosh", "atanh", "hypot", "xlogy"}
)
_SATURATING = frozenset(
    {"sigmoid", "expit", "gelu", "silu", "mish", "softplus", "elu", "selu", "celu", "erfc"}
    | {"log_sigmoid", "logsigmoid", "tanhshrink", "logit", "sinc", "logaddexp", "logaddexp2"}
)
# These multiply such a function by their argument, and so its error too, until it has saturated.
_GATED, _SATURATED = frozenset({"gelu", "silu", "mish"}), 20
_SUMS = frozenset({"sum", "mean", "cumsum"})
_LINEAR = re.compile(r"linear|r?matmul|b?mm|mv|dot|(add|badd)b?mm|einsum|conv.*|.*avg_pool\dd")
_COMPOSITE = re.compile(
    r".*_norm|norm|normalize|(log_)?softmax|logsumexp|var|std|.*attention.*"
    r"|cosine_similarity|cdist|pairwise_distance|stft|fft_.*"
    r"|softmin|logcumsumexp|var_mean|.*_loss|.*cross_entropy.*|kl_div|lp_pool\dd"
)
_RESAMPLING = re.compile(r"interpolate|upsample_.*|grid_sample.*|roi_align")
_RECURRENT = re.compile(r"(lstm|gru|rnn_tanh|rnn_relu)(_cell)?|mkldnn_rnn_layer")
_REQUANTIZING = re.compile(r"conv|linear|add|mul|norm|avg|sigmoid|tanh|swish|softmax|interpolate")
_ORDERINGS = frozenset({"gt", "ge", "lt", "le", "__gt__", "__ge__", "__lt__", "__le__"})
_ULPS = 4
_SAMPLED = 1000
_LARGEST_EXACT_SUM = 1 << 19
_FLIPPED_SHARE = 1 / 32
_HALF_A_STEP = 0.55
# A zero point of up to this much is added before a value is rounded.
_LEVELS = 256


def in_float32(x: torch.Tensor) -> torch.Tensor:
    return x.float() if x.dtype in _HALVES else x


class Unrounded(Watcher):
    """The inputs and weights are widened already. This widens what the model itself narrows.

    onnxruntime computes most float16 operators in float32 and drops the casts between them. Values
    that tie in eager, or that land on a whole number, then do not.
    """

    def __init__(self) -> None:
        super().__init__()
        self._last_cast: tuple[torch.Tensor, torch.Tensor] | None = None
        """As the model got it, and as it asked for it."""

    def call(self, name: str, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = func(*args, **kwargs)
        if not isinstance(result, torch.Tensor):
            return result
        last, self._last_cast = self._last_cast, None
        if name in _CASTS and last and last[0] is args[0] and result.is_floating_point():
            return last[1].to(result.dtype)  # A cast there and back asks for the rounding.
        if name in _CASTS and result.dtype in _HALVES:
            self._last_cast = args[0].to(result.device, torch.float32, copy=True), result
            return self._last_cast[0]
        return in_float32(result)


class Perturber(Watcher):
    """Moves each operator's result by as much as its rounding could."""

    def __init__(self, nudge: Nudge) -> None:
        super().__init__()
        self._nudge = nudge
        self._generator = torch.Generator().manual_seed(nudge.attempt // 2)
        self._sign = (-1) ** nudge.attempt
        self._has_accumulated = self._has_requantized = False

    def call(self, name: str, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        plain = name.strip("_").removeprefix("special_").removeprefix("linalg_")
        is_approximated = plain in _FUNCTIONS or plain in _SATURATING
        first = operands(args)[:1]
        given = first[0].clone() if is_approximated and first else None  # It may be overwritten.
        if plain == "fake_quantize_per_tensor_affine" and self._has_accumulated and len(args) > 1:
            args = (self._with_a_quantized_bias(*args[:2]), *args[1:])
        if name in _ORDERINGS and first and isinstance(args[-1], float) and self._sign < 0:
            args = (in_float32(first[0]), *args[1:])  # Eager would round the number to 16 bits.
        if plain == "quantize_per_tensor" and first and len(args) > 1:
            args = (self._off_its_ties(*args[:2]), *args[1:])
        elif self._has_requantized and _REQUANTIZING.search(plain):
            args = tuple(self._requantized(x) if is_requantized(plain, x) else x for x in args)
        # Eager may round these once, where the graph rounds the product and then the sum.
        is_fused = plain in _FUSED or (plain in _ARITHMETIC and kwargs.get("alpha", 1) != 1)
        addend = first[0].abs() if is_fused and first else None
        result = func(*args, **kwargs)
        if not (results := operands([result])):
            return result
        y = results[0]
        self._has_requantized |= is_requantized(plain, y)
        if not _is_movable(y):
            return result
        if plain == "dequantize" and first and first[0].is_quantized:
            self._move_by_half_a_step(y, first[0])
        elif addend is not None:
            self._accumulate(y, (addend + y.abs()).expand_as(y), terms=1)
        elif plain in _ARITHMETIC:
            y.copy_(from_numpy(self._nudge(to_numpy(y)), y))
        elif given is not None:
            for part, x in _in_blocks(y, given.expand_as(y)):
                self._approximate(part, x, plain)
        elif (plain in _SUMS or _LINEAR.fullmatch(plain)) and not _is_in_place(name, kwargs):
            self._has_accumulated = True
            if plain in _SUMS and first and self._nudge.attempt % 4 < 2:
                _add_in_order(y, first[0], argument(args, kwargs, 1, "dim"), plain)
            magnitudes = func(*map(_magnitudes, args), **kwargs)
            for part, x in _in_blocks(y, magnitudes):
                self._accumulate(part, x, _terms(plain, first, y))
        elif _COMPOSITE.fullmatch(plain):
            least = 0 if plain == "softmax" else _typical(y)
            for [part] in _in_blocks(y):
                self._move(part, _ULPS * _eps(y) * (part.abs() + least) * self._noise(part))
        elif _RESAMPLING.fullmatch(plain) and first:  # A coordinate is off by a share of its axis.
            length = max(first[0].shape[2:], default=1)
            error = _eps(y) * max(length, _ULPS) * _typical(y)
            for [part] in _in_blocks(y):
                self._move(part, error * self._noise(part))
        elif _RECURRENT.fullmatch(plain):  # A gate is off by a share of 1, times a state.
            largest = max(float(x.abs().max()) for x in operands(args) if _is_movable(x))
            for state in filter(_is_movable, results):
                self._move(state, _ULPS * _eps(y) * max(largest, 1) * self._noise(state))
        return result

    def _approximate(self, y: torch.Tensor, x: torch.Tensor, name: str) -> None:
        """Equal arguments keep equal results, and results that every runtime gets exactly stay."""
        x = x.to(_wide(y))
        noise = torch.from_numpy(np.asarray(self._nudge.noise(to_numpy(x)))).to(y.device)
        size = y.abs().clamp(min=1) if name in _SATURATING else y.abs()
        if name in _GATED:
            size = size.maximum(x.abs().clamp(max=_SATURATED))
        is_exact = x == 0
        if name in ("pow", "rpow", "rsqrt", "log", "log2"):
            is_exact = is_exact | (_is_round(x) & _is_round(y))
        self._move(y, (_ULPS * _eps(y) * size * noise.reshape(y.shape)).masked_fill(is_exact, 0))
        # Some runtimes keep to the function's range, and onnxruntime's tanh reaches 1.0000002.
        if name in ("sigmoid", "expit", "tanh") and self._nudge.attempt % 4 < 2:
            y.clamp_(-1 if name == "tanh" else 0, 1)

    def _accumulate(self, y: torch.Tensor, magnitudes: torch.Tensor, terms: int) -> None:
        """Terms may be added in any order, and with no more precision than float32 has."""
        magnitudes = magnitudes.to(_wide(y))
        error = _eps(y) * (magnitudes + math.sqrt(terms) / 4 * y.abs())
        is_exact = _is_round(y) & _is_round(magnitudes) & (magnitudes < _LARGEST_EXACT_SUM)
        self._move(y, (error * self._noise(y)).masked_fill(is_exact, 0))

    def _move(self, y: torch.Tensor, error: torch.Tensor) -> None:
        y.copy_(y.to(_wide(y)) + error.nan_to_num(0, 0, 0))
        if y.itemsize < 4:  # A runtime may keep it in float32, where eager rounds it.
            y.copy_(from_numpy(self._nudge(to_numpy(y)), y))

    def _requantized(self, y: torch.Tensor) -> torch.Tensor:
        """A few values land on the next step. Which ones cannot be seen from outside."""
        noise = self._noise(y)
        moved = y.dequantize() + y.q_scale() * noise.sign() * (noise.abs() < _FLIPPED_SHARE)
        return torch.quantize_per_tensor(moved, y.q_scale(), y.q_zero_point(), y.dtype)

    def _with_a_quantized_bias(self, x: torch.Tensor, scale: Any) -> torch.Tensor:
        """A runtime that fuses a layer with the quantization around it rounds its bias as well."""
        is_weight = isinstance(x, torch.nn.Parameter)
        return x if is_weight else (x + 2 * _FLIPPED_SHARE * scale * self._noise(x)).to(x.dtype)

    def _move_by_half_a_step(self, y: torch.Tensor, quantized: torch.Tensor) -> None:
        """Twice the spread is allowed, so this lets any one value be one step off, but not two."""
        if self._has_requantized and quantized.qscheme() == torch.per_tensor_affine:
            y += _HALF_A_STEP * quantized.q_scale() * self._noise(y).sign()

    def _off_its_ties(self, x: torch.Tensor, scale: Any) -> torch.Tensor:
        """Only a value halfway between two steps is in doubt, and not if the division is exact."""
        if math.frexp(float(scale))[0] == 0.5:
            return x
        error: torch.Tensor = _ULPS * _eps(x) * (x.abs() + _LEVELS * scale)
        return (x + error * self._noise(x).sign()).to(x.dtype)

    def _noise(self, like: torch.Tensor) -> torch.Tensor:
        uniform = torch.rand(like.shape, generator=self._generator, dtype=torch.float32)
        noise: torch.Tensor = self._sign * (2 * uniform - 1).to(like.device)
        return noise


def is_requantized(operator: str, y: object) -> bool:
    """Whether it is computed from quantized values and rounded to a step in one go."""
    if not isinstance(y, torch.Tensor) or not y.is_quantized:
        return False
    return bool(_REQUANTIZING.search(operator)) and y.qscheme() == torch.per_tensor_affine


def _in_blocks(y: torch.Tensor, *others: torch.Tensor) -> Iterator[tuple[torch.Tensor, ...]]:
    """Views of each. Moving a whole result at once would take several times its memory."""
    if y.numel() <= BLOCK or any(x.shape != y.shape for x in others):
        yield y, *others
        return
    longest = int(np.argmax(y.shape))
    for halves in zip(*(x.chunk(2, longest) for x in (y, *others)), strict=True):
        yield from _in_blocks(*halves)


def _is_movable(y: torch.Tensor) -> bool:
    is_dense = y.layout == torch.strided and not y.is_nested and 0 not in y.stride()
    return y.is_floating_point() and y.itemsize > 1 and is_dense and y.numel() > 0


def _add_in_order(y: torch.Tensor, x: torch.Tensor, dim: Any, name: str) -> None:
    """Eager sums in double or by pairs. Term by term, errors pile up where terms repeat."""
    if not isinstance(dim, int) or not x.ndim or not x.numel() or x.dtype != y.dtype:
        return
    with np.errstate(all="ignore"):
        sums = torch.from_numpy(np.cumsum(to_numpy(x.to(_wide(x))), dim))
    if name != "cumsum":
        sums = sums.select(dim, -1) / (x.shape[dim] if name == "mean" else 1)
    y.copy_(sums.reshape(y.shape))


def _is_in_place(name: str, kwargs: dict[str, Any]) -> bool:
    return (name.endswith("_") and not name.endswith("__")) or "out" in kwargs


def _magnitudes(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.abs() if value.is_floating_point() else value
    return type(value)(map(_magnitudes, value)) if type(value) in (list, tuple) else value


def _terms(name: str, first: Sequence[torch.Tensor], y: torch.Tensor) -> int:
    """How many are added one after another. Products of matrices are summed in blocks."""
    if name == "cumsum":
        return max(y.shape, default=1)
    return first[0].numel() // y.numel() if name in _SUMS and first else 1


def _typical(y: torch.Tensor) -> torch.Tensor:
    return y.reshape(-1)[:: y.numel() // _SAMPLED + 1].abs().nan_to_num(0, 0, 0).median()


def _wide(y: torch.Tensor) -> torch.dtype:
    return torch.promote_types(y.dtype, torch.float32)


def _eps(y: torch.Tensor) -> float:
    return torch.finfo(_wide(y)).eps


def _is_round(x: torch.Tensor) -> torch.Tensor:
    return (x * 16).frac() == 0
