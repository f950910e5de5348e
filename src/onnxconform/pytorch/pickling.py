"""Pickling a model, with the parts of torch that pickle refuses.

The pickles in users' bundles name the functions at the end of this module, so those cannot move.
"""

from __future__ import annotations

import copy
import functools
import hashlib
import importlib
import io
import sys
import types
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch._library.custom_ops import OPDEFS, CustomOpDef
from torch.nn.utils import parametrize

from onnxconform.core.introspection import is_users_module
from onnxconform.isolation.pickling import NamespaceOf, Pickler
from onnxconform.isolation.variables import (
    GlobalVariable,
    digest_of,
    digests_from,
    patched_variables,
)
from onnxconform.pytorch.calls.arguments import is_scripted
from onnxconform.pytorch.calls.outputs import to_numpy
from onnxconform.pytorch.calls.tree import is_from_transformers
from onnxconform.pytorch.state.shared import SharedState, contents_of, refill


class TorchPickler(Pickler):
    inlines_scripts = False
    """Whether its scripted functions are called by a model, as opposed to being the model."""

    def for_variables(self, changed: Collection[GlobalVariable]) -> Pickler:
        (pickler := TorchPickler(changed)).inlines_scripts = True
        return pickler

    def note_module(self, name: str) -> None:
        """Code reaches a custom operator by way of `torch.ops`, so its module has to lead to it."""
        if name not in self.module_files and is_users_module(name):
            self.code += [op._init_fn for op in OPDEFS.values() if op._init_fn.__module__ == name]
        super().note_module(name)

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CustomOpDef):
            self.note_module(value._init_fn.__module__)
            self.code.append(value._init_fn)
            return _operator, (value._qualname.replace("::", "."),)
        if isinstance(value, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
            return _operator, (str(value),)
        if isinstance(value, torch._ops._OpNamespace):
            return _operator, (value.name,)
        if self.inlines_scripts and is_scripted(value) and not isinstance(value, torch.nn.Module):
            return _load_function, (value.name, value.save_to_buffer())
        if is_scripted(value):
            return _load_scripted, (value.save_to_buffer(),)
        if isinstance(value, torch.export.ExportedProgram):
            torch.export.save(value, saved := io.BytesIO())
            return torch.export.load, (io.BytesIO(saved.getvalue()),)
        if isinstance(value, torch.nn.Module) and parametrize.is_parametrized(value):
            return object.__new__, (type(value),), vars(value)
        if isinstance(value, torch.ao.nn.quantized.modules.conv._ConvNd):
            return _empty_module, (type(value),), value.__getstate__()  # That has no registries.
        if is_from_transformers(value):
            return _transformers_model, (type(value), value.config), value.__getstate__()
        # cloudpickle knows no subclass of a module, such as `torch.ops`.
        is_special = isinstance(value, types.ModuleType) and type(value) is not types.ModuleType
        if is_special and sys.modules.get(name := value.__name__) is value:
            self.note_module(name)
            self.code.append(value)
            return importlib.import_module, (name,)
        return super().reducer_override(value)


def pickler_for(model: object) -> TorchPickler:
    shared = SharedState(model)
    could_part = shared.global_names or shared.has_assigned_variables
    pickler = _SharedStatePickler(shared) if could_part else TorchPickler()
    pickler.inlines_scripts = not is_scripted(model)
    return pickler


def fingerprint(value: object, used: Iterable[object], *, with_patches: bool) -> str | None:
    """Equal only for values with the same code, variables and tensors; None if that is unknown."""
    try:
        digest = hashlib.blake2b((pickler := _Fingerprinter()).dumps(value))
        patched = patched_variables() if with_patches else []
        # A patch of torch goes by its identity, since many do nothing but count their calls.
        patches = [(v, id(v.value), getattr(v.value, "__code__", 0)) for v in patched]
        digest.update(digest_of([sorted(digests_from([*pickler.code, *used]).items()), patches]))
        return digest.hexdigest()
    except Exception:  # The caller then takes it to be like no other.
        return None


class _SharedStatePickler(TorchPickler):
    """Keeps together what cloudpickle would part.

    It gives a nested function its own globals and cells, while the other process imports a class.
    """

    def __init__(self, shared: SharedState) -> None:
        super().__init__()
        self._shared = shared
        self._sent: set[int] = set()
        self._cells: defaultdict[int, types.CellType] = defaultdict(types.CellType)

    def reducer_override(self, value: Any) -> Any:
        reduced = super().reducer_override(value)
        if not isinstance(value, types.FunctionType) or reduced is NotImplemented:
            return reduced
        make, (code, namespace, name, defaults, closure), *state = reduced
        if closure:
            cells = zip(
                closure, value.__closure__ or (), self._shared.assigned_cells(value), strict=True
            )
            closure = tuple(self._cells[id(old)] if joint else new for new, old, joint in cells)
        module = value.__globals__.get("__name__")
        if self._shared.needs_its_module(value) and module != "__main__" and module in sys.modules:
            namespace = NamespaceOf(sys.modules[module])
        return make, (code, namespace, name, defaults, closure), *state

    def persistent_id(self, value: object) -> Any:
        if (name := self._shared.global_names.get(id(value))) is None:
            return None
        self.note_module(name[0])
        is_new = id(value) not in self._sent
        self._sent.add(id(value))
        return _global, *name, type(value), contents_of(value) if is_new else None


class _Fingerprinter(TorchPickler):
    """By value where pickle would write an address or a serial number. It cannot be loaded."""

    def persistent_id(self, value: object) -> str | None:
        """Pickle writes two equal strings otherwise than it writes one string twice."""
        return sys.intern(value) if type(value) is str else None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            digest = hashlib.blake2b(to_numpy(value).tobytes()).digest()
            form = str(value.dtype), tuple(value.shape), value.stride(), str(value.device)
            return tuple, ((type(value), *form, value.requires_grad, digest),)
        reduced = super().reducer_override(value)
        is_by_value = reduced is not NotImplemented and len(reduced) > 2
        if isinstance(value, type) and is_by_value:
            members = {name: x for name, x in vars(value).items() if name != "__slotnames__"}
            return type, (value.__name__, value.__bases__), members
        return reduced


def _global(module: str, name: str, kind: type, contents: list[Any] | None) -> Any:
    namespace = vars(importlib.import_module(module))
    if not isinstance(namespace.get(name), kind):  # It was assigned after the import.
        namespace[name] = kind.__new__(kind)  # type: ignore[call-overload]
    if contents is not None:
        refill(namespace[name], contents)
    return namespace[name]


def _empty_module(kind: type[torch.nn.Module]) -> torch.nn.Module:
    module = kind.__new__(kind)
    torch.nn.Module.__init__(module)
    return module


def _transformers_model(kind: type[Any], config: Any) -> Any:
    """Its base's constructor registers the class, without which it returns no hidden states."""
    import transformers

    model = object.__new__(kind)
    transformers.PreTrainedModel.__init__(model, copy.deepcopy(config))
    vars(model).clear()
    return model


def _operator(name: str) -> Any:
    return functools.reduce(getattr, name.split("."), torch.ops)


def _load_scripted(saved: bytes) -> Any:
    return torch.jit.load(io.BytesIO(saved))


def _load_function(name: str, saved: bytes) -> Any:
    """It is loaded as a module, which a trace refuses to call unless that is a submodule."""
    graph = _load_scripted(saved).inlined_graph.copy()
    graph.eraseInput(0)
    return torch._C._create_function_from_graph(name, graph)
