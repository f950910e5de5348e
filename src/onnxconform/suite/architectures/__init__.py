"""Architectures from transformers, tiny and random. They run only with `--onnx-architectures`."""
