"""Seeing each torch function or ATen operator of an eager run, and where the model calls it."""

from __future__ import annotations

import contextlib
import functools
import itertools
import sys
import traceback
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from onnxconform.core.places import Site
from onnxconform.pytorch.calls.arguments import Call, is_scripted
from onnxconform.pytorch.reachability import slots_of

_OWN = str(Path(__file__).parents[2] / "_")[:-1]
_OWN_MODELS = tuple(f"{_OWN}{package}" for package in ("suite", "model_defs", "fuzz"))
_TORCH = str(Path(torch.__file__).parent / "_")[:-1]
_LIBRARIES = (_TORCH, str(Path(np.__file__).parent / "_")[:-1])
# These only pass on what their caller asked of a tensor.
TENSOR_METHODS = (f"{_TORCH}_tensor.py", f"{_TORCH}overrides.py")
# This calls a module's `forward` and its hooks.
_MODULE = torch.nn.modules.module.__file__


class Watcher(TorchFunctionMode):
    """Sees each call of a torch function, and each read of a property, by name."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if torch.compiler.is_compiling():  # `torch.cond` compiles its branches even in eager.
            return func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        if name == "__get__":
            name = getattr(getattr(func, "__self__", None), "__name__", name)
        return self.call(name, func, *args, **(kwargs or {}))

    def call(self, name: str, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError


class DispatchMode(TorchDispatchMode):
    """One under which any model runs as it otherwise does."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # `torch.cond` compiles its branches even in eager.

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Or the first operator imports dynamo, which takes over a second.


class OperatorWatcher(DispatchMode):
    """It is given each operator by its name, without underscores at either end."""

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if not hasattr(func, "overloadpacket"):  # It is of a higher order, as `cond` is.
            return func(*args, **(kwargs or {}))
        return self.call(func.overloadpacket.__name__.strip("_"), func, args, kwargs or {})

    def call(self, name: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


class AtTheDispatcher(TorchDispatchMode):
    """Hands a watcher ATen's operators, whose names and arguments are mostly torch's own."""

    def __init__(self, watcher: Watcher) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._watcher = watcher

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return self._watcher.call(func.overloadpacket.__name__, func, *args, **(kwargs or {}))


def has_scripts(model: Any) -> bool:
    """Whether it is scripted, or one of its modules is, or names a scripted function."""
    if is_scripted(model):
        return True
    modules: list[torch.nn.Module] = list(model.modules())
    if any(map(is_scripted, modules)):
        return True
    forwards = {getattr(module.forward, "__func__", module.forward) for module in modules}
    held = [slots_of(holder).values() for holder in (*modules, *forwards)]
    return any(is_scripted(value) for values in held for value in values)


def operands(values: Iterable[Any]) -> list[torch.Tensor]:
    """The tensors among an operator's arguments or results. It is quicker than `tensors_in`."""
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += operands(value)
        elif isinstance(value, slice):
            found += operands((value.start, value.stop, value.step))
    return found


def argument(args: Sequence[Any], kwargs: dict[str, Any], position: int, name: str) -> Any:
    """None if it was not given."""
    return args[position] if position < len(args) else kwargs.get(name)


def named_arguments(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Those that were given, by their names in the operator's schema."""
    names = (argument.name for argument in func._schema.arguments)
    return dict(zip(names, args, strict=False)) | kwargs


def storage_of(tensor: torch.Tensor) -> int:
    """The same for a tensor and its views, as long as one of them lives."""
    return int(tensor.untyped_storage()._cdata)


def call_watched(model: Any, call: Call, watchers: Iterable[Any]) -> Any:
    """The code that called this is not the model's, so a search of the stack ends here."""
    with contextlib.ExitStack() as stack:
        for watcher in watchers:
            stack.enter_context(watcher)
        return model(*call.args, **call.kwargs)


def calling_frame() -> tuple[types.FrameType | None, bool]:
    """The innermost frame of the model's own code, and whether it made the present call itself."""
    frame: types.FrameType | None = sys._getframe(1)
    is_direct = True
    while frame is not None and not _begins_the_run(frame):
        file = frame.f_code.co_filename
        if is_models_code(file):
            return frame, is_direct
        is_direct &= not file.startswith(_TORCH) or file in TENSOR_METHODS
        frame = frame.f_back
    return None, False


def calling_sites() -> tuple[Site, ...]:
    """In the model's own code, the innermost first."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
    own = itertools.takewhile(lambda frame: not _begins_the_run(frame), frames)
    return tuple(site_of(frame) for frame in own if is_models_code(frame.f_code.co_filename))


def _is_called_by_the_model(frame: types.FrameType) -> bool:
    """Under `sys.settrace`. Not torch's code, nor a helper that torch or a watcher has called."""
    caller = frame.f_back
    if caller is None or not is_models_code(frame.f_code.co_filename):
        return False
    is_followed = caller.f_trace is not None
    return is_followed or _begins_the_run(caller) or caller.f_code.co_filename == _MODULE


def _begins_the_run(frame: types.FrameType) -> bool:
    return frame.f_code is call_watched.__code__


def is_models_code(file: str) -> bool:
    return file.startswith(_OWN_MODELS) or not file.startswith((_OWN, *_LIBRARIES))


@contextlib.contextmanager
def following_lines(on_line: Callable[[Site], object]) -> Iterator[None]:
    """`on_line` is told of each line of the model's own code, before it runs."""

    def on_event(frame: types.FrameType, event: str, _argument: object) -> Any:
        if event == "line":
            on_line(Site(frame.f_code.co_filename, frame.f_lineno))
        elif event == "call" and not _is_called_by_the_model(frame):
            return None
        return on_event

    earlier = sys.gettrace()
    sys.settrace(on_event)
    try:
        yield
    finally:
        sys.settrace(earlier)


def site_of(frame: types.FrameType | None) -> Site:
    if frame is None:
        return Site("torch", 0)
    return _site(frame.f_code.co_filename, frame.f_code, frame.f_lasti)


@functools.lru_cache(maxsize=1 << 14)
def _site(file: str, code: types.CodeType, instruction: int) -> Site:
    line, _, start, end = next(itertools.islice(code.co_positions(), instruction // 2, None))
    return Site(file, line or code.co_firstlineno, (start, end))
