"""The exporter as onnxconform sees it. Only onnxconform imports this module."""

import onnx

import onnxconform as oc
import static_export


class StaticExporter(oc.TorchScriptExporter):
    """A subclass inherits the known failures of torch's exporter, which leaves only our own."""

    name = "static"
    opsets = (17, 18)
    features = ()

    def __call__(self, request: oc.ExportRequest) -> onnx.ModelProto:
        try:
            return static_export.export(
                request.model,
                request.args,
                kwargs=request.kwargs,
                opset_version=request.opset_version,
                input_names=request.input_names,
                output_names=request.output_names,
                dynamic_axes=request.dynamic_axes,
                keep_initializers_as_inputs=request.keep_initializers_as_inputs,
            )
        except static_export.NotStatic as error:
            raise oc.Unsupported(str(error)) from error
