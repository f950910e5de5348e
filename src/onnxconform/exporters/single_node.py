"""A stand-in for an exporter, by which a single ONNX node goes through the harness."""

from __future__ import annotations

import onnx

from onnxconform.exporters.interface import Exporter, ExportRequest
from onnxconform.graph.single_node import declared_like, model_of
from onnxconform.pytorch.arrays import to_numpy


class SingleNode(Exporter):
    """Its export options are an `operator`, its `attributes`, and `constants` as last inputs."""

    name = "node"

    def __call__(self, request: ExportRequest) -> onnx.ModelProto:
        options = request.export_options
        constants = options["constants"]
        fed = dict(zip(request.input_names, map(to_numpy, request.args), strict=True))
        values = fed | constants
        node = onnx.helper.make_node(
            options["operator"], list(values), request.output_names or (), **options["attributes"]
        )
        model = model_of(node, values, request.opset_version, constants)
        if request.keep_initializers_as_inputs:
            model.graph.input.extend(declared_like(name, x) for name, x in constants.items())
        return model
