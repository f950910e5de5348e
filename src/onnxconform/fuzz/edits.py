"""Smaller and plainer versions of a program. None of them need be valid: eager is asked after."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Collection, Iterator

import numpy as np

from onnxconform.core.tolerance import Array
from onnxconform.fuzz.evaluation import Evaluation
from onnxconform.fuzz.program import Leaf, LeafKind, Literal, Program, Statement, Variable
from onnxconform.fuzz.values import PLAIN_DTYPE, SCALAR

Edit = Callable[[Program], Iterator[Program]]


def only(program: Program, run: Evaluation, kept: Collection[int]) -> Program:
    """With these statements alone. What the others gave them becomes leaves."""
    statements = [each for position, each in enumerate(program.statements) if position in kept]
    results = [statement.result for statement in statements if statement.result]
    read = {name: None for statement in statements for name in statement.operands}
    written = {run.bases[each.target] for each in statements if each.result is None}
    leaves, copies = dict(program.leaves), []
    for name in (name for name in read if name not in results and name not in program.leaves):
        leaf = Leaf(run.kinds[name], run.first_values[name])
        if run.bases[name] in written:  # A leaf is never written to.
            leaves[f"{name}_cut"] = leaf
            copies.append(Statement("clone", "{0}.clone()", (Variable(f"{name}_cut"),), name))
        else:
            leaves[name] = leaf
    outputs = [
        name
        for name in (*(copy.target for copy in copies), *results)
        if name in program.outputs or name not in read or run.bases[name] in written
    ]
    statements = [*copies, *statements]
    return program.but(leaves=leaves, statements=tuple(statements), outputs=tuple(outputs)).pruned()


def bypassed(program: Program) -> Iterator[Program]:
    """With a statement left out, and its first operand used in place of its result."""
    for gone in program.statements[:-1]:
        if gone.result is None or gone.operands[0] in program.leaves:
            continue
        new_name = {gone.result: gone.operands[0]}

        def renamed(x: Variable | Literal, names: dict[str, str] = new_name) -> Variable | Literal:
            return x if isinstance(x, Literal) else Variable(names.get(x.name, x.name), x.selects)

        statements = (
            statement.but(arguments=tuple(map(renamed, statement.arguments)))
            for statement in program.statements
            if statement is not gone
        )
        outputs = dict.fromkeys(new_name.get(name, name) for name in program.outputs)
        yield program.but(statements=tuple(statements), outputs=tuple(outputs)).pruned()


def fewer_outputs(program: Program) -> Iterator[Program]:
    for gone in program.outputs if len(program.outputs) > 1 else ():
        yield program.but(outputs=tuple(name for name in program.outputs if name != gone))


def static(program: Program) -> Iterator[Program]:
    if program.dynamic_size:
        yield program.but(dynamic_size=None)


def as_inputs(program: Program) -> Iterator[Program]:
    held = {name: leaf for name, leaf in program.leaves.items() if leaf.kind is not LeafKind.INPUT}
    for names in _together_then_each(list(held)):
        yield program.with_leaves({name: Leaf(LeafKind.INPUT, held[name].value) for name in names})
    for name in (name for name, leaf in held.items() if leaf.kind is LeafKind.PARAMETER):
        yield program.with_leaves({name: Leaf(LeafKind.CONSTANT, held[name].value)})


def plain_dtypes(program: Program) -> Iterator[Program]:
    data = _data_leaves(program)
    odd = [name for name, x in data.items() if x.dtype != PLAIN_DTYPE]
    for names in _together_then_each(odd):
        yield _with_values(program, lambda x: x.astype(PLAIN_DTYPE), names)
    if odd and any(x.dtype != (dtype := data[odd[0]].dtype) for x in data.values()):
        yield _with_values(program, lambda x: np.asarray(np.abs(x + 0.0), dtype), data)


def other_integers(program: Program) -> Iterator[Program]:
    if names := [name for name, x in _data_leaves(program).items() if x.dtype.kind in "iu"]:
        yield _with_values(
            program, lambda x: x.astype("int32" if x.dtype == "int64" else "int64"), names
        )


def ordinary_shapes(program: Program) -> Iterator[Program]:
    """Without rank 0 and without empty tensors."""
    leaves = program.leaves
    for names in _together_then_each([name for name in leaves if leaves[name].value.ndim == 0]):
        yield _with_values(program, lambda x: x.reshape(1), names)
    if empty := [name for name in leaves if not leaves[name].value.size]:
        yield _with_values(program, lambda x: _counting([n or 2 for n in x.shape], x), empty)


def batched(program: Program) -> Iterator[Program]:
    for statement, traits in zip(program.statements, Evaluation.of(program).traits, strict=True):
        if "unbatched" in traits and statement.operands[0] in program.leaves:
            yield _with_values(program, lambda x: x[None], statement.operands[:1])


def ordinary_values(program: Program) -> Iterator[Program]:
    data = _data_leaves(program)
    if large := [name for name, x in data.items() if np.abs(x + 0.0).max(initial=0) > 20]:
        yield _with_values(program, lambda x: np.asarray(np.fmod(x, 5)), large)
    zeros = [name for name, x in data.items() if not x.all()]
    if zeros and any("zero" in traits for traits in Evaluation.of(program).traits):
        yield _with_values(program, lambda x: np.where(x == 0, np.ones_like(x), x), zeros)
    indices = {name: leaf.value for name, leaf in program.leaves.items() if name not in data}
    if negative := [name for name, x in indices.items() if x.min(initial=0) < 0]:
        yield _with_values(program, lambda x: np.where(x < 0, -1 - x, x), negative)


def ordinary_literals(program: Program) -> Iterator[Program]:
    return _with_plainer_literals(program, lambda old, new: new.trait != old.trait)


def scalars_as_tensors(program: Program) -> Iterator[Program]:
    run = Evaluation.of(program)
    for position, place, literal in program.literals():
        statement = program.statements[position]
        data = [run.values[x.name].numpy() for x in statement.variables if not x.selects]
        if SCALAR in literal.trait and data:
            name, shape = f"{statement.target}_{position}_{place}", [1] if data[0].ndim else []
            value = np.full(shape, ast.literal_eval(literal.text)).astype(data[0].dtype)
            with_leaf = program.with_leaves({name: Leaf(LeafKind.INPUT, value)})
            yield with_leaf.with_argument(position, place, Variable(name))


def plain_literals(program: Program) -> Iterator[Program]:
    return _with_plainer_literals(program, lambda old, new: new.text != old.text)


def smaller_shapes(program: Program) -> Iterator[Program]:
    """Axes of one size shrink together first, since they usually have to agree."""
    shapes = {name: leaf.value.shape for name, leaf in program.leaves.items()}
    for size in sorted({size for shape in shapes.values() for size in shape}, reverse=True):
        least = 2 if size == program.dynamic_size else 1
        for smaller in sorted({n for n in (1, 2, 3, size // 2) if least <= n < size}):
            yield from _resized(program, size, smaller)
    for rank in sorted({len(shape) for shape in shapes.values() if len(shape) > 1}, reverse=True):
        alike = [name for name, shape in shapes.items() if len(shape) == rank and all(shape)]
        for axis in range(rank if alike else 0):
            yield _with_values(program, lambda x, axis=axis: x.take(0, axis), alike)
    for name, shape in shapes.items():
        for axis in (axis for axis, size in enumerate(shape) if size > 1):
            for part in np.array_split(program.leaves[name].value, 2, axis):
                yield program.with_leaves({name: program.leaves[name].holding(part.copy())})


def plain_values(program: Program) -> Iterator[Program]:
    """Counting from 1 if that will do, and otherwise with fewer digits."""
    for name, x in _data_leaves(program).items():
        rounded = [np.round(x, digits) + 0 for digits in (0, 1, 2)] if x.dtype.kind == "f" else []
        for plainer in (_counting(x.shape, x), *rounded):
            if np.array_equal(plainer, x):
                break
            yield program.with_leaves({name: program.leaves[name].holding(np.asarray(plainer))})


def _with_plainer_literals(
    program: Program, is_a_change: Callable[[Literal, Literal], bool]
) -> Iterator[Program]:
    for position, place, literal in program.literals():
        for plainer in literal.plainer:
            if is_a_change(literal, plainer):
                yield program.with_argument(position, place, plainer)


def _resized(program: Program, size: int, smaller: int) -> Iterator[Program]:
    def cut(x: Array) -> Array:
        return np.array(x[tuple(slice(smaller if own == size else own) for own in x.shape)])

    resized = _with_values(program, cut, program.leaves)
    if program.dynamic_size == size:
        resized = resized.but(dynamic_size=smaller)
    yield resized
    # Indices and literals may count on the old size.
    data = _data_leaves(program)
    indices = [
        n for n, leaf in program.leaves.items() if n not in data and leaf.value.dtype != bool
    ]
    resized = _with_values(resized, lambda x: np.asarray(x.clip(-smaller, smaller - 1)), indices)
    for position, place, literal in program.literals():
        text = re.sub(rf"(?<![\w.-]){size}(?![\w.])", str(smaller), literal.text)
        resized = resized.with_argument(position, place, Literal(text, literal.trait))
    yield resized


def _data_leaves(program: Program) -> dict[str, Array]:
    selecting = {x.name for each in program.statements for x in each.variables if x.selects}
    return {name: leaf.value for name, leaf in program.leaves.items() if name not in selecting}


def _with_values(program: Program, change: Callable[..., Array], names: Collection[str]) -> Program:
    leaves = program.leaves
    return program.with_leaves({n: leaves[n].holding(change(leaves[n].value)) for n in names})


def _together_then_each(names: list[str]) -> Iterator[list[str]]:
    yield from [names] if names else []
    yield from ([name] for name in names if len(names) > 1)


def _counting(shape: Collection[int], like: Array) -> Array:
    numbers = np.arange(int(np.prod([*shape]))).reshape([*shape])
    return np.asarray(numbers % 2 == 0 if like.dtype == bool else numbers % 16 + 1, like.dtype)
