"""Exporters, passes and backends that are broken on purpose, each in one way."""

import faulthandler
import time

import onnx
import onnx.reference
import onnx.reference.op_run
from onnx import TensorProto, helper, numpy_helper

import onnxconform as oc

sound = oc.TorchScriptExporter()


def append_node(model, operator, *inputs, **attributes):
    """Put a node after the first output, whose shape is then left undeclared."""
    output = model.graph.output[0]
    node = helper.make_node(operator, [output.name, *inputs], ["appended"], **attributes)
    model.graph.node.append(node)
    output.name = "appended"
    return model


def wrong_opset(request):
    return sound(request.replace(opset_version=request.opset_version - 1))


def wrong_dtype(request):
    model = append_node(sound(request), "Cast", to=TensorProto.DOUBLE)
    model.graph.output[0].type.tensor_type.elem_type = TensorProto.DOUBLE
    return model


def dropped_output(request):
    model = sound(request)
    del model.graph.output[-1]
    return model


def scalar_for_tensor(request):
    model = append_node(sound(request), "ReduceMax", keepdims=0)
    del model.graph.output[0].type.tensor_type.shape.dim[:]
    return model


def frozen_axis(request):
    return sound(request.replace(dynamic_axes=None))


def swapped_inputs(request):
    return sound(request.replace(input_names=request.input_names[::-1]))


def other_input_names(request):
    return sound(request.replace(input_names=[f"my_{name}" for name in request.input_names]))


def other_output_names(request):
    return sound(request.replace(output_names=None))


def other_initializer_style(request):
    flipped = not request.keep_initializers_as_inputs
    return sound(request.replace(keep_initializers_as_inputs=flipped))


def dangling_input(request):
    return append_node(sound(request), "Add", "nowhere")


def declines(request):
    raise oc.Unsupported("no models on Fridays")


def raises(request):
    raise KeyError("lost")


def returns_nothing(request):
    sound(request)


def segfault(*_):
    faulthandler._sigsegv()  # On Windows, ctypes would turn a wild read into an exception.


def hang(*_):
    time.sleep(3600)


def negate(model):
    return append_node(model, "Neg")


def keep(model):
    return model


def scale_initializer(model, shape, factor, nth=0):
    tensor = [t for t in model.graph.initializer if tuple(t.dims) == shape][nth]
    tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor) * factor, tensor.name))
    return model


def backend_with_sigmoid_for_tanh(request):
    model = onnx.load(request.path)
    for node in model.graph.node:
        if node.op_type == "Tanh":
            node.op_type = "Sigmoid"
    evaluator = onnx.reference.ReferenceEvaluator(model)
    return lambda feeds: evaluator.run(None, feeds)


def add_identity(model):
    return append_node(model, "Identity")


def _backend_with_div(divide):
    def load(request):
        class Div(onnx.reference.op_run.OpRun):
            op_domain = ""

            def _run(self, a, b):
                return (divide(a, b),)

        evaluator = onnx.reference.ReferenceEvaluator(request.model, new_ops=[Div])
        return lambda feeds: evaluator.run(None, feeds)

    return load


backend_that_raises_on_div = _backend_with_div(lambda a, b: raises(None))
backend_with_12345_for_div = _backend_with_div(lambda a, b: a * 0 + b * 0 + 12345)
