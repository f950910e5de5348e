"""Running one statement in eager, and refusing it if its result is not one to hold anyone to."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import torch

from onnxconform.core.tolerance import Array
from onnxconform.fuzz.literals import dtype_literal
from onnxconform.fuzz.operators import FAMILY_OF
from onnxconform.fuzz.program import Literal, Statement
from onnxconform.fuzz.scope import GLOBALS
from onnxconform.pytorch.undefined import Irregularities

Operands = Mapping[str, torch.Tensor]
_MOST_ELEMENTS, _HIGHEST_RANK = 600, 5
_LARGEST, _LARGEST_HALF, _LARGEST_GATED = 1e6, 16, 8
_NARROW = (torch.uint8, torch.int8)
# These can leave the range of a wider integer too, and often wrap around to zero.
_GROWING = ("prod", "cumprod", "pow", "pow_")
# These can write twice to one place, or shift or cast out of range. Watching the rest is slow.
_WATCHED = ("indexing", "write", "logic", "cast")
_GATES = {"rnn": 1, "gru": 3, "lstm": 4}
# Besides these, every operator from floats to integers or booleans has jumps. A pole is one, and
# so is the end of a domain.
_WITH_JUMPS = frozenset(
    {"floor", "ceil", "round", "trunc", "frac", "sign", "unique", "fake_quantize", "vector_norm"}
    | {"remainder", "fmod", "floor_divide", "rounded_div", "heaviside", "copysign", "atan2"}
    | {"hardshrink", "threshold", "logical_or_", "normalize", "cosine_similarity", "pow", "xlogy"}
    | {"acos", "asin", "acosh", "atanh", "div", "div_", "reciprocal"}
)
_JUMP, _SLIP = 0.01, 0.1


class Unfair(Exception):
    """Eager refuses a statement, or gives a result that is an accident of its implementation."""


def fair_result(statement: Statement, operands: Operands, rounded: Collection[str]) -> torch.Tensor:
    """`rounded` names the operands whose last digits another right implementation may not share."""
    _require_a_meaning(statement, [operands[name] for name in statement.operands])
    watcher = Irregularities()
    with watcher if FAMILY_OF[statement.operator] in _WATCHED else contextlib.nullcontext():
        result = _result(statement, operands)
    if watcher.seen:
        raise Unfair("PyTorch leaves its result open")
    if result.numel() > _MOST_ELEMENTS or result.ndim > _HIGHEST_RANK:
        raise Unfair("its result is too large to read")
    # Runtimes and decompositions may do their intermediate steps in float16 too.
    if not magnitude(result) <= (_LARGEST_HALF if result.dtype == torch.float16 else _LARGEST):
        raise Unfair("its values are too large, or not finite")
    if statement.operator in _GATES and max(map(magnitude, operands.values())) > _LARGEST_GATED:
        raise Unfair("a large state or weight multiplies the rounding error of a closed gate")
    _require_no_wrapping(statement, operands, result)
    if rounded and (statement.operator in _WITH_JUMPS or not result.is_floating_point()):
        _require_no_jump(statement, operands, rounded, result)
    return result


def passes_on_errors(statement: Statement, operands: Operands, name: str, result: Array) -> bool:
    """Whether its result would show that this operand is off by a factor, as a norm's would not."""
    try:
        other = _result(statement, {**operands, name: operands[name] * (1 + _SLIP)}).numpy()
    except Unfair:
        return False
    return _is_far(other, result)


def magnitude(x: torch.Tensor) -> float:
    return float(np.abs(x.numpy(), dtype=float).max(initial=0))


def _result(statement: Statement, operands: Operands) -> torch.Tensor:
    """A write is made to a copy."""
    scope = dict(operands)
    if statement.result is None:
        scope[statement.target] = operands[statement.target].clone()
    assignment = f"{statement.result} = " if statement.result else ""
    try:
        exec(assignment + statement.code(), GLOBALS, scope)
    except Exception as error:
        raise Unfair("eager refuses it") from error
    return scope[statement.target]


def _require_a_meaning(statement: Statement, tensors: Sequence[torch.Tensor]) -> None:
    """These are calls that eager does not check."""
    operator = statement.operator
    if "F.conv" in statement.form and not tensors[1].numel():
        raise Unfair("without channels, the shape of a convolution's result is arbitrary")
    if "**" in statement.form and operator == "pow" and tensors[-1].numpy().min(initial=0) < 0:
        is_exponent = statement.arguments[-1] in statement.variables
        if is_exponent and not any(x.is_floating_point() for x in tensors):
            raise Unfair("an integer has no negative powers")
    if operator == "bucketize" and not torch.equal(tensors[-1], tensors[-1].sort().values):
        raise Unfair("a search among unsorted boundaries ends anywhere")
    if operator in _GATES and len(tensors) > 3 and not _fit_a_layer(_GATES[operator], *tensors):
        raise Unfair("the sizes of a recurrent layer do not agree, and eager would overrun them")


def _fit_a_layer(gates: int, x: torch.Tensor, *others: torch.Tensor) -> bool:
    *states, _, from_state = others
    if x.ndim != 3 or from_state.ndim != 2 or not all(t.numel() for t in (x, *others)):
        return False
    hidden = from_state.shape[1]
    shapes: list[tuple[int, ...]] = [(1, x.shape[1], hidden)] * len(states)
    shapes += [(gates * hidden, x.shape[2]), (gates * hidden, hidden)]
    return [t.shape for t in others] == shapes and all(t.dtype == x.dtype for t in others)


def _require_no_wrapping(statement: Statement, operands: Operands, result: torch.Tensor) -> None:
    if statement.operator in _GROWING and not result.is_floating_point():
        wide = {name: x.double().trunc() for name, x in operands.items()}
        statement = _asking_for("float64", result.dtype, statement)
    elif any(x.dtype in _NARROW for x in (*operands.values(), result)):
        wide = {name: x.long() if x.dtype in _NARROW else x for name, x in operands.items()}
        if result.dtype in _NARROW:
            statement = _asking_for("int64", result.dtype, statement)
    else:
        return
    if not torch.equal(_result(statement, wide).double(), result.double()):
        raise Unfair("a value or a scalar wraps around")


def _asking_for(wide: str, narrow: torch.dtype, statement: Statement) -> Statement:
    arguments = (
        dtype_literal(wide) if isinstance(each, Literal) and each.text == str(narrow) else each
        for each in statement.arguments
    )
    return statement.but(arguments=tuple(arguments))


def _require_no_jump(
    statement: Statement, operands: Operands, rounded: Collection[str], result: torch.Tensor
) -> None:
    for sign in (1, -1, 0):
        moved = {name: _moved(operands[name], sign * (-1) ** n) for n, name in enumerate(rounded)}
        if _is_far(_result(statement, {**operands, **moved}).numpy(), result.numpy()):
            raise Unfair("rounding could take a value across a jump")


def _is_far(other: Array, result: Array) -> bool:
    rtol = _JUMP if result.dtype.kind == "f" else 0
    return other.shape != result.shape or not np.allclose(other, result, rtol, _JUMP)


def _moved(x: torch.Tensor, sign: int) -> torch.Tensor:
    """Each element by another amount, so that ties part. With no sign, near ties and zeros meet."""
    values, step = x.numpy().astype(float), 2e-3 if x.dtype == torch.float16 else 1e-5
    if not sign:
        return torch.tensor(np.round(values / step) * step, dtype=x.dtype)
    amounts = np.linspace(1, 2, values.size).reshape(values.shape)
    return torch.tensor(values + sign * step * amounts * (1 + np.abs(values)), dtype=x.dtype)
