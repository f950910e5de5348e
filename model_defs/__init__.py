"""Plain torch models that the suite exports. They know nothing of the harness."""

from .recurrent import FlatStateLstm, PackedRnn, WordLanguageModel, make_rnn

__all__ = ["FlatStateLstm", "PackedRnn", "WordLanguageModel", "make_rnn"]
