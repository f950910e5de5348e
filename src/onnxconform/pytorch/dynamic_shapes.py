"""Dynamic axes, from any of the forms in which torch lets them be written."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from inspect import Parameter
from typing import Any

import torch
from torch.export import AdditionalInputs, Dim, ExportedProgram, ShapesCollection

from onnxconform.core.errors import UsageError, describe, headline, unknown_name
from onnxconform.pytorch.calls.arguments import Call, is_scripted, parameters_of
from onnxconform.pytorch.calls.tree import TreeLeaf
from onnxconform.pytorch.wrappers import FlatModule, as_module
from onnxconform.verifier.axes import DynamicAxis, SizeFormula, formulas_of, unnamed_axis

DynamicAxes = dict[str, dict[int, str]]
_ShapeSpec = dict[int, Any]


def named_axes(
    written: Any, inputs: Mapping[str, torch.Tensor], output_ranks: Mapping[str, int]
) -> DynamicAxes:
    """`dynamic_axes` with every axis counted from the front and named."""
    if not isinstance(written, Mapping):
        raise UsageError(f"dynamic_axes must be a dict of axes by name, not {written!r}")
    ranks = {name: tensor.ndim for name, tensor in inputs.items()} | dict(output_ranks)
    normalised = {}
    for name, axes in written.items():
        if name not in ranks:
            raise unknown_name("dynamic_axes key", name, ranks)
        if not isinstance(axes, Mapping | list | tuple):
            raise UsageError(f"dynamic_axes[{name!r}] must be a list or a dict, not {axes!r}")
        labels = axes if isinstance(axes, Mapping) else dict.fromkeys(axes)
        counted = {_from_front(axis, ranks[name], name): label for axis, label in labels.items()}
        if not all(isinstance(label, str | None) for label in counted.values()):
            raise UsageError(
                f"dynamic_axes[{name!r}] names axes by str; a Dim goes in dynamic_shapes"
            )
        normalised[name] = {
            axis: label or unnamed_axis(name, axis) for axis, label in counted.items()
        }
    return normalised


def spelled_out(written: Any, model: Any, args: Any, kwargs: Any) -> Any:
    """A collection knows its tensors by identity, so this must run in the caller's process."""
    if not isinstance(written, ShapesCollection | AdditionalInputs):
        return written
    call = Call.of(module := as_module(model), args, kwargs)
    collection: Any = written
    try:
        return collection.dynamic_shapes(module, call.args, call.kwargs)
    except Exception as error:
        raise UsageError(f"dynamic_shapes: {headline(describe(error))}") from error


def of_program(program: ExportedProgram, call: Call) -> ShapesCollection | None:
    """The axes that the program was exported with, on the tensors of this call of it."""
    inputs = set(program.graph_signature.user_inputs)
    placeholders = program.graph.find_nodes(op="placeholder")
    values = (node.meta.get("val") for node in placeholders if node.name in inputs)
    dims: dict[Any, Any] = {}

    def dim_of(size: Any) -> Any:
        formula = size.node.expr
        if len(formula.free_symbols) != 1:
            return Dim.AUTO
        [symbol] = formula.free_symbols
        if symbol not in dims:
            bounds = program.range_constraints[symbol]
            most = int(bounds.upper) if bounds.upper.is_Integer else None
            dims[symbol] = Dim(str(symbol), min=int(bounds.lower), max=most)
        offset = int(formula.subs(symbol, 0))
        factor = int(formula.subs(symbol, 1)) - offset
        scaled = dims[symbol] if factor == 1 else factor * dims[symbol]
        return scaled + offset if offset > 0 else scaled - -offset if offset else scaled

    specs = [
        {axis: dim_of(size) for axis, size in enumerate(x.shape) if isinstance(size, torch.SymInt)}
        for x in values
        if isinstance(x, torch.Tensor)
    ]
    return _collected(call, specs) if any(specs) and len(specs) == len(call.tensors) else None


def flat_shapes(written: Any, model: Any, call: Call) -> tuple[_ShapeSpec, ...]:
    """`dynamic_shapes`, which is nested like the arguments, as one dict per input tensor."""
    by_argument = _by_argument(written, model, call)
    return tuple(_shape_spec(by_argument, leaf) for leaf in call.tensor_leaves)


def dynamic_numbers(written: Any, model: Any, call: Call) -> list[str]:
    """The paths of the Python integers that `dynamic_shapes` asks to have as inputs."""
    by_argument = _by_argument(written, model, call)
    entries = ((x.path, _entry(by_argument, x)) for x in call.leaves if type(x.value) is int)
    return [path for path, dim in entries if _hint(dim) in ("DYNAMIC", "AUTO")]


def axes_from_shapes(written: Any, names: Sequence[str], model: Any, call: Call) -> DynamicAxes:
    """`dynamic_axes` for these `dynamic_shapes`. It has no place for their ranges."""
    specs = dict(zip(names, flat_shapes(written, model, call), strict=True))
    axes: DynamicAxes = {}
    for axis in dynamic_axes_of(specs):
        # The name of a derived Dim is its formula, which keeps `2*n` apart from `n`.
        label = getattr(specs[axis.input_name][axis.axis], "__name__", axis.formula.text)
        axes.setdefault(axis.input_name, {})[axis.axis] = label
    return axes


def shapes_from_axes(
    axes: Mapping[str, Mapping[int, str]], names: list[str], model: Any, call: Call
) -> Any:
    """`dynamic_shapes` for these `dynamic_axes`; None where `torch.export` takes no such call."""
    specs = [dict.fromkeys(axes.get(name, ()), Dim.DYNAMIC) or None for name in names]
    if is_scripted(model) or not any(specs):
        return None
    if isinstance(model, FlatModule):
        return tuple(specs)
    try:
        return _collected(call, specs).dynamic_shapes(model, call.args, call.kwargs)
    except ValueError:  # A tensor is in a container that is no pytree.
        return None


def dynamic_axes_of(specs: Mapping[str, Mapping[int, Any]]) -> Iterator[DynamicAxis]:
    """The dynamic axes in specs by input name, whose entries are names or `Dim`s."""
    places = {(name, axis): dim for name, spec in specs.items() for axis, dim in spec.items()}
    formulas = formulas_of({place: dim for place, dim in places.items() if isinstance(dim, str)})
    for (name, axis), dim in places.items():
        if isinstance(dim, str):
            yield DynamicAxis(name, axis, formulas[name, axis])
        elif isinstance(dim, torch.export.Dim):
            root, size_at = getattr(dim, "root", dim), getattr(dim, "fn", int)
            factor, offset = int(size_at(1) - size_at(0)), int(size_at(0))
            formula = SizeFormula.linear(root.__name__, factor, offset)
            yield DynamicAxis(name, axis, formula, True, *_range(root))
        elif (hint := _hint(dim)) in ("DYNAMIC", "AUTO"):
            formula = SizeFormula.named(unnamed_axis(name, axis))
            yield DynamicAxis(name, axis, formula, hint == "DYNAMIC", *_range(dim))
        elif hint != "STATIC" and not isinstance(dim, int | None):
            raise UsageError(f"dynamic_shapes: axis {axis} of {name} is {dim!r}, not a Dim")


def _collected(call: Call, specs: list[Any]) -> ShapesCollection:
    collection = ShapesCollection()
    for tensor, spec in {id(x): (x, s) for x, s in zip(call.tensors, specs, strict=True)}.values():
        if spec:
            collection[tensor] = spec
    return collection


def _by_argument(written: Any, model: Any, call: Call) -> Any:
    """With an entry for each argument. torch has one for all of `*args`, and one for `**kwargs`."""
    try:
        return _fitting(written, call)
    except UsageError:
        if (spread := _spread(written, parameters_of(model), call)) is None:
            raise
    return _fitting(spread, call)


def _fitting(written: Any, call: Call) -> Any:
    if isinstance(written, Mapping):
        for name in written:
            if name not in call.names:
                raise unknown_name("dynamic_shapes key", name, call.names)
    elif not isinstance(written, list | tuple) or len(written) != len(call.names):
        raise UsageError(
            f"dynamic_shapes must be a dict by argument name, or have one entry for each of "
            f"({', '.join(call.names)})"
        )
    for leaf in call.tensor_leaves:
        _shape_spec(written, leaf)
    return written


def _spread(written: Any, parameters: list[Parameter], call: Call) -> dict[str, Any] | None:
    """None unless the signature has such parameters, and `written` an entry for each."""
    kinds = {parameter.name: parameter.kind for parameter in parameters}
    extra = [name for name in call.names[: len(call.args)] if name not in kinds]
    gathers: dict[Any, bool] = {
        Parameter.VAR_POSITIONAL: bool(extra),
        Parameter.VAR_KEYWORD: not call.kwargs.keys() <= kinds.keys(),
    }
    bound = [name for name, kind in kinds.items() if gathers.get(kind, name in call.names)]
    if isinstance(written, list | tuple) and len(written) == len(bound):
        written = dict(zip(bound, written, strict=True))
    if not any(gathers.values()) or not isinstance(written, Mapping):
        return None
    spread: dict[str, Any] = {}
    for name, entry in written.items():
        kind = kinds.get(name)
        if kind is Parameter.VAR_POSITIONAL and isinstance(entry, list | tuple):
            if len(entry) != len(extra):
                return None
            spread |= dict(zip(extra, entry, strict=True))
        elif kind is Parameter.VAR_KEYWORD and isinstance(entry, Mapping):
            spread |= entry
        elif entry is not None:
            spread[name] = entry
    return spread


def _entry(written: Any, leaf: TreeLeaf) -> Any:
    spec = written
    for step in leaf.steps:
        if isinstance(spec, Mapping):
            spec = spec.get(step.key)
        elif isinstance(spec, list | tuple) and step.position < len(spec):
            spec = spec[step.position]
        elif spec is not None and torch.is_tensor(leaf.value):
            raise UsageError(f"dynamic_shapes is not nested like the arguments at {leaf.path}")
    return spec


def _shape_spec(written: Any, leaf: TreeLeaf) -> _ShapeSpec:
    spec = _entry(written, leaf)
    if not isinstance(spec, Mapping | list | tuple | None):
        raise UsageError(f"dynamic_shapes needs a dict of axes for {leaf.path}, not {spec!r}")
    dims = dict(spec.items() if isinstance(spec, Mapping) else enumerate(spec or ()))
    for axis, dim in dims.items():
        if isinstance(dim, Mapping | list | tuple):
            raise UsageError(f"dynamic_shapes: axis {axis} of {leaf.path} is {dim!r}, not a Dim")
    return {_from_front(axis, leaf.value.ndim, leaf.path): dim for axis, dim in dims.items()}


def _from_front(axis: object, rank: int, name: str) -> int:
    if not isinstance(axis, int) or not -rank <= axis < rank:
        raise UsageError(f"{name} has {rank} axes, so axis {axis!r} cannot be dynamic")
    return axis % rank


def _hint(dim: Any) -> str | None:
    return getattr(getattr(dim, "type", None), "name", None)


def _range(dim: Any) -> tuple[float, float]:
    return dim.min or 0, dim.max if isinstance(dim.max, int) else math.inf
