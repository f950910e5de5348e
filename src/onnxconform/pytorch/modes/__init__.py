"""Torch's function and dispatch modes, each of which watches or alters an eager run in one way."""
