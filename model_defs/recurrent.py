"""Models around a recurrent layer."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

State = Tensor | tuple[Tensor, Tensor]


def make_rnn(cell: str, input_size: int, hidden_size: int, **options: Any) -> nn.RNNBase:
    """A recurrent layer whose `cell` is `tanh`, `relu` (both Elman), `lstm` or `gru`."""
    if cell in ("tanh", "relu"):
        return nn.RNN(input_size, hidden_size, nonlinearity=cell, **options)
    if cell == "lstm":
        return nn.LSTM(input_size, hidden_size, **options)
    if cell == "gru":
        return nn.GRU(input_size, hidden_size, **options)
    raise ValueError(f"unknown cell {cell!r}; choose from tanh, relu, lstm, gru")


class PackedRnn(nn.Module):
    """Runs a recurrent layer on padded sequences of different lengths, longest first."""

    def __init__(self, rnn: nn.RNNBase) -> None:
        super().__init__()
        self.rnn = rnn

    def forward(
        self, x: Tensor, lengths: Tensor, state: State | None = None
    ) -> tuple[Tensor, State]:
        packed = pack_padded_sequence(x, lengths, batch_first=self.rnn.batch_first)
        output, final_state = self.rnn(packed, state)
        padded, _ = pad_packed_sequence(output, batch_first=self.rnn.batch_first)
        return padded, final_state


class FlatStateLstm(nn.Module):
    """An LSTM that returns its output, hidden state and cell state side by side."""

    def __init__(self, input_size: int, hidden_size: int, **options: Any) -> None:
        super().__init__()
        self.lstm = nn.LSTM(input_size, hidden_size, **options)

    def forward(
        self, x: Tensor, state: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        output, (hidden, cell) = self.lstm(x, state)
        return output, hidden, cell


class WordLanguageModel(nn.Module):
    """Scores the next word at each place of a (sequence, batch) tensor of word ids."""

    def __init__(
        self, cell: str, vocabulary: int, width: int, layers: int = 2, *, tied: bool = False
    ) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        self.dropout = nn.Dropout(0.5)
        self.rnn = make_rnn(cell, width, width, num_layers=layers)
        self.decoder = nn.Linear(width, vocabulary)
        if tied:
            self.decoder.weight = self.embedding.weight

    def forward(self, words: Tensor, state: State) -> tuple[Tensor, State]:
        output, state = self.rnn(self.dropout(self.embedding(words)), state)
        return torch.log_softmax(self.decoder(self.dropout(output)), dim=-1), state
