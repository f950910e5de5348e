"""Programs for the fuzzer, written by hand."""

import re

import numpy as np

from onnxconform.fuzz.program import Leaf, LeafKind, Literal, Program, Statement, Variable
from onnxconform.fuzz.values import dtype_literal, number_literal

_ARGUMENT = re.compile(r"\$(\w+)|@(\w+)|#(-?[\d.]+)|~([\w:]+)|\^(\w+)")


def program(*lines, outputs=None, dynamic_size=None, **leaves):
    """A line is like `add: a = $x + #2`.

    `@i` is an index or a mask, `~dim` a plain literal, and `^int32` a dtype.
    """
    statements = tuple(map(_statement, lines))
    held = {name: x if isinstance(x, Leaf) else leaf(x) for name, x in leaves.items()}
    return Program(held, statements, tuple(outputs or [statements[-1].target]), dynamic_size)


def leaf(values, kind=LeafKind.INPUT):
    array = np.asarray(values)
    is_plain = array.dtype == float and not isinstance(values, np.ndarray)
    return Leaf(kind, array.astype(np.float32) if is_plain else array)


def _statement(line):
    operator, result, code = re.fullmatch(r"(\w+): (?:(\w+) = )?(.*)", line).groups()
    arguments = []

    def field(match):
        data, selecting, number, plain, dtype = match.groups()
        if number:
            arguments.append(number_literal(float(number) if "." in number else int(number)))
        elif dtype:
            arguments.append(dtype_literal(dtype))
        else:
            name = data or selecting
            arguments.append(Literal(plain) if plain else Variable(name, bool(selecting)))
        return f"{{{len(arguments) - 1}}}"

    form = _ARGUMENT.sub(field, code)
    return Statement(operator, form, tuple(arguments), result)
