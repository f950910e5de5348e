"""ONNX's own cases of single nodes, which the installed onnx generates. They need no torch."""
