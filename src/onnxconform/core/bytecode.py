"""The names that compiled code refers to, and what it has still to do."""

from __future__ import annotations

import dis
import functools
import types
from collections.abc import Iterator


def globals_read(code: types.CodeType) -> tuple[str, ...]:
    return operands(code, "LOAD_GLOBAL")


@functools.lru_cache(maxsize=1 << 16)
def operands(code: types.CodeType, instruction: str) -> tuple[str, ...]:
    """The names that this instruction is given in the code, or in code nested in it."""
    own = []
    if dis.opmap[instruction] in code.co_code[::2]:  # Disassembling is slow.
        own = [op.argval for op in dis.get_instructions(code) if op.opname == instruction]
    return (*own, *(name for inner in _nested(code) for name in operands(inner, instruction)))


@functools.lru_cache(maxsize=1 << 15)
def mentioned_in(code: types.CodeType) -> frozenset[str]:
    """Its attributes, and the texts that `getattr` could be given."""
    texts = (constant for constant in code.co_consts if isinstance(constant, str))
    return frozenset(code.co_names).union(texts, *map(mentioned_in, _nested(code)))


def has_calls_after(code: types.CodeType, offset: int) -> bool:
    later = (op.opname for op in dis.get_instructions(code) if op.offset > offset)
    return any(name.startswith(("CALL", "JUMP_BACKWARD")) for name in later)


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    return (constant for constant in code.co_consts if isinstance(constant, types.CodeType))
