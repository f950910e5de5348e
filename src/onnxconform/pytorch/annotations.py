"""What a model can say about its own graph from inside `forward`.

Each of these tells the current listener. Only a check sets one, so elsewhere they do nothing.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar

import torch

from onnxconform.core.errors import UsageError
from onnxconform.graph.labels import as_labels

T = TypeVar("T")
BlockListener = Callable[[dict[str, Any], bool], contextlib.AbstractContextManager[Any]]
"""Called with a block's labels, and whether it is anchored."""

_block_listener: ContextVar[BlockListener | None] = ContextVar("block_listener", default=None)
_extra_outputs: ContextVar[dict[str, torch.Tensor] | None] = ContextVar("extras", default=None)


def annotate(**labels: Any) -> contextlib.AbstractContextManager[Any]:
    """Label every node made in the block. Blocks nest, and the inner value wins."""
    return _block(labels, anchored=False)


def apply_annotation(function: Callable[..., T], /, *args: Any, **labels: Any) -> T:
    """Return `function(*args)`, with the nodes that it makes labelled."""
    with annotate(**labels):
        return function(*args)


def scoped_anchor(**labels: Any) -> contextlib.AbstractContextManager[Any]:
    """Put a labelled Identity node on each tensor that enters or leaves the block."""
    return _block(labels, anchored=True)


def as_output(name: str, value: torch.Tensor) -> torch.Tensor:
    """Return `value`, and make it an output of the graph, after the model's own."""
    extras = _heard(_extra_outputs)
    if extras is None:
        return value
    if not isinstance(name, str) or not name:
        raise UsageError(f"as_output takes a name and then a tensor; {name!r} is not a name")
    if not torch.is_tensor(value):
        raise UsageError(f"as_output({name!r}) takes a tensor, not a {type(value).__name__}")
    if name in extras:
        raise UsageError(f"as_output({name!r}) is called twice; give each output its own name")
    extras[name] = value.clone()  # As it is now, whatever is done to it in place afterwards.
    return value


def listening_for_blocks(listener: BlockListener) -> contextlib.AbstractContextManager[Any]:
    return _set(_block_listener, listener)


def checking_labels() -> contextlib.AbstractContextManager[Any]:
    """For an eager run, where a bad label is the caller's mistake and not the exporter's."""
    return listening_for_blocks(lambda labels, _: contextlib.nullcontext(as_labels(labels)))


def collecting_extra_outputs() -> contextlib.AbstractContextManager[dict[str, torch.Tensor]]:
    return _set(_extra_outputs, {})


def return_extra_outputs(model: torch.nn.Module) -> None:
    """Have the module return what it gives to `as_output`, after its own outputs."""
    calls = contextlib.ExitStack()

    def before(*_: Any) -> None:
        calls.enter_context(collecting_extra_outputs())

    def after(_module: Any, _args: Any, returned: Any) -> Any:
        with calls:
            own = returned if type(returned) is tuple else (returned,)
            return (*own, *(_extra_outputs.get() or {}).values())

    model.register_forward_pre_hook(before, prepend=True)
    model.register_forward_hook(after, always_call=True)


def _block(labels: dict[str, Any], *, anchored: bool) -> contextlib.AbstractContextManager[Any]:
    listener = _heard(_block_listener)
    if listener is None:
        return contextlib.nullcontext()
    return listener(labels, anchored)


def _heard(variable: ContextVar[T | None]) -> T | None:
    # torch.compile, which also traces the branches of torch.cond, cannot read a ContextVar.
    return None if torch.compiler.is_dynamo_compiling() else variable.get()


@contextlib.contextmanager
def _set(variable: ContextVar[T | None], value: T) -> Iterator[T]:
    token = variable.set(value)
    try:
        yield value
    finally:
        variable.reset(token)
