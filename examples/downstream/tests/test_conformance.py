from onnxconform import suite


class TestStatic(suite.TestConvolution, suite.TestIndexing, suite.TestOrdering):
    exporter = "static"
