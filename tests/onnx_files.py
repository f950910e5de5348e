"""ONNX models as users have them: exported without onnxconform, or written out as text."""

import copy
import io
import warnings

import numpy as np
import onnx
import torch
from onnx import numpy_helper


def exported(model, args, **options):
    stream = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model.eval(), args, stream, dynamo=False, **options)
    return onnx.load_from_string(stream.getvalue())


def parsed(graph, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {graph}')
    model.graph.initializer.extend(numpy_helper.from_array(x, n) for n, x in weights.items())
    return model


def anonymous(model):
    """With no trace of where its nodes and inner values came from."""
    model = copy.deepcopy(model)
    public = {value.name for value in (*model.graph.input, *model.graph.output)}
    names = {name: name for name in ("", *public)}

    def renamed(name):
        return names.setdefault(name, f"v{len(names)}")

    for weight in model.graph.initializer:
        weight.name = renamed(weight.name)
    for number, node in enumerate(model.graph.node):
        node.name, node.doc_string = f"n{number}", ""
        node.input[:], node.output[:] = list(map(renamed, node.input)), map(renamed, node.output)
        del node.metadata_props[:]
    del model.graph.value_info[:]
    return model


def with_changed_weight(model, weight, change=lambda values: values * 1.05):
    """An anonymous copy, and the node that reads what was this parameter, as a location has it."""
    model, wanted = anonymous(model), weight.detach().numpy()
    for tensor in model.graph.initializer:
        values = numpy_helper.to_array(tensor)
        if np.array_equal(values, wanted) or np.array_equal(values, wanted.T):
            changed = change(values.copy()).astype(values.dtype)
            tensor.CopyFrom(numpy_helper.from_array(changed, tensor.name))
            [reader] = (node for node in model.graph.node if tensor.name in node.input)
            return model, f"{reader.name} ({reader.op_type})"
    raise LookupError("the graph does not have that weight")
