"""Running a program in eager, and refusing a statement whose result is no fair test."""

from __future__ import annotations

import ast
import contextlib
import itertools
import re
from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np
import torch

from onnxconform.core.tolerance import Array
from onnxconform.fuzz.listing import GLOBALS
from onnxconform.fuzz.operators import FAMILY_OF
from onnxconform.fuzz.program import Leaf, LeafKind, Literal, Program, Statement
from onnxconform.fuzz.values import PLAIN_DTYPE, SCALAR, dtype_literal
from onnxconform.pytorch.modes.undefined import Irregularities

FOLDED = "folded"
"""The trait of a statement whose several operands are all fixed, unlike one with a fixed bias."""
_LARGE = 20
_SPATIAL = re.compile(r"F\.\w+(\d)d\(")
# The operators of these families move or choose values, and add no rounding of their own.
_EXACT = ("elementwise", "logic", "view", "rearranging", "indexing")
Operands = Mapping[str, torch.Tensor]
_MOST_ELEMENTS, _HIGHEST_RANK = 600, 5
# The largest value, float16 value and operand of a recurrent layer that an export must reproduce.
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
    | {"unique_consecutive", "histc", "grid_sample", "hardtanh_backward"}
)
_RNN_FLAGS = re.compile(r"(True|False), (\d), 0.0, False, (True|False), (True|False)\)")
_FACTORS = re.compile(r"scale_factor=(\(.*?\)|[\d.]+)")
_JUMP, _SLIP = 0.01, 0.1


def dtype_name(x: torch.Tensor) -> str:
    return str(x.dtype)[len("torch.") :]


class Evaluation:
    """A program as far as it has been run. A statement that is `Unfair` leaves it as it was."""

    def __init__(self, dynamic_size: int | None) -> None:
        self.dynamic_size = dynamic_size
        self.leaves: dict[str, Leaf] = {}
        self.statements: list[Statement] = []
        self.values: dict[str, torch.Tensor] = {}
        self.first_values: dict[str, Array] = {}
        """Each result as it was before any write."""
        self.kinds: dict[str, LeafKind] = {}
        """For a result, the kind of leaf that could take its place."""
        self.bases: dict[str, str] = {}
        """For each variable, the first that had its memory."""
        self.traits: list[frozenset[str]] = []
        """For each statement, what is unusual about its arguments."""
        self._dynamic: set[str] = set()
        self._rounded: set[str] = set()

    @classmethod
    def of(cls, program: Program) -> Evaluation:
        evaluation = cls(program.dynamic_size)
        for statement in program.statements:
            traits = evaluation.traits_of(statement, program.leaves)
            evaluation.run(statement, program.leaves, traits)
        if program.dynamic_size:
            cls.of(program.at_the_other_size())
        return evaluation

    def add_leaf(self, name: str, leaf: Leaf) -> None:
        self.leaves[name], self.values[name] = leaf, torch.from_numpy(leaf.value)
        self.kinds[name], self.bases[name] = leaf.kind, name

    def run(self, statement: Statement, leaves: Mapping[str, Leaf], traits: frozenset[str]) -> None:
        """`leaves` has those of its operands that no statement has read yet."""
        new = {name: leaves[name] for name in statement.operands if name not in self.values}
        operands = self._operands(statement, leaves)
        if statement.result is None:
            self._require_writable(statement)
        rounded = [name for name in operands if self.bases.get(name) in self._rounded]
        result = _fair_result(statement, operands, rounded)
        for unseen, leaf in new.items():
            self.add_leaf(unseen, leaf)
        self._dynamic |= {statement.target} if "dynamic" in traits else set()
        self.statements.append(statement)
        self.traits.append(traits)
        if statement.result:
            self._define(statement.result, result, operands)
        else:
            operands[statement.target].copy_(result)
        if result.is_floating_point() and (rounded or FAMILY_OF[statement.operator] not in _EXACT):
            self._rounded.add(self.bases[statement.target])

    def traits_of(self, statement: Statement, leaves: Mapping[str, Leaf]) -> frozenset[str]:
        operands = self._operands(statement, leaves)
        data = [operands[variable.name] for variable in statement.variables if not variable.selects]
        traits = {a.trait for a in statement.arguments if isinstance(a, Literal) and a.trait}
        if sum(SCALAR in trait for trait in traits) > 1:  # The others imply it.
            traits.discard(SCALAR)
        traits.update(_traits_of_data(data))
        indices = (operands[variable.name] for variable in statement.variables if variable.selects)
        traits.update("negative index" for x in indices if x.numpy().min(initial=0) < 0)
        if _lacks_a_batch_axis(statement, data):
            traits.add("unbatched")
        traits.update(_traits_of_the_operator(statement, data, operands))
        kinds = {name: self.kinds.get(name) or leaves[name].kind for name in operands}
        if len(kinds) > 1 and LeafKind.INPUT not in kinds.values():
            traits.add(FOLDED)
        for name, x in operands.items():
            kind = kinds[name]
            is_dynamic_input = name not in self.first_values and self.dynamic_size in x.shape
            holding = {
                "rank 0": x.ndim == 0,
                "empty": x.numel() == 0,
                "dynamic": name in self._dynamic or (kind is LeafKind.INPUT and is_dynamic_input),
                str(kind): kind is not LeafKind.INPUT,
            }
            traits.update(trait for trait, holds in holding.items() if holds)
        return frozenset(traits)

    def shows_errors_in(self, operand: str) -> bool:
        """Whether the result of the last statement would."""
        statement = self.statements[-1]
        if statement.result is None or not self.values[operand].is_floating_point():
            return True
        operands = self._operands(statement, self.leaves)
        return _passes_on_errors(statement, operands, operand, self.first_values[statement.result])

    def aliases(self, name: str) -> list[str]:
        return [other for other, base in self.bases.items() if base == self.bases[name]]

    def can_write_to(self, name: str) -> bool:
        """A leaf belongs to the caller or the module, and the next call would see the change."""
        return self.bases[name] not in self.leaves and not _overlaps_itself(self.values[name])

    def _operands(
        self, statement: Statement, leaves: Mapping[str, Leaf]
    ) -> dict[str, torch.Tensor]:
        return {
            name: self.values[name] if name in self.values else torch.from_numpy(leaves[name].value)
            for name in statement.operands
        }

    def _define(self, name: str, value: torch.Tensor, operands: Mapping[str, torch.Tensor]) -> None:
        shared = (self.bases[n] for n, x in operands.items() if _share_memory(x, value))
        self.bases[name] = next(shared, name)
        kinds = {self.kinds[operand] for operand in operands}
        self.kinds[name] = next(kind for kind in LeafKind if kind in kinds)
        self.values[name], self.first_values[name] = value, value.numpy().copy()

    def _require_writable(self, statement: Statement) -> None:
        target, *others = statement.operands
        if target not in self.values or not self.can_write_to(target):
            raise Unfair("it writes to a leaf, or twice to one place")
        if any(self.bases.get(other) == self.bases[target] for other in others):
            raise Unfair("it reads the memory that it writes")


def _traits_of_data(data: list[torch.Tensor]) -> Iterator[str]:
    dtypes = set(map(dtype_name, data))
    yield from (("mixed " if len(dtypes) > 1 else "") + name for name in dtypes - {PLAIN_DTYPE})
    if any(magnitude(x) > _LARGE for x in data):
        yield "large"


def _traits_of_the_operator(
    statement: Statement, data: list[torch.Tensor], operands: Operands
) -> Iterator[str]:
    """These tell a known fault from others in the same operator."""
    operator = statement.operator
    if operator == "atan2" and not all(x.all() for x in data):
        yield "zero"
    masks = (x for x in operands.values() if x.dtype == torch.bool)
    if operator == "attention" and not all(mask.any(-1).all() for mask in masks):
        yield "masked row"
    literals = [each.text for each in statement.arguments if isinstance(each, Literal)]
    if operator == "clamp" and len(literals) == 2 and literals[1].startswith("-"):
        yield "ceiling below 0"
    if operator == "copy_" and data[0].shape != data[-1].shape:
        yield "broadcast"
    is_to_a_slice = operator in ("setitem", "iadd_item") and "[" in statement.form
    if is_to_a_slice and _selects_nothing(data[0], literals[0]):
        yield "nothing written"
    if operator == "cdist" and data[0].ndim != data[-1].ndim:
        yield "mixed ranks"
    if FAMILY_OF[operator] == "resizing" and (written := _FACTORS.search(statement.code())):
        sizes, factors = data[0].shape[2:], np.atleast_1d(ast.literal_eval(written[1]))
        if any(f != 1 and int(n * f) == n for n, f in zip(sizes, itertools.cycle(factors))):
            yield "size kept"


def _selects_nothing(x: torch.Tensor, subscript: str) -> bool:
    with contextlib.suppress(IndexError):  # Then the statement is refused.
        return not eval(f"x[{subscript}]", {"x": x}).numel()
    return False


def _lacks_a_batch_axis(statement: Statement, data: list[torch.Tensor]) -> bool:
    spatial = _SPATIAL.match(statement.form)
    return spatial is not None and data[0].ndim == int(spatial[1]) + 1


def _share_memory(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first.untyped_storage() is second.untyped_storage()


def _overlaps_itself(x: torch.Tensor) -> bool:
    extent = 1
    for stride, size in sorted(zip(x.stride(), x.shape, strict=True)):
        if size > 1 and stride < extent:
            return True
        extent += (size - 1) * stride
    return False


class Unfair(Exception):
    """Eager refuses a statement, or gives a result that is an accident of its implementation."""


class Refused(Unfair):
    """Eager raises."""


def _fair_result(
    statement: Statement, operands: Operands, rounded: Collection[str]
) -> torch.Tensor:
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


def _passes_on_errors(statement: Statement, operands: Operands, name: str, result: Array) -> bool:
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
        raise Refused("eager refuses it") from error
    return scope[statement.target]


def _require_a_meaning(statement: Statement, tensors: Sequence[torch.Tensor]) -> None:
    """These are calls that eager does not check."""
    operator = statement.operator
    if "conv" in statement.form and not tensors[1].numel():
        raise Unfair("without channels, the shape of a convolution's result is arbitrary")
    if "**" in statement.form and operator == "pow" and tensors[-1].numpy().min(initial=0) < 0:
        is_exponent = statement.arguments[-1] in statement.variables
        if is_exponent and not any(x.is_floating_point() for x in tensors):
            raise Unfair("an integer has no negative powers")
    if "index_add" in statement.form and tensors[-1].numel() and not tensors[0].numel():
        raise Unfair("no index is within an empty axis")
    if operator == "bucketize" and not torch.equal(tensors[-1], tensors[-1].sort().values):
        raise Unfair("a search among unsorted boundaries ends anywhere")
    if operator in _GATES and len(tensors) > 3 and not _fit_a_layer(statement, *tensors):
        raise Unfair("the sizes of a recurrent layer do not agree, and eager would overrun them")


def _fit_a_layer(statement: Statement, x: torch.Tensor, *others: torch.Tensor) -> bool:
    flags = _RNN_FLAGS.search(statement.form)
    if not flags or x.ndim != 3 or others[0].ndim != 3 or not all(t.numel() for t in (x, *others)):
        return False
    has_biases, layers, is_both_ways, is_batch_first = map(ast.literal_eval, flags.groups())
    hidden, ways = others[0].shape[2], 1 + is_both_ways
    rows = _GATES[statement.operator] * hidden
    state = (layers * ways, x.shape[not is_batch_first], hidden)
    shapes: list[tuple[int, ...]] = [state] * (2 if statement.operator == "lstm" else 1)
    for width in (x.shape[2], *[ways * hidden] * (layers - 1)):
        shapes += [(rows, width), (rows, hidden), *[(rows,)] * 2 * has_biases] * ways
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
