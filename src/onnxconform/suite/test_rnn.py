"""Recurrent layers. Sequences are short, since dynamo traces each step."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from onnxconform.model_defs import FlatStateLstm, PackedRnn, WordLanguageModel, make_rnn
from onnxconform.suite.support import Conform, each, min_opset

STEPS, FEATURES, HIDDEN = 3, 5, 6
each_cell = each("cell", tanh="tanh", relu="relu", lstm="lstm", gru="gru")


def sequences(batch: int, steps: int = STEPS) -> Tensor:
    return torch.randn(steps, batch, FEATURES)


def initial_state(rnn: nn.RNNBase, batch: int) -> Any:
    shape = (rnn.num_layers * (1 + rnn.bidirectional), batch, rnn.hidden_size)
    if isinstance(rnn, nn.LSTM):
        return torch.randn(shape), torch.randn(shape)
    return torch.randn(shape)


def check_two_batch_sizes(conform: Conform, rnn: nn.RNNBase, *, packed: bool, state: bool) -> None:
    """One export must serve both."""

    def arguments(lengths: list[int]) -> list[Any]:
        x = sequences(len(lengths))
        args = [x.transpose(0, 1).contiguous() if rnn.batch_first else x]
        args += [torch.tensor(lengths)] if packed else []
        return [*args, initial_state(rnn, len(lengths))] if state else args

    batch_axes = {"x": 0 if rnn.batch_first else 1} | ({"lengths": 0} if packed else {})
    if state:
        batch_axes |= {"h": 1, "c": 1} if isinstance(rnn, nn.LSTM) else {"h": 1}
    conform(
        PackedRnn(rnn) if packed else rnn,
        arguments([STEPS, 2, 2, 1]),
        input_names=list(batch_axes),
        dynamic_axes={name: {axis: "batch"} for name, axis in batch_axes.items()},
        test_with_inputs=[arguments([STEPS, 1])],
    )


class TestRNN:
    @each("dropout", dropout=0.2, no_dropout=0.0)
    @each("layout", padded="padded", packed="packed", packed_batch_first="packed_batch_first")
    @each("state", with_state=True, no_state=False)
    @each("bidirectional", forward=False, bidirectional=True)
    @each("layers", one_layer=1, three_layers=3)
    @each_cell
    def test_rnn_matrix(
        self,
        conform: Conform,
        cell: str,
        layers: int,
        bidirectional: bool,
        state: bool,
        layout: str,
        dropout: float,
    ) -> None:
        with warnings.catch_warnings(action="ignore"):  # torch objects to dropout with one layer.
            rnn = make_rnn(
                cell,
                FEATURES,
                HIDDEN,
                num_layers=layers,
                bidirectional=bidirectional,
                dropout=dropout,
                batch_first=layout == "packed_batch_first",
            )
        check_two_batch_sizes(conform, rnn, packed=layout != "padded", state=state)

    @each_cell
    def test_batch_first(self, conform: Conform, cell: str) -> None:
        rnn = make_rnn(cell, FEATURES, HIDDEN, batch_first=True)
        check_two_batch_sizes(conform, rnn, packed=False, state=True)

    @each_cell
    def test_packed_shorter_than_its_padding(self, conform: Conform, cell: str) -> None:
        model = PackedRnn(make_rnn(cell, FEATURES, HIDDEN))
        conform(model, (sequences(2, steps=4), torch.tensor([3, 1])))

    @each_cell
    def test_default_state(self, conform: Conform, cell: str) -> None:
        conform(make_rnn(cell, FEATURES, HIDDEN), sequences(2))

    @each_cell
    def test_without_bias(self, conform: Conform, cell: str) -> None:
        rnn = make_rnn(cell, FEATURES, HIDDEN, bias=False)
        conform(rnn, (sequences(2), initial_state(rnn, 2)))

    @each_cell
    def test_unbatched_sequence(self, conform: Conform, cell: str) -> None:
        conform(make_rnn(cell, FEATURES, HIDDEN), torch.randn(STEPS, FEATURES))

    @each_cell
    def test_dynamic_sequence_length(self, conform: Conform, cell: str) -> None:
        rnn = make_rnn(cell, FEATURES, HIDDEN)
        conform(rnn, sequences(2), input_names=["x"], dynamic_axes={"x": {0: "steps"}})

    @each("library", torch="torch", numpy="numpy")
    @each("dynamic", fixed_batch=False, dynamic_batch=True)
    @min_opset(9)
    def test_state_built_in_forward(self, conform: Conform, library: str, dynamic: bool) -> None:
        """Exported at batch size 1, which broadcasts and so hides a state of the wrong size."""
        lstm = nn.LSTM(FEATURES, HIDDEN)

        def model(x: Tensor) -> Any:
            shape = (1, x.shape[1], HIDDEN)
            if library == "numpy":
                state = torch.from_numpy(np.ones(shape, dtype=np.float32))
            else:
                state = torch.ones(shape)
            return lstm(x, (state, state * 2))

        conform(model, sequences(1), dynamic_axes={"x": {1: "batch"}} if dynamic else None)

    def test_lstm_projection(self, conform: Conform) -> None:
        conform(nn.LSTM(FEATURES, HIDDEN, proj_size=4), sequences(2))

    def test_lstm_with_flat_state(self, conform: Conform) -> None:
        model = FlatStateLstm(FEATURES, HIDDEN, bidirectional=True)
        conform(model, (sequences(2), initial_state(model.lstm, 2)))

    def test_lstm_on_empty_batch(self, conform: Conform) -> None:
        conform(
            nn.LSTM(FEATURES, HIDDEN),
            sequences(2),
            input_names=["x"],
            dynamic_axes={"x": {1: "batch"}},
            test_with_inputs=[sequences(0)],
        )

    @each("state", with_state=True, no_state=False)
    @each_cell
    def test_cell_module(self, conform: Conform, cell: str, state: bool) -> None:
        module: nn.Module
        hidden: Any = torch.randn(2, HIDDEN)
        if cell == "lstm":
            module, hidden = nn.LSTMCell(FEATURES, HIDDEN), (hidden, torch.randn(2, HIDDEN))
        elif cell == "gru":
            module = nn.GRUCell(FEATURES, HIDDEN)
        else:
            module = nn.RNNCell(FEATURES, HIDDEN, nonlinearity=cell)
        conform(module, (torch.randn(2, FEATURES), hidden if state else None))

    @each("tied", untied=False, tied=True)
    @each_cell
    def test_word_language_model(self, conform: Conform, cell: str, tied: bool) -> None:
        model = WordLanguageModel(cell, vocabulary=11, width=HIDDEN, tied=tied)
        conform(model, (torch.randint(11, (STEPS, 2)), initial_state(model.rnn, 2)))
