"""Reusing or leaving out the set-up that the dynamo exporter repeats for every model.

Nine tenths of a small export go into tables that depend only on which operators exist: the
registry of translations, the decompositions, and the kernels that are swapped into some five
hundred operators and out again. While a `WarmPath` is entered, the torch functions that build
these answer from memory. Each answer came from torch's own function, is handed out as a copy, and
is dropped as soon as anything that it was computed from changes. Work whose result no export
reads is left out.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import gc
import importlib
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar
from unittest import mock

import torch

from onnxconform.core.target import USUAL_OPSET
from onnxconform.exporters.cache.dispatcher import (
    KernelSwap,
    Table,
    as_first_export,
    composite_state,
    kernel_state,
    operator_exists,
)
from onnxconform.exporters.cache.rnn_layers import remembering_layers
from onnxconform.exporters.dynamo import DynamoExporter
from onnxconform.exporters.interface import DYNAMO_PRELOAD

T = TypeVar("T")
_EXPORTER = "torch.onnx._internal.exporter"
_PROGRAM = "torch.export.exported_program"
# Each function that is replaced, with the parameters that it is known to have.
_REPLACED = (
    (f"{_EXPORTER}._registration", "ONNXRegistry.from_torchlib", ["opset_version"]),
    (f"{_EXPORTER}._decomp", "create_onnx_friendly_decomposition_table", ["onnx_registered_ops"]),
    (_PROGRAM, "_split_decomp_table_to_cia_and_python_decomp", ["decomp_table"]),
    (_PROGRAM, "_override_composite_implicit_decomp", ["cia_ops_to_callable"]),
)
_OWN_TRANSLATIONS = f"{_EXPORTER}._torchlib._torchlib_registry"
_TORCHLIB = "onnxscript.function_libs.torch_lib.registration"


class WarmPath(contextlib.ExitStack):
    """A context in which dynamo exports, by whoever calls them, reuse their set-up."""

    def __init__(self, *, dynamo_expected: bool) -> None:
        super().__init__()
        self._dynamo_expected = dynamo_expected
        self.used = False
        self.notes: list[str] = []

    def __enter__(self) -> WarmPath:
        super().__enter__()
        # The exporter takes seconds to import, which one that may never call it is spared.
        if not self._dynamo_expected and f"{_EXPORTER}._core" not in sys.modules:
            return self
        internals = _internals()
        if isinstance(internals, str):
            self.notes.append(f"exports are slow: the warm path is off, since {internals}")
            return self
        stand_ins = internals.patches(on_use=lambda: setattr(self, "used", True))
        for patch in (*stand_ins, *_omissions(), *remembering_layers()):
            self.enter_context(patch)
        if gc.isenabled():  # An export makes enough objects to set off a walk over all of torch's.
            gc.disable()
            self.callback(gc.enable)
        return self


def modules_for(exporter: object) -> list[str]:
    """What the exporter imports in its first export, as far as that is known from its name."""
    kind = exporter if isinstance(exporter, type) else type(exporter)
    is_dynamo = exporter == DynamoExporter.name or issubclass(kind, DynamoExporter)
    return ["torch.onnx", *([DYNAMO_PRELOAD] if is_dynamo else [])]


@functools.cache
def start_up() -> None:
    """Pay now for the imports and tables that the first dynamo export would."""
    with contextlib.suppress(Exception), as_first_export(), WarmPath(dynamo_expected=True):
        torch.onnx.export(torch.nn.ReLU(), (torch.ones(1),), dynamo=True, verbose=False)


def build_registry() -> None:
    if not isinstance(internals := _internals(), str):
        internals.registry(opset_version=USUAL_OPSET)


class _Memory(Generic[T]):
    """The last few values, each kept for as long as what it was computed from compares equal."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._entries: list[tuple[object, T]] = []

    def recall(self, basis: object, compute: Callable[[], T]) -> T:
        for earlier, value in self._entries:
            if earlier == basis:
                return value
        value = compute()
        self._entries = [(basis, value), *self._entries[: self._size - 1]]
        return value


class _TorchInternals:
    """torch's functions, and a remembering stand-in for each."""

    def __init__(self) -> None:
        importlib.import_module(f"{_EXPORTER}._core")
        importlib.import_module("onnxscript.function_libs.torch_lib.ops")  # It fills torchlib.
        self._places = [place_of(*function) for function in _REPLACED]
        real = [getattr(owner, name) for owner, name in self._places]
        self._real_registry, self._real_table, self._real_split, self._real_override = real
        self._own_translations = importlib.import_module(_OWN_TRANSLATIONS).get_torchlib_ops
        self._torchlib = importlib.import_module(_TORCHLIB).default_registry
        self._onnxscript_apis = importlib.import_module(_REPLACED[0][0]).onnxscript_apis
        self._listings: _Memory[list[Any]] = _Memory(1)
        self._registries: _Memory[Any] = _Memory(8)
        self._tables: _Memory[Table] = _Memory(4)
        self._splits: _Memory[tuple[Table, Table]] = _Memory(4)
        self._swaps: _Memory[KernelSwap] = _Memory(8)
        self._composites: object = None
        """From the making of a table, for its splitting, which follows at once."""
        # If torch has changed under any of these, let it raise here and not in an export.
        self._translation_state()
        composite_state()
        with self._override({}):
            kernel_state([torch.ops.aten.add.Tensor])

    def patches(self, on_use: Callable[[], None]) -> Iterator[Any]:
        def from_torchlib(*args: Any, **kwargs: Any) -> Any:
            on_use()
            return self.registry(*args, **kwargs)

        self._composites = None
        stand_ins = (staticmethod(from_torchlib), self._table, self._split, self._override)
        for (owner, name), stand_in in zip(self._places, stand_ins, strict=True):
            yield mock.patch.object(owner, name, stand_in)

    def registry(self, *args: Any, **kwargs: Any) -> Any:
        state, apis = self._translation_state(), self._onnxscript_apis

        def build() -> Any:
            # Listing torchlib parses the source of each function, and is the same at any opset.
            listed = self._listings.recall(state, apis.get_torchlib_ops)
            with mock.patch.object(apis, "get_torchlib_ops", listed.copy):
                return self._real_registry(*args, **kwargs)

        kept = self._registries.recall((args, kwargs, state), build)
        registry = copy.copy(kept)  # Custom translations are added to it.
        registry.functions = {op: list(functions) for op, functions in kept.functions.items()}
        return registry

    def _table(self, onnx_registered_ops: set[Any]) -> Table:
        self._composites = composite_state()
        basis = (set(onnx_registered_ops), self._composites)
        return dict(self._tables.recall(basis, lambda: self._real_table(onnx_registered_ops)))

    def _split(self, decomp_table: Table) -> tuple[Table, Table]:
        state, self._composites = self._composites or composite_state(), None
        basis = (list(decomp_table), list(decomp_table.values()), state)
        composite, python = self._splits.recall(basis, lambda: self._real_split(dict(decomp_table)))
        return dict(composite), dict(python)

    def _override(self, cia_ops_to_callable: Table) -> contextlib.AbstractContextManager[None]:
        operators = list(cia_ops_to_callable)
        basis = (operators, list(cia_ops_to_callable.values()), kernel_state(operators))
        real = functools.partial(self._real_override, cia_ops_to_callable)
        return self._swaps.recall(basis, lambda: KernelSwap.record(operators, real)).applied()

    def _translation_state(self) -> object:
        """Compares equal for as long as the registry would come out the same."""
        own = self._own_translations()
        torchlib = {name: (*f.overloads, *f.complex) for name, f in self._torchlib.items()}
        # A translation counts only once its operator exists, as when torchvision is imported.
        foreign = [name.partition(".")[0] for name in torchlib if not name.startswith("aten::")]
        return own, torchlib, list(map(operator_exists, foreign))


@functools.cache
def _internals() -> _TorchInternals | str:
    """The internals, or why they are not the ones that this module was written for."""
    try:
        return _TorchInternals()
    except Exception as error:
        return f"it does not recognise torch {torch.__version__} ({error})"


def place_of(module: str, path: str, parameters: list[str]) -> tuple[Any, str]:
    """The owner and the name of one of torch's functions. It raises unless that is as expected."""
    *outer, name = path.split(".")
    owner = functools.reduce(getattr, outer, importlib.import_module(module))
    if list(inspect.signature(getattr(owner, name)).parameters) != parameters:
        raise TypeError(f"{path} takes other parameters")
    return owner, name


def _omissions() -> Iterator[contextlib.AbstractContextManager[Any]]:
    """Patches that leave out work which no export reads, where this version of torch does it."""
    # A tenth of a small export goes into the state of a generator that only this setting uses.
    uses_philox = _found("torch._functorch.config", "functionalize_rng_ops") is not False
    if not uses_philox and _found("torch._functorch.aot_autograd", "PhiloxStateTracker"):
        yield mock.patch("torch._functorch.aot_autograd.PhiloxStateTracker", contextlib.nullcontext)
    # After compiling a loop or a branch, dynamo flushes the CPU's caches to time its guards.
    if _found("torch._dynamo.guards", "profile_guard_manager"):
        yield mock.patch("torch._dynamo.guards.profile_guard_manager", _no_time)


def _no_time(*_: object) -> float:
    return 0.0


def _found(module: str, name: str) -> Any:
    return getattr(sys.modules.get(module), name, None)
