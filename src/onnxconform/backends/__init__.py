"""What runs an ONNX model: the interface, and the backends that are built in."""
