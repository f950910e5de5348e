"""Reusing the set-up that the dynamo exporter repeats for every model.

Nine tenths of a small export go into tables that depend only on which operators exist: the
registry of translations, the decompositions, and the kernels that are swapped into some five
hundred operators and out again. While a `WarmPath` is entered, the torch functions that build
these answer from memory. Each answer came from torch's own function, is handed out as a copy, and
is dropped as soon as anything that it was computed from changes.

This is the only module that touches the exporter's internals.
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
from dataclasses import dataclass
from typing import Any, Generic, TypeVar
from unittest import mock

import torch

T = TypeVar("T")
Table = dict[Any, Any]

_EXPORTER = "torch.onnx._internal.exporter"
_PROGRAM = "torch.export.exported_program"
# Each function that is replaced, with the parameters that it is known to have.
_EXPECTED = {
    (f"{_EXPORTER}._registration", "ONNXRegistry.from_torchlib"): ["opset_version"],
    (f"{_EXPORTER}._decomp", "create_onnx_friendly_decomposition_table"): ["onnx_registered_ops"],
    (_PROGRAM, "_split_decomp_table_to_cia_and_python_decomp"): ["decomp_table"],
    (_PROGRAM, "_override_composite_implicit_decomp"): ["cia_ops_to_callable"],
}


class WarmPath(contextlib.ExitStack):
    """A context in which dynamo exports, by whoever calls them, reuse their set-up."""

    def __init__(self) -> None:
        super().__init__()
        self.used = False
        self.notes: list[str] = []

    def __enter__(self) -> WarmPath:
        super().__enter__()
        # The exporter takes seconds to import, so it is left to the first export that needs it.
        if f"{_EXPORTER}._core" not in sys.modules:
            return self
        internals = _internals()
        if isinstance(internals, str):
            self.notes.append(f"exports are slow: the warm path is off, since {internals}")
            return self
        for owner, name, replacement in internals.replacements(self):
            self.enter_context(mock.patch.object(owner, name, replacement))
        if gc.isenabled():  # An export makes enough objects to set off a walk over all of torch's.
            gc.disable()
            self.callback(gc.enable)
        return self


@functools.cache
def start_up() -> None:
    """Pay now for the imports and tables that the first dynamo export would."""
    with contextlib.suppress(Exception):
        importlib.import_module(f"{_EXPORTER}._core")
        with WarmPath():
            torch.onnx.export(torch.nn.ReLU(), (torch.ones(1),), dynamo=True, verbose=False)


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


@dataclass(frozen=True)
class _Swap:
    """What torch's kernel override does to a list of operators, as recorded from the real one."""

    kernels: list[Table]
    fake_rules_added: Table
    fake_rules_removed: list[Any]


class _Internals:
    def __init__(self) -> None:
        self._owners, self._real = [], []
        for (module, path), parameters in _EXPECTED.items():
            *outer, name = path.split(".")
            owner = functools.reduce(getattr, outer, importlib.import_module(module))
            real = getattr(owner, name)
            if list(inspect.signature(real).parameters) != parameters:
                raise TypeError(f"{path} takes other parameters")
            self._owners.append((owner, name))
            self._real.append(real)
        self._fake_rules: Table = importlib.import_module(
            "torch._subclasses.fake_impls"
        ).op_implementations_dict
        self._own_translations = importlib.import_module(
            f"{_EXPORTER}._torchlib._torchlib_registry"
        ).get_torchlib_ops
        self._torchlib = importlib.import_module(
            "onnxscript.function_libs.torch_lib.registration"
        ).default_registry
        self._registries: _Memory[Any] = _Memory(8)
        self._tables: _Memory[Table] = _Memory(4)
        self._splits: _Memory[tuple[Table, Table]] = _Memory(4)
        self._swaps: _Memory[_Swap] = _Memory(8)
        # Each of these raises here, rather than in an export, if torch has changed under it.
        self._translations()
        self._decompositions()
        operator = torch.ops.aten.add.Tensor
        operator.py_kernels.copy(), operator._dispatch_cache.copy()

    def replacements(self, path: WarmPath) -> Iterator[tuple[Any, str, Any]]:
        def from_torchlib(*args: Any, **kwargs: Any) -> Any:
            path.used = True
            return self._registry(*args, **kwargs)

        replacements = (staticmethod(from_torchlib), self._table, self._split, self._override)
        for (owner, name), replacement in zip(self._owners, replacements, strict=True):
            yield owner, name, replacement

    def _registry(self, *args: Any, **kwargs: Any) -> Any:
        basis = (args, kwargs, self._translations())
        kept = self._registries.recall(basis, lambda: self._real[0](*args, **kwargs))
        registry = copy.copy(kept)  # Custom translations are added to it.
        registry.functions = {op: list(functions) for op, functions in kept.functions.items()}
        return registry

    def _table(self, onnx_registered_ops: set[Any]) -> Table:
        basis = (set(onnx_registered_ops), self._decompositions())
        return dict(self._tables.recall(basis, lambda: self._real[1](onnx_registered_ops)))

    def _split(self, decomp_table: Table) -> tuple[Table, Table]:
        basis = (list(decomp_table), list(decomp_table.values()), self._decompositions())
        composite, python = self._splits.recall(basis, lambda: self._real[2](dict(decomp_table)))
        return dict(composite), dict(python)

    @contextlib.contextmanager
    def _override(self, cia_ops_to_callable: Table) -> Iterator[None]:
        operators = list(cia_ops_to_callable)
        before = [operator.py_kernels for operator in operators]
        basis = (
            operators,
            list(cia_ops_to_callable.values()),
            list(map(dict, before)),
            dict(self._fake_rules),
        )
        swap = self._swaps.recall(basis, lambda: self._recorded(cia_ops_to_callable))
        _install(operators, list(map(dict, swap.kernels)))
        self._fake_rules.update(swap.fake_rules_added)
        try:
            yield
        finally:
            _install(operators, before)
            for operator in swap.fake_rules_removed:
                self._fake_rules.pop(operator, None)

    def _recorded(self, overrides: Table) -> _Swap:
        before = dict(self._fake_rules)
        with self._real[3](overrides):
            kernels = [dict(operator.py_kernels) for operator in overrides]
            during = dict(self._fake_rules)
        added = {operator: rule for operator, rule in during.items() if operator not in before}
        removed = [operator for operator in during if operator not in self._fake_rules]
        self._fake_rules.update(before)
        return _Swap(kernels, added, removed)

    def _translations(self) -> object:
        """All that the registry is computed from."""
        torchlib = [(name, *f.overloads, *f.complex) for name, f in self._torchlib.items()]
        names = (name.partition("::") for name, *_ in torchlib if not name.startswith("aten::"))
        # A translation counts only once its operator exists, as when torchvision is imported.
        elsewhere = [
            (
                namespace in sys.modules,
                torch._C._jit_get_schemas_for_operator(f"{namespace}::{name}") != [],
            )
            for namespace, name in {(n, name.partition(".")[0]): None for n, _, name in names}
        ]
        return torchlib, elsewhere, self._own_translations()

    def _decompositions(self) -> object:
        """All that the decomposition tables are computed from."""
        composite = torch._C._dispatch_get_registrations_for_dispatch_key(
            "CompositeImplicitAutograd"
        )
        registered = torch._decomp.decomposition_table
        namespaces = [getattr(torch.ops, name) for name in torch.ops if name != "aten"]
        packets = [getattr(space, name, None) for space in namespaces for name in space]
        python_kernels = [
            operator.py_kernels.get(torch._C.DispatchKey.CompositeImplicitAutograd)
            for packet in packets
            for operator in getattr(packet, "__dict__", {}).values()
            if isinstance(operator, torch._ops.OpOverload)
        ]
        return composite, list(registered), list(registered.values()), packets, python_kernels


def _install(operators: list[Any], kernels: list[Table]) -> None:
    for operator, table in zip(operators, kernels, strict=True):
        operator.py_kernels = table
        operator._dispatch_cache.clear()


@functools.cache
def _internals() -> _Internals | str:
    """The internals, or why they are not the ones that this module was written for."""
    try:
        return _Internals()
    except Exception as error:
        return f"it does not recognise torch {torch.__version__} ({error})"
