"""What turns a module into ONNX: the interface, and the two exporters of PyTorch."""
