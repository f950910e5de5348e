"""The exporter interface, and finding an exporter by name."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import onnx

from onnxconform.core.errors import Unsupported, UsageError, causes, unknown_name
from onnxconform.core.loading import load_named, name_of
from onnxconform.core.packages import packages_behind
from onnxconform.core.target import NO_OPSET, USUAL_OPSET
from onnxconform.graph.storage import ModelSource

if TYPE_CHECKING:
    import torch

BUILT_IN = {
    "torchscript": "onnxconform.exporters.torchscript:TorchScriptExporter",
    "dynamo": "onnxconform.exporters.dynamo:DynamoExporter",
}
DYNAMO_PRELOAD = "onnxconform.exporters.cache.preload"
FEATURES = {
    "control_flow": "exports torch.cond and its kin",
    "folding": "obeys do_constant_folding",
    "fallthrough": "takes operator_export_type in export_options",
    "scripting": "exports scripted modules",
    "symbolics": "uses symbolic functions, as registered with register_custom_op_symbolic",
    "training": "exports a module in training mode",
    "translations": "takes custom_translation_table in export_options",
}
# By name: these classes are private to torch and move between its versions.
_NO_SUCH_OPERATOR = ("UnsupportedOperatorError", "DispatchError")
_DYNAMIC = ("dynamic_axes", "dynamic_shapes")


@dataclass(frozen=True)
class ExportRequest:
    """What to export. The model and its arguments are copies that the exporter may change."""

    model: torch.nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    opset_version: int
    input_names: list[str]
    scratch: Path
    """An empty folder, removed after the check."""
    output_names: list[str] | None = None
    dynamic_axes: dict[str, dict[int, str]] | None = None
    dynamic_shapes: Any = None
    do_constant_folding: bool = True
    keep_initializers_as_inputs: bool = False
    training: bool = False
    export_options: dict[str, Any] = field(default_factory=dict)
    _derived: Any = field(default=None, repr=False, compare=False)
    """Whichever of `dynamic_axes` and `dynamic_shapes` was worked out from the other."""

    @property
    def traced_input_names(self) -> list[str]:
        """For TorchScript, which gives out names by position and makes inputs of numbers too."""
        from onnxconform.pytorch.calls.arguments import Call  # A corpus is run without torch.

        call = Call.of(self.model, self.args, self.kwargs)
        paths = (leaf.path for leaf in call.tensor_leaves)
        names = dict(zip(paths, self.input_names, strict=False))
        return [names.get(path, path) for path in call.traced_inputs(self.model)]

    def replace(self, **changes: Any) -> ExportRequest:
        """If either form of the dynamic axes is changed, the one that was derived is dropped."""
        is_touched = not changes.keys().isdisjoint(_DYNAMIC)
        return dataclasses.replace(self.as_written() if is_touched else self, **changes)

    def as_written(self) -> ExportRequest:
        """With the dynamic axes in only the form that the caller chose."""
        derived = {name: None for name in _DYNAMIC if getattr(self, name) is self._derived}
        return dataclasses.replace(self, _derived=None, **derived)  # type: ignore[arg-type]


class Exporter:
    """An exporter that says what it can do. Override `__call__`."""

    name: str = ""
    """How results and baselines name it; by default, the name of the class."""
    opsets: Sequence[int] = range(7, onnx.defs.onnx_opset_version() + 1)
    default_opset: int | None = None
    """By default 20 if it is among `opsets`, else the newest of them."""
    features: Collection[str] = frozenset()

    @property
    def operators(self) -> Collection[str]:
        """Those that it can translate, as `aten.where`. Reports list the ones no case reaches."""
        return ()

    def __init_subclass__(cls) -> None:
        # Not inherited, or a subclass's results would pass for those of its parent.
        if "name" not in vars(cls):
            cls.name = cls.__name__

    def __call__(self, request: ExportRequest) -> ModelSource:
        """Return a ModelProto, its bytes or its path; or raise `Unsupported` to decline."""
        raise NotImplementedError(f"{type(self).__name__} does not define __call__")


class _FunctionExporter(Exporter):
    def __init__(self, function: Callable[[ExportRequest], ModelSource], name: str) -> None:
        self.function = function
        self.name = name

    def __call__(self, request: ExportRequest) -> ModelSource:
        return self.function(request)


def resolve_exporter(spec: object) -> Exporter:
    found = load_named("exporter", spec, BUILT_IN) if isinstance(spec, str) else spec
    if isinstance(found, type) and issubclass(found, Exporter):
        found = found()
    if not callable(found):
        raise UsageError(f"exporter {spec!r} is not a function, nor an onnxconform.Exporter")
    exporter = found if isinstance(found, Exporter) else _FunctionExporter(found, name_of(spec))
    for feature in exporter.features:
        if feature not in FEATURES:
            raise unknown_name(f"feature of exporter {exporter.name}:", feature, FEATURES)
    if not exporter.opsets:
        raise UsageError(f"exporter {exporter.name} declares no opsets")
    return exporter


def family_of(exporter: Exporter) -> str | None:
    """The built-in exporter that this one is or extends."""
    own = (cls for cls in type(exporter).__mro__ if cls.__module__.startswith(f"{__package__}."))
    return next(
        (vars(cls)["name"] for cls in own if cls not in (Exporter, _FunctionExporter)), None
    )


def packages_of(exporter: Exporter) -> list[str]:
    own = exporter.function if isinstance(exporter, _FunctionExporter) else type(exporter)
    return packages_behind(own)


def default_opset_of(exporter: Exporter) -> int:
    usual = USUAL_OPSET if USUAL_OPSET in exporter.opsets else max(exporter.opsets)
    return exporter.default_opset or usual


def is_refusal(error: BaseException) -> bool:
    """Whether an exporter's error says plainly that it has no translation for an operator."""
    return any(
        isinstance(link, Unsupported) or type(link).__name__ in _NO_SUCH_OPERATOR
        for link in causes(error)
    )


class NoExporter(Exporter):
    name = "node"

    def __call__(self, request: ExportRequest) -> ModelSource:
        raise UsageError(
            "a test of single nodes has no exporter; give your test a class of its own"
        )


class FromFile(NoExporter):
    """It stands in a target whose models exist already."""

    name = "file"
    opsets = (NO_OPSET,)
