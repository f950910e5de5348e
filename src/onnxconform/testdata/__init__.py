"""Folders of ONNX test data, on which bundles, corpora and `export_testcase` all build."""
