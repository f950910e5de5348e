"""Passes that plant one fault in a right graph, and backends that return what they are told."""

import numpy as np
from broken import append_node
from onnx import numpy_helper

import onnxconform as oc
from onnxconform.backends.onnxruntime import load


def traced(model, args, **options):
    return oc.check(model, args, exporter="torchscript", **options)


def assert_passes(result):
    assert result.ok, str(result)


def assert_mismatch(result, *words):
    assert result.verdict == "mismatch", str(result)
    assert all(word in str(result) for word in words), str(result)


def then(operator, value):
    """That operator follows the first output."""

    def append(model):
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(value), "operand"))
        return append_node(model, operator, "operand")

    return append


def without(operator, keeping=0):
    """Each such node gives way to one of its inputs."""

    def remove(model):
        for node in (node for node in model.graph.node if node.op_type == operator):
            node.op_type, node.input[:] = "Identity", [node.input[keeping]]
            node.ClearField("attribute")
        return model

    return remove


def with_constant(old, new):
    def replace(model):
        tensors = [a.t for node in model.graph.node for a in node.attribute if a.HasField("t")]
        [tensor] = (t for t in tensors if np.array_equal(numpy_helper.to_array(t), old))
        values = numpy_helper.to_array(tensor)
        tensor.CopyFrom(numpy_helper.from_array(np.full_like(values, new), tensor.name))
        return model

    return replace


def changing(change):
    """onnxruntime, with `change(*outputs)` in place of its outputs."""

    def backend(request):
        run = load(request)

        def changed(feeds):
            outputs = change(*map(np.array, run(feeds)))
            return list(outputs) if isinstance(outputs, tuple) else [outputs]

        return changed

    return backend


def shifted(array, index, by):
    array[index] += by
    return array
