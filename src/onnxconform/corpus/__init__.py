"""The suite as stored ONNX test data, for a runtime or a pass that is tested without torch."""
