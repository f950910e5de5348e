"""What a function did with some tensors, recorded so that it can be done with others.

The caller's `feedback` is called only once a step, since it may draw from an iterator or keep a
list. Each side's next inputs come from replaying that one call on its own values.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from onnxconform.core.sample import NamedValues
from onnxconform.core.steps import Carried
from onnxconform.core.tolerance import Array
from onnxconform.pytorch.arrays import from_numpy, to_numpy
from onnxconform.pytorch.tree import tensors_in, with_tensors
from onnxconform.pytorch.watching import Watcher

_ESCAPES = frozenset({"numpy", "__array__", "item", "tolist", "__float__"})
_PLACEHOLDER = torch.empty(0)


@dataclass(frozen=True, eq=False)
class _Source:
    """An input by its name, or an output by its position."""

    key: str | int
    like: torch.Tensor


@dataclass(frozen=True, eq=False)
class _Constant:
    """It is the same for every side: a tensor from elsewhere, or an integer or boolean one."""

    value: torch.Tensor


class _Computed:
    pass


_Value = _Source | _Constant | _Computed


@dataclass(frozen=True)
class _Operation:
    function: Callable[..., Any]
    arguments: tuple[Any, Any]
    """With placeholders for the operands."""
    operands: list[_Value]
    results: list[_Value]
    generator: torch.Generator
    random_state: torch.Tensor


class Recorder(Watcher):
    """Follows the floating-point tensors that it is given through the calls in its context."""

    def __init__(self) -> None:
        super().__init__()
        self.has_escapes = False
        """Whether values were taken out of torch, where they cannot be followed."""
        self._followed: dict[int, tuple[torch.Tensor, _Value]] = {}
        self._operations: list[_Operation] = []
        self._choices: dict[int, Array] = {}

    def follow(self, key: str | int, tensor: torch.Tensor) -> None:
        if _is_state(tensor):
            self._followed[id(tensor)] = tensor, _Source(key, tensor.new_empty(0))
        elif isinstance(key, int):
            self._choices[key] = np.copy(to_numpy(tensor))

    def recording(self, results: Mapping[str, torch.Tensor]) -> Recording:
        values = {name: self._value_of(tensor) for name, tensor in results.items()}
        return Recording(self._operations, values, self._choices)

    def call(self, name: str, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        tensors = tensors_in((args, kwargs))
        if not any(id(tensor) in self._followed for tensor in tensors):
            return func(*args, **kwargs)
        self.has_escapes |= name in _ESCAPES
        operands, versions = list(map(self._value_of, tensors)), [x._version for x in tensors]
        generator = kwargs.get("generator") or torch.default_generator
        random_state = generator.get_state()
        result = func(*args, **kwargs)
        for tensor, operand, version in zip(tensors, operands, versions, strict=True):
            if tensor._version != version and _is_state(tensor):
                self._followed[id(tensor)] = tensor, operand
        results = list(map(self._new_value, tensors_in(result)))
        if results or name == "__setitem__":
            arguments = with_tensors((args, kwargs), [_PLACEHOLDER] * len(tensors))
            self._operations.append(
                _Operation(func, arguments, operands, results, generator, random_state)
            )
        return result

    def _value_of(self, tensor: torch.Tensor) -> _Value:
        if followed := self._followed.get(id(tensor)):
            return followed[1]
        is_weight = isinstance(tensor, torch.nn.Parameter)
        return _Constant(tensor if is_weight else tensor.detach().clone())

    def _new_value(self, tensor: torch.Tensor) -> _Value:
        if _is_state(tensor):
            self._followed[id(tensor)] = tensor, _Computed()
        return self._value_of(tensor)


@dataclass(frozen=True)
class Recording:
    """A `Carry`. It keeps no followed tensor, so a long rollout does not keep all its states."""

    operations: Sequence[_Operation]
    results: Mapping[str, _Value]
    choices: Mapping[int, Array]
    """The outputs that are integers or booleans."""

    def __call__(self, inputs: NamedValues, outputs: Sequence[Array]) -> Carried:
        tensors: dict[_Value, torch.Tensor] = {}

        def tensor_of(value: _Value) -> torch.Tensor:
            if value in tensors:
                return tensors[value]
            if isinstance(value, _Source):
                array = inputs[value.key] if isinstance(value.key, str) else outputs[value.key]
                return tensors.setdefault(value, from_numpy(np.copy(array), value.like))
            assert isinstance(value, _Constant)
            is_weight = isinstance(value.value, torch.nn.Parameter)
            return tensors.setdefault(value, value.value if is_weight else value.value.clone())

        differs = not all(np.array_equal(outputs[n], chosen) for n, chosen in self.choices.items())
        for operation in self.operations:
            computed = _replayed(operation, list(map(tensor_of, operation.operands)))
            for value, tensor in zip(operation.results, computed, strict=True):
                if isinstance(value, _Constant):
                    differs |= not torch.equal(tensor, value.value)
                else:
                    tensors[value] = tensor
        arrays = {name: to_numpy(tensor_of(value)) for name, value in self.results.items()}
        return Carried(arrays, differs)


def _replayed(operation: _Operation, operands: list[torch.Tensor]) -> list[torch.Tensor]:
    args, kwargs = with_tensors(operation.arguments, operands)
    random_state = operation.generator.get_state()
    operation.generator.set_state(operation.random_state)
    try:
        with torch.no_grad():
            return tensors_in(operation.function(*args, **kwargs))
    finally:
        operation.generator.set_state(random_state)


def _is_state(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()
