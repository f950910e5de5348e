"""Every operator for which PyTorch ships sample inputs. It runs only with `--onnx-sweep`."""
