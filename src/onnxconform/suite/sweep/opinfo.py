"""PyTorch's sample inputs for its operators. This is the only module that imports them."""

from __future__ import annotations

import functools
import hashlib
import importlib
import types
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch

from onnxconform.core.errors import UsageError, describe, headline
from onnxconform.pytorch.calls.tree import leaves
from onnxconform.pytorch.state.process import preserved_random_state, seed_from

_DATABASE = "torch.testing._internal.common_methods_invocations"


@dataclass(frozen=True)
class Sample:
    operator: str
    dtype: str
    digest: str
    """Of its shapes and arguments, so that it stays the same when other samples are added."""
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    reads_uninitialised_memory: bool

    @property
    def id(self) -> str:
        return f"{self.operator}-{self.dtype}-{self.digest}"


@functools.cache
def samples(dtype: str, most: int | None) -> list[Sample]:
    """For each operator those with the lowest digests: a larger choice holds every smaller one."""
    with preserved_random_state(), warnings.catch_warnings(action="ignore"):
        return [
            sample
            for operator in _operators()
            if getattr(torch, dtype) in operator.supported_dtypes("cpu")
            for sample in sorted(_samples_of(operator, dtype), key=lambda s: s.digest)[:most]
        ]


def _operators() -> list[Any]:
    try:
        # The import forbids all later changes to torch.backends' flags.
        with mock.patch.object(torch.backends, "disable_global_flags"):
            return list(importlib.import_module(_DATABASE).op_db)
    except Exception as error:
        raise UsageError(
            f"the sweep cannot load the operators of torch {torch.__version__} "
            f"({headline(describe(error))}); it needs: pip install onnxconform[sweep]"
        ) from error


def _samples_of(operator: Any, dtype: str) -> Iterator[Sample]:
    name = ".".join(filter(None, (operator.name, operator.variant_test_name)))
    function = _unwrapped(operator.op)
    seen: Counter[str] = Counter()
    seed_from(f"{name} {dtype}")
    for sample in operator.sample_inputs_func(operator, "cpu", getattr(torch, dtype), False):
        args, kwargs = (sample.input, *sample.args), dict(sample.kwargs)
        form = " ".join(f"{leaf.path}={_form_of(leaf.value)}" for leaf in leaves((args, kwargs)))
        seen[form] += 1
        digest = hashlib.sha256(f"{name} {dtype} {form} {seen[form]}".encode()).hexdigest()[:6]
        # torch 2.9 does not say.
        uninitialised = getattr(operator, "has_nondeterministic_output", "empty" in name)
        yield Sample(name, dtype, digest, function, args, kwargs, uninitialised)


def _form_of(value: Any) -> str:
    """Floats are left out, since some are drawn at random and so differ between processors."""
    if isinstance(value, torch.Tensor):
        return f"{value.dtype}{list(value.shape)}"
    is_plain = isinstance(value, bool | int | str | slice | torch.dtype | None)
    return repr(value) if is_plain else type(value).__name__


def _unwrapped(function: Any) -> Any:
    """Without the seeding that PyTorch puts round random operators, which cannot be traced."""
    if "wrapper_set_seed" not in getattr(getattr(function, "__code__", None), "co_names", ()):
        return function
    namespace = function.__globals__ | {"wrapper_set_seed": _call, "__name__": __name__}
    code, defaults, closure = function.__code__, function.__defaults__, function.__closure__
    return types.FunctionType(code, namespace, None, defaults, closure)


def _call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)
