"""Plain torch models that the suite exports. They know nothing of the harness."""

from .convolutional import ResidualCnn, UpsamplingNetwork
from .recurrent import FlatStateLstm, PackedRnn, WordLanguageModel, make_rnn
from .transformers import CachedDecoder, TextEncoder

__all__ = [
    "CachedDecoder",
    "FlatStateLstm",
    "PackedRnn",
    "ResidualCnn",
    "TextEncoder",
    "UpsamplingNetwork",
    "WordLanguageModel",
    "make_rnn",
]
