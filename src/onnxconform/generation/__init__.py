"""Decoding with a transformers model, as checks of the graphs that take its place."""
