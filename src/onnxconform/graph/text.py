"""A model as text that depends only on what it computes, for golden files.

Users keep this text, so its form is fixed.
"""

import ast
import hashlib
import itertools
import json
from collections import ChainMap, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, TensorProto, numpy_helper
from onnx.external_data_helper import uses_external_data

from onnxconform.core.errors import UsageError
from onnxconform.graph.labels import annotations
from onnxconform.graph.reading import operator_of, require_model, stored_tensors, values_read

_MOST_VALUES_SHOWN = 12
_INDENT = "  "
_Scope = ChainMap[str, str]


def canonical(model: onnx.ModelProto) -> str:
    """Operators, attributes, labels, types, shapes and weights; no names, versions or paths."""
    require_model(model)
    if any(map(uses_external_data, stored_tensors(model))):
        raise UsageError("the model's weights are in another file; load it with its external data")
    return "\n".join(_Writer(own_names=False).model(model))


def listing(model: onnx.ModelProto) -> str:
    """The same with the model's own names, for messages."""
    return "\n".join(_Writer(own_names=True).model(model))


def computation(model: onnx.ModelProto) -> list[str]:
    """`canonical` without the types of inner values, which may be inferred at any time."""
    return list(_Writer(own_names=False, inner_types=False).model(model))


class _Writer:
    """Numbers inputs (x), weights (w), other values (v) and dynamic sizes (n) as they appear."""

    def __init__(self, *, own_names: bool, inner_types: bool = True) -> None:
        self._own_names, self._inner_types = own_names, inner_types
        self._counters: defaultdict[str, Iterator[int]] = defaultdict(itertools.count)
        self._sizes: dict[str, str] = {}

    def model(self, model: onnx.ModelProto) -> Iterator[str]:
        yield _opsets(model.opset_import)
        yield from self._graph("graph", model.graph, ChainMap())
        for function in sorted(model.functions, key=lambda f: (f.domain, f.name, f.overload)):
            yield from self._function(function)

    def _graph(self, title: str, graph: onnx.GraphProto, outer: _Scope) -> Iterator[str]:
        scope = outer.new_child()
        weights = {tensor.name: _tensor(tensor) for tensor in graph.initializer}
        weights |= {sparse.values.name: _sparse(sparse) for sparse in graph.sparse_initializer}
        types = {value.name: value.type for value in (*graph.value_info, *graph.output)}
        body = [
            f"input {self._declare(value.name, 'x', scope)}: {self._type(value.type)}"
            for value in graph.input
            if value.name not in weights
        ]
        inputs = {value.name for value in graph.input}
        for name in _in_order_of_use(weights, graph):
            kind = "input" if name in inputs else "weight"
            body.append(f"{kind} {self._declare(name, 'w', scope)} = {weights[name]}")
        for node in graph.node:
            body += self._node(node, scope, types)
        body += (f"output {_use(v.name, scope)}: {self._type(v.type)}" for v in graph.output)
        yield f"{title}:"
        yield from (_INDENT + line for line in body)

    def _function(self, function: onnx.FunctionProto) -> Iterator[str]:
        scope: _Scope = ChainMap()
        types = {value.name: value.type for value in function.value_info}
        body = [_opsets(function.opset_import)]
        body += (f"attribute {name}" for name in sorted(function.attribute))
        for default in _by_name(function.attribute_proto):
            body.append(f"attribute {default.name} = {self._attribute(default)}")
        body += (f"input {self._declare(name, 'x', scope)}" for name in function.input)
        for node in function.node:
            body += self._node(node, scope, types)
        body += (f"output {_use(name, scope)}" for name in function.output)
        yield f"function {function.domain}::{_overloaded(function.name, function.overload)}:"
        yield from (_INDENT + line for line in body)

    def _node(
        self, node: onnx.NodeProto, scope: _Scope, types: dict[str, onnx.TypeProto]
    ) -> Iterator[str]:
        arguments = [_use(name, scope) for name in node.input]
        nested: list[str] = []
        for attribute in _by_name(node.attribute):
            if graphs := [attribute.g] if attribute.HasField("g") else attribute.graphs:
                nested += (line for g in graphs for line in self._graph(attribute.name, g, scope))
            else:
                arguments.append(f"{attribute.name}={self._attribute(attribute)}")
        results = [
            self._declare(name, "v", scope)
            + (f": {self._type(types[name])}" if self._inner_types and name in types else "")
            for name in node.output
        ]
        operator = _overloaded(operator_of(node), node.overload)
        line = f"{', '.join(results)} = {operator}({', '.join(arguments)})"
        labels = annotations(node)
        yield f"{line}  # {json.dumps(labels, sort_keys=True)}" if labels else line
        yield from (_INDENT + inner for inner in nested)

    def _declare(self, name: str, letter: str, scope: _Scope) -> str:
        if name:
            scope[name] = self._new_name(name, letter)
        return _use(name, scope)

    def _new_name(self, name: str, letter: str) -> str:
        return name if self._own_names else f"{letter}{next(self._counters[letter])}"

    def _attribute(self, attribute: AttributeProto) -> str:
        if attribute.ref_attr_name:
            return f"@{attribute.ref_attr_name}"
        value = onnx.helper.get_attribute_value(attribute)
        return _list(map(self._item, value)) if isinstance(value, list) else self._item(value)

    def _item(self, value: Any) -> str:
        if isinstance(value, TensorProto):
            return _tensor(value)
        if isinstance(value, onnx.SparseTensorProto):
            return _sparse(value)
        if isinstance(value, onnx.TypeProto):
            return self._type(value)
        return _scalar(np.float32(value) if isinstance(value, float) else value)

    def _type(self, declared: onnx.TypeProto) -> str:
        kind = declared.WhichOneof("value")
        if kind is None:
            return "?"
        inner, title = getattr(declared, kind), kind.removesuffix("_type")
        if kind in ("sequence_type", "optional_type"):
            return f"{title}({self._type(inner.elem_type)})"
        if kind == "map_type":
            return f"map({_element(inner.key_type)}, {self._type(inner.value_type)})"
        if kind == "opaque_type":
            return f"opaque({inner.domain}::{inner.name})"
        shape = _list(map(self._size, inner.shape.dim)) if inner.HasField("shape") else "[...]"
        layout = "sparse " if kind == "sparse_tensor_type" else ""
        return layout + _element(inner.elem_type) + shape

    def _size(self, axis: onnx.TensorShapeProto.Dimension) -> str:
        if axis.HasField("dim_value"):
            return str(axis.dim_value)
        if not axis.dim_param:
            return "?"
        if (formula := _formula(axis.dim_param)) is None:
            return self._size_name(axis.dim_param)
        called = {call.func for call in ast.walk(formula) if isinstance(call, ast.Call)}
        symbols = (n for n in ast.walk(formula) if isinstance(n, ast.Name) and n not in called)
        for symbol in sorted(symbols, key=lambda symbol: symbol.col_offset):
            symbol.id = self._size_name(symbol.id)
        return ast.unparse(formula)

    def _size_name(self, name: str) -> str:
        if name not in self._sizes:
            self._sizes[name] = self._new_name(name, "n")
        return self._sizes[name]


def _formula(size: str) -> ast.expr | None:
    """Dynamo declares a derived size by its formula, as `2*s77`. Anything else is one name."""
    try:
        parsed = ast.parse(size, mode="eval").body
    except (SyntaxError, ValueError):
        return None
    is_path = any(isinstance(part, ast.Attribute) for part in ast.walk(parsed))
    return parsed if isinstance(parsed, ast.BinOp | ast.Call) and not is_path else None


def _in_order_of_use(weights: dict[str, str], graph: onnx.GraphProto) -> list[str]:
    used = [name for node in graph.node for name in values_read(node)]
    used += (value.name for value in graph.output)
    ordered = dict.fromkeys([*used, *sorted(weights, key=weights.__getitem__)])
    return [name for name in ordered if name in weights]


def _use(name: str, scope: _Scope) -> str:
    return scope.get(name, "undefined") if name else "_"


def _tensor(tensor: TensorProto) -> str:
    """Its values if they are few, else their digest."""
    form = _element(tensor.data_type) + _list(map(str, tensor.dims))
    if uses_external_data(tensor):
        return f"{form} (external)"
    values = numpy_helper.to_array(tensor)
    if values.size <= _MOST_VALUES_SHOWN:
        return f"{form} {{{', '.join(map(_scalar, values.flat))}}}"
    is_text = tensor.data_type == TensorProto.STRING
    content = ascii(values.tolist()).encode() if is_text else values.tobytes()
    return f"{form} sha256:{hashlib.sha256(content).hexdigest()[:16]}"


def _sparse(tensor: onnx.SparseTensorProto) -> str:
    shape = _list(map(str, tensor.dims))
    return f"sparse{shape} {_tensor(tensor.values)} at {_tensor(tensor.indices)}"


def _scalar(value: Any) -> str:
    """A float as the shortest text that gives it back, whatever NumPy's print options."""
    if isinstance(value, bytes | str):
        text = value.decode(errors="surrogateescape") if isinstance(value, bytes) else value
        return json.dumps(text)
    if isinstance(value, np.complexfloating):
        return f"({_scalar(value.real)}, {_scalar(value.imag)})"
    if isinstance(value, np.floating):
        return repr(float(np.format_float_scientific(value, unique=True)))
    return repr(value.item() if isinstance(value, np.generic) else value)


def _element(data_type: int) -> str:
    return str(TensorProto.DataType.Name(data_type)).lower()


def _opsets(imports: Iterable[onnx.OperatorSetIdProto]) -> str:
    versions = sorted({(opset.domain or "ai.onnx", opset.version) for opset in imports})
    return "opsets " + ", ".join(f"{domain} {version}" for domain, version in versions)


def _overloaded(name: str, overload: str) -> str:
    return f"{name}:{overload}" if overload else name


def _by_name(attributes: Sequence[AttributeProto]) -> list[AttributeProto]:
    return sorted(attributes, key=lambda attribute: attribute.name)


def _list(items: Iterable[str]) -> str:
    return f"[{', '.join(items)}]"
