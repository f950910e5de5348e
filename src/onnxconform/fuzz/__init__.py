"""`onnxconform fuzz`: random programs, shrunk to one finding for each cause."""
