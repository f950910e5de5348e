"""The conformance cases, one topic a class. Inherit one of them, or `TestAll`."""

from onnxconform.suite.test_activations import TestActivations
from onnxconform.suite.test_arithmetic import TestArithmetic
from onnxconform.suite.test_attention import TestAttention
from onnxconform.suite.test_calling_conventions import TestCallingConventions
from onnxconform.suite.test_constant_folding import TestConstantFolding
from onnxconform.suite.test_control_flow import TestControlFlow
from onnxconform.suite.test_convolution import TestConvolution
from onnxconform.suite.test_embedding import TestEmbedding
from onnxconform.suite.test_exporter_behavior import TestExporterBehavior
from onnxconform.suite.test_factories import TestFactories
from onnxconform.suite.test_fallthrough import TestFallthrough
from onnxconform.suite.test_indexing import TestIndexing
from onnxconform.suite.test_linear_algebra import TestLinearAlgebra
from onnxconform.suite.test_logic import TestLogic
from onnxconform.suite.test_losses import TestLosses
from onnxconform.suite.test_math import TestMath
from onnxconform.suite.test_models import TestModels
from onnxconform.suite.test_nodes import TestNodes
from onnxconform.suite.test_normalization import TestNormalization
from onnxconform.suite.test_optimizer_traps import TestOptimizerTraps
from onnxconform.suite.test_ordering import TestOrdering
from onnxconform.suite.test_padding import TestPadding
from onnxconform.suite.test_pooling import TestPooling
from onnxconform.suite.test_quantization import TestQuantization
from onnxconform.suite.test_random import TestRandom
from onnxconform.suite.test_reductions import TestReductions
from onnxconform.suite.test_resizing import TestResizing
from onnxconform.suite.test_rnn import TestRNN
from onnxconform.suite.test_shapes import TestShapes
from onnxconform.suite.test_small_graphs import TestSmallGraphs
from onnxconform.suite.test_state import TestState
from onnxconform.suite.test_types import TestTypes

__all__ = [
    "TestActivations",
    "TestAll",
    "TestArithmetic",
    "TestAttention",
    "TestCallingConventions",
    "TestConstantFolding",
    "TestControlFlow",
    "TestConvolution",
    "TestEmbedding",
    "TestExporterBehavior",
    "TestFactories",
    "TestFallthrough",
    "TestIndexing",
    "TestLinearAlgebra",
    "TestLogic",
    "TestLosses",
    "TestMath",
    "TestModels",
    "TestNodes",
    "TestNormalization",
    "TestOptimizerTraps",
    "TestOrdering",
    "TestPadding",
    "TestPooling",
    "TestQuantization",
    "TestRNN",
    "TestRandom",
    "TestReductions",
    "TestResizing",
    "TestShapes",
    "TestSmallGraphs",
    "TestState",
    "TestTypes",
]


class TestAll(
    TestActivations,
    TestArithmetic,
    TestAttention,
    TestCallingConventions,
    TestConstantFolding,
    TestControlFlow,
    TestConvolution,
    TestEmbedding,
    TestExporterBehavior,
    TestFactories,
    TestFallthrough,
    TestIndexing,
    TestLinearAlgebra,
    TestLogic,
    TestLosses,
    TestMath,
    TestModels,
    TestNormalization,
    TestOptimizerTraps,
    TestOrdering,
    TestPadding,
    TestPooling,
    TestQuantization,
    TestRandom,
    TestReductions,
    TestResizing,
    TestRNN,
    TestShapes,
    TestSmallGraphs,
    TestState,
    TestTypes,
):
    """Every case for an exporter, so all but `TestNodes`. No two have a test of the same name."""
