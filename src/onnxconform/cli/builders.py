"""The function that a command is given to build a PyTorch model with."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from onnxconform.core.errors import UsageError, describe, headline
from onnxconform.core.loading import load_object
from onnxconform.pytorch.state.process import preserved_random_state, seed_from


class Built(NamedTuple):
    model: Any
    args: Any
    kwargs: Any
    options: dict[str, Any]


class _Rebuilt:
    """A builder's iterator serves one target, so the builder is called again for each other."""

    def __init__(self, reference: str, first: Iterator[Any]) -> None:
        self._reference = reference
        self._unread = [first]

    def __iter__(self) -> Iterator[Any]:
        if self._unread:
            return self._unread.pop()
        with preserved_random_state():
            again: Iterator[Any] = iter(build(self._reference).options["test_with_inputs"])
        return again


def build(reference: str) -> Built:
    """Seeded by the function's name, so that every command gets the same random weights."""
    builder = load_object(reference)
    if not callable(builder):
        raise UsageError(f"{reference} is not a function; write it as models.py:build")
    seed_from(reference.rpartition(":")[2])
    try:
        built = builder()
    except Exception as error:
        raise UsageError(f"{reference} raises {headline(describe(error))}") from error
    if isinstance(built, tuple | list) and len(built) in (2, 3):
        built = dict(zip(("model", "args", "kwargs"), built, strict=False))
    if not isinstance(built, Mapping) or "model" not in built:
        raise UsageError(f"{reference} must return (model, args), or a dict with the key 'model'")
    options = dict(built)
    if isinstance(options.get("test_with_inputs"), Iterator):
        options["test_with_inputs"] = _Rebuilt(reference, options["test_with_inputs"])
    return Built(
        options.pop("model"), options.pop("args", ()), options.pop("kwargs", None), options
    )
