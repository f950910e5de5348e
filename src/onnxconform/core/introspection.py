"""Looking at Python code: whose it is, which names it uses, and where an error came from."""

from __future__ import annotations

import dis
import functools
import os
import site
import sys
import sysconfig
import traceback
import types
from collections.abc import Iterator
from pathlib import Path

from onnxconform.core.errors import causes, describe
from onnxconform.core.places import Site

_OWN = str(Path(__file__).parents[1])
_INSTALLED = (_OWN, "<", sysconfig.get_path("stdlib"), *site.getsitepackages())
# Packages may also come from a further environment, or from `pip install --user`.
_SITE, _DIST = (f"{os.sep}{name}-packages{os.sep}" for name in ("site", "dist"))
_INNERMOST = 2
STACK_MODULES = frozenset({"torch", "numpy", "onnx", "onnx_ir", "onnxscript", "onnxruntime"})
_MACHINERY = frozenset(
    {"onnxconform", "cloudpickle", "pytest", "_pytest", "google", "sympy", *STACK_MODULES}
)


def is_users_code(file: str) -> bool:
    """As opposed to that of Python, of an installed package or of onnxconform."""
    return not (file.startswith(_INSTALLED) or _SITE in file or _DIST in file)


def is_torchs_code(file: str) -> bool:
    return "torch" in Path(file).parent.parts and not is_users_code(file)


def is_users_module(name: str) -> bool:
    """Not one of the stack, though that be installed from a checkout."""
    file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
    is_own = isinstance(file, str) and is_users_code(file)
    return name == "__main__" or (is_own and name.partition(".")[0] not in _MACHINERY)


def is_of_the_stack(module: str) -> bool:
    """Or of Python, pytest or onnxconform: what runs in every check, and keeps state of its own."""
    top = module.partition(".")[0]
    return top in _MACHINERY or (top in sys.stdlib_module_names and not is_users_module(module))


def library_of(module: str) -> str | None:
    """The installed package, if it is neither the user's nor of the stack."""
    return None if is_users_module(module) or is_of_the_stack(module) else module.partition(".")[0]


def with_origin(error: BaseException) -> str:
    """The root cause, its innermost frames, and before those the last one in the user's code."""
    *_, root = causes(error)
    frames = traceback.extract_tb(root.__traceback__)
    foreign = [frame for frame in frames if not frame.filename.startswith(_OWN)]
    shown = foreign[-_INNERMOST:]
    users = [frame for frame in foreign if is_users_code(frame.filename)]
    if users and users[-1] not in shown:
        shown.insert(0, users[-1])
    return "\n".join([describe(error), "".join(traceback.format_list(shown))]).rstrip()


def callers_site() -> Site | None:
    """The line that asked for the present check, unless a command or pytest itself did."""
    for frame, line in traceback.walk_stack(sys._getframe()):
        module = frame.f_globals.get("__name__", "")
        if module.startswith(("_pytest.", "onnxconform.cli")):
            break
        if module.startswith("onnxconform.suite.") or not is_of_the_stack(module):
            return Site(frame.f_code.co_filename, line)
    return None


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
