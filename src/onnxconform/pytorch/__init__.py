"""The PyTorch side of a check: flattening, copying and running a model."""
