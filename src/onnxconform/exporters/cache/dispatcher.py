"""The state of torch's Python dispatcher, which dynamo exports change. All of it is private."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch._subclasses import fake_impls

Table = dict[Any, Any]


@contextlib.contextmanager
def as_first_export() -> Iterator[None]:
    """Keep one export from changing the next, so that no verdict depends on what ran before it.

    An export leaves kernels cached that the next one means to replace: the first GRU with a dynamic
    length exports, and the second does not. It also deletes shape rules that it did not add.
    """
    for operator in getattr(torch._ops, "get_cached_ops", tuple)():
        operator._dispatch_cache.clear()
    _forget_compiled_loops()
    rules: Table = getattr(fake_impls, "op_implementations_dict", {})
    before = dict(rules)
    try:
        yield
    finally:
        rules.update(before)


def _forget_compiled_loops() -> None:
    """`cond`, `while_loop` and dynamic RNNs go through torch.compile, whose cache outlives them.

    A hit skips the tracing of size checks, which shifts the names of later values. What the user
    has compiled stays.
    """
    compiler = sys.modules.get("torch._dynamo.convert_frame")
    for reference in getattr(getattr(compiler, "input_codes", None), "seen", ()):
        if (code := reference()) and "_higher_order_ops" in code.co_filename:
            torch._C._dynamo.eval_frame.reset_code(code)


def kernel_state(operators: list[Any]) -> object:
    """Compares equal for as long as these operators' kernels, and all shape rules, are the same."""
    return [dict(op.py_kernels) for op in operators], dict(fake_impls.op_implementations_dict)


def composite_state() -> object:
    """Compares equal for as long as the same operators decompose, and in the same way."""
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    in_cpp = torch._C._dispatch_get_registrations_for_dispatch_key(key.name)
    namespaces = [getattr(torch.ops, name) for name in torch.ops if name != "aten"]
    packets = [getattr(namespace, name, None) for namespace in namespaces for name in namespace]
    in_python = [
        operator.py_kernels.get(key)
        for packet in packets
        for operator in getattr(packet, "__dict__", {}).values()
        if isinstance(operator, torch._ops.OpOverload)
    ]
    registered = torch._decomp.decomposition_table
    return in_cpp, packets, in_python, list(registered), list(registered.values())


def operator_exists(qualified_name: str) -> bool:
    return bool(torch._C._jit_get_schemas_for_operator(qualified_name))


@dataclass(frozen=True)
class KernelSwap:
    """What a context manager does to some operators, recorded so as to be done again quickly."""

    operators: list[Any]
    kernels: list[Table]
    rules_added: Table
    rules_removed: list[Any]

    @classmethod
    def record(
        cls, operators: list[Any], swap: Callable[[], contextlib.AbstractContextManager[Any]]
    ) -> KernelSwap:
        rules = fake_impls.op_implementations_dict
        before = dict(rules)
        with swap():
            kernels = [dict(operator.py_kernels) for operator in operators]
            during = dict(rules)
        added = {operator: rule for operator, rule in during.items() if operator not in before}
        removed = [operator for operator in during if operator not in rules]
        rules.update(before)
        return cls(operators, kernels, added, removed)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        rules = fake_impls.op_implementations_dict
        own_kernels = [operator.py_kernels for operator in self.operators]
        self._install(list(map(dict, self.kernels)))
        rules.update(self.rules_added)
        try:
            yield
        finally:
            self._install(own_kernels)
            for operator in self.rules_removed:
                rules.pop(operator, None)

    def _install(self, kernels: list[Table]) -> None:
        for operator, table in zip(self.operators, kernels, strict=True):
            operator.py_kernels = table
            operator._dispatch_cache.clear()
