"""What a check is made of, and how an ONNX model is held to its reference."""
