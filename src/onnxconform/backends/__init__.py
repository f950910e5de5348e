"""What runs an ONNX model: the interface, and the backends that are built in."""

import os

# onnxruntime reads this as it starts. Thousands of test models are not usage worth reporting.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
