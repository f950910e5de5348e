"""Runtimes that compute float32 graphs in float16: right ones, and ones with a wrong kernel."""

import copy
from functools import partial

import numpy as np
import onnx
import onnx.reference
from onnx import TensorProto, helper, numpy_helper

import onnxconform as oc
from onnxconform.graph.editing import set_nodes
from onnxconform.graph.reading import subgraphs
from onnxconform.graph.storage import StoredModel

onnxruntime = oc.OnnxRuntime()


def rounded(value):
    if isinstance(value, list):
        return list(map(rounded, value))
    if getattr(value, "dtype", None) != np.float32:
        return value
    with np.errstate(over="ignore"):
        return value.astype(np.float16).astype(np.float32)


def _after_each_float(graph, typed, following):
    """Add the nodes `following(node, result, name)`. `typed` is the graph with inferred types."""
    declared = (*typed.value_info, *typed.output)
    floats = {x.name for x in declared if x.type.tensor_type.elem_type == TensorProto.FLOAT}
    edited = []
    for node, twin in zip(graph.node, typed.node, strict=True):
        for body, typed_body in zip(subgraphs(node), subgraphs(twin), strict=True):
            _after_each_float(body, typed_body, following)
            for output in (x for x in body.output if x.type.HasField("tensor_type")):
                output.type.tensor_type.ClearField("shape")
        edited.append(node)
        for n, name in enumerate(node.output):
            result = f"{name}/{len(graph.node)}"
            if name in floats and (added := following(node, result, name)):
                node.output[n] = result
                edited += added
    set_nodes(graph, edited)


def _edited(model, following):
    model = copy.deepcopy(model)
    _after_each_float(model.graph, onnx.shape_inference.infer_shapes(model).graph, following)
    return model


def _there_and_back(node, result, name):
    half = f"{result}/half"
    casts = (result, half, TensorProto.FLOAT16), (half, name, TensorProto.FLOAT)
    return [helper.make_node("Cast", [x], [y], to=to) for x, y, to in casts]


def in_float32(request, model=None):
    model = request.model if model is None else model
    path = StoredModel.of(model, request.path.parent).path
    return onnxruntime(oc.BackendRequest(model, path, request.providers, optimize=False))


def _with_rounded_ends(run):
    return lambda feeds: rounded(list(run({name: rounded(x) for name, x in feeds.items()})))


def between_nodes(request, model=None):
    """onnxruntime, with the inputs, the weights and each node's results rounded."""
    model = _edited(request.model if model is None else model, _there_and_back)
    for weight in model.graph.initializer:
        values = rounded(numpy_helper.to_array(weight))
        weight.CopyFrom(numpy_helper.from_array(values, weight.name))
    return _with_rounded_ends(in_float32(request, model))


def at_the_ends(request):
    """All is fused: only the inputs and the outputs are rounded."""
    return _with_rounded_ends(in_float32(request))


def in_numpy(request):
    """`onnx.reference` on real float16 arrays, so that its kernels round inside as well."""

    def narrowed(x):
        return x.astype(np.float16) if getattr(x, "dtype", None) == np.float32 else x

    model = onnx.load(request.path)
    evaluator = onnx.reference.ReferenceEvaluator(model)
    for node in evaluator.rt_nodes_:
        node.run = lambda *xs, run=node.run, **more: run(*map(narrowed, xs), **more)
    is_float32 = [x.type.tensor_type.elem_type == TensorProto.FLOAT for x in model.graph.output]

    def run(feeds):
        with np.errstate(all="ignore"):
            pairs = zip(map(np.asarray, evaluator.run(None, feeds)), is_float32, strict=True)
            return [narrowed(y).astype(np.float32) if widens else y for y, widens in pairs]

    return run


def _scaled(factor, model):
    """The kernel of the last operator that computes floats from the inputs."""
    typed = onnx.shape_inference.infer_shapes(model).graph
    declared = (*typed.value_info, *typed.output)
    floats = {x.name for x in declared if x.type.tensor_type.elem_type == TensorProto.FLOAT}
    nodes = (node for node in model.graph.node if floats.intersection(node.output))
    kernels = [node.op_type for node in nodes if not node.op_type.startswith("Constant")]

    def following(node, result, name):
        value = numpy_helper.from_array(np.array(factor, np.float32))
        constant = helper.make_node("Constant", [], [f"{result}/factor"], value=value)
        product = helper.make_node("Mul", [result, *constant.output], [name])
        return [constant, product] if node.op_type in kernels[-1:] else []

    return _edited(model, following)


def _with_attributes(change, model):
    model = copy.deepcopy(model)
    for node in model.graph.node:
        for attribute in node.attribute:
            change(attribute)
    return model


def _other_axis(attribute):
    if attribute.name == "axis":
        attribute.i = 0 if attribute.i else -1


def _other_setting(attribute):
    if attribute.type == attribute.FLOAT:
        attribute.f *= 2
    elif attribute.name in ("count_include_pad", "align_corners", "largest", "reverse", "upper"):
        attribute.i ^= 1
    elif attribute.name == "coordinate_transformation_mode":
        attribute.s = b"half_pixel" if attribute.s == b"asymmetric" else b"asymmetric"


FAULTS = {
    "negated": partial(_scaled, -1),
    "5% off": partial(_scaled, 1.05),
    "2% off": partial(_scaled, 1.02),
    "zeros": partial(_scaled, 0),
    "wrong axis": partial(_with_attributes, _other_axis),
    "wrong attribute": partial(_with_attributes, _other_setting),
}


def with_fault(fault, runtime=between_nodes):
    return lambda request: runtime(request, FAULTS[fault](request.model))


RIGHT = (between_nodes, at_the_ends, in_numpy)
