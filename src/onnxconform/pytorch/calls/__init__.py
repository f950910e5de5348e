"""The arguments and results of a call, as nested structures and as flat lists of tensors."""
