"""The conformance cases, one topic a class. Inherit one of them, or `TestAll`."""

from onnxconform.suite.test_constant_folding import TestConstantFolding
from onnxconform.suite.test_fallthrough import TestFallthrough
from onnxconform.suite.test_indexing import TestIndexing
from onnxconform.suite.test_rnn import TestRNN

__all__ = ["TestAll", "TestConstantFolding", "TestFallthrough", "TestIndexing", "TestRNN"]


class TestAll(TestRNN, TestConstantFolding, TestIndexing, TestFallthrough):
    """Every case. No two topics have a test of the same name."""
