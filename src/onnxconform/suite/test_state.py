"""State over several steps: buffers, caches and recurrent state.

The runtime is fed the state that it has computed itself, so an error that is too small to see in
one step adds up.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn, randn, tensor, zeros
from torch.nn import functional as F

from onnxconform.model_defs import CachedDecoder
from onnxconform.suite.support import Conform, Function, each, min_opset, since, trained

Arguments = dict[str, Any]
STEPS = 12


def next_chunk(inputs: Arguments, out: tuple[Tensor, Any]) -> Arguments:
    return {"x": torch.randn_like(inputs["x"]), "state": out[1]}


def next_position(inputs: Arguments, out: tuple[Tensor, Any]) -> Arguments:
    return next_chunk(inputs, out) | {"position": inputs["position"] + 1}


def by_index(cache: Tensor, position: Tensor, x: Tensor) -> Tensor:
    cache = cache.clone()
    cache[:, position] = x
    return cache


class Recurrent(nn.Module):
    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, x: Tensor, state: Any) -> Any:
        out = self.layer(x, state)
        return (out, out) if isinstance(self.layer, nn.RNNCellBase) else out


class StreamingConvolution(nn.Module):
    """Keeps the last frames, so that each chunk goes on where the one before it ended."""

    def __init__(self, dilation: int) -> None:
        super().__init__()
        self.convolution = nn.Conv1d(3, 2, kernel_size=3, dilation=dilation)
        self.context = 2 * dilation

    def forward(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        frames = torch.cat([state, x], -1)
        return self.convolution(frames), frames[..., -self.context :]


class WithBuffer(nn.Module):
    buffer: Tensor

    def __init__(self, use: Function) -> None:
        super().__init__()
        self.register_buffer("buffer", randn(2, 3))
        self.use = use

    def forward(self, x: Tensor) -> Any:
        return self.use(self.buffer, x)


class TestState:
    @each("kind", rnn=nn.RNNCell, gru=nn.GRUCell, lstm=nn.LSTMCell)
    def test_cell_over_steps(self, conform: Conform, kind: Function) -> None:
        state = (randn(2, 4), randn(2, 4)) if kind is nn.LSTMCell else randn(2, 4)
        conform(Recurrent(kind(3, 4)), (randn(2, 3), state), steps=STEPS, feedback=next_chunk)

    @each("kind", rnn=nn.RNN, gru=nn.GRU, lstm=nn.LSTM)
    def test_recurrent_layers_in_chunks(self, conform: Conform, kind: Function) -> None:
        state = (randn(2, 3, 4), randn(2, 3, 4)) if kind is nn.LSTM else randn(2, 3, 4)
        model = Recurrent(kind(5, 4, num_layers=2))
        conform(model, (randn(6, 3, 5), state), steps=STEPS, feedback=next_chunk)

    @each("dilation", plain=1, context_longer_than_a_chunk=3)
    def test_streaming_convolution(self, conform: Conform, dilation: int) -> None:
        args = randn(1, 3, 4), zeros(1, 3, 2 * dilation)
        conform(StreamingConvolution(dilation), args, steps=STEPS, feedback=next_chunk)

    @each(
        "update",
        moving_average=lambda state, x: 0.999 * state + 0.001 * x,
        interpolation=since(9, lambda state, x: state.lerp(x, 0.01)),
        decaying_peak=lambda state, x: torch.max(0.9 * state, x.abs()),
        # A rewrite that takes a factor near 1 for 1 is wrong only after many steps.
        slow_decay=lambda state, x: state * 0.999992,
        slow_growth=lambda state, x: state + x.abs() * 1e-4,
    )
    def test_running_statistic(self, conform: Conform, update: Function) -> None:
        def model(x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
            state = update(state, x)
            return x - state, state

        conform(model, (randn(2, 3), torch.ones(2, 3)), steps=200, feedback=next_chunk)

    def test_state_updated_in_place(self, conform: Conform) -> None:
        def model(x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
            before = state * 1
            return before, state.mul_(0.5).add_(x)

        conform(model, (randn(2, 3), randn(2, 3)), steps=STEPS, feedback=next_chunk)

    def test_two_states_that_change_places(self, conform: Conform) -> None:
        def model(x: Tensor, state: tuple[Tensor, Tensor]) -> Any:
            older, newer = state
            y = x + 0.5 * newer - 0.25 * older
            return y, (newer, y)

        args = randn(3), (randn(3), randn(3))
        conform(model, args, steps=STEPS, feedback=next_chunk)

    @min_opset(9)
    def test_linear_attention_state(self, conform: Conform) -> None:
        def model(x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
            query, key, value = F.elu(x[0]) + 1, x[1].sigmoid(), x[2]
            state = 0.95 * state + key[..., None] * value[..., None, :]
            return (query[..., None] * state).sum(-2), state

        conform(model, (randn(3, 2, 4), zeros(2, 4, 4)), steps=STEPS, feedback=next_chunk)

    @each("kept", everything=None, sliding_window=-5)
    def test_growing_cache(self, conform: Conform, kept: int | None) -> None:
        def model(x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
            state = torch.cat([state, x], 1)[:, kept:]
            return (x @ state.transpose(1, 2)).softmax(-1) @ state, state

        args, axes = (randn(2, 1, 4), randn(2, 2, 4)), {"state": {1: "seen"}}
        conform(model, args, dynamic_axes=axes, steps=STEPS, feedback=next_chunk)

    @min_opset(11)
    @each(
        "write",
        by_index=by_index,
        index_copy=lambda cache, position, x: cache.index_copy(1, position, x),
        scatter=lambda cache, position, x: cache.scatter(1, position.expand_as(x), x),
        by_mask=lambda cache, position, x: x.where((torch.arange(5) == position)[:, None], cache),
    )
    def test_ring_buffer(self, conform: Conform, write: Function) -> None:
        def model(x: Tensor, state: Tensor, position: Tensor) -> tuple[Tensor, Tensor]:
            state = write(state, position % 5, x)
            return state.sum(1), state

        args = randn(2, 1, 3), zeros(2, 5, 3), tensor([0])
        conform(model, args, steps=STEPS, feedback=next_position)

    @min_opset(11)
    def test_shift_register(self, conform: Conform) -> None:
        def model(x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
            state = state.roll(-1, -1)
            state[:, -1] = x
            return state @ torch.arange(4.0), state

        conform(model, (randn(3), zeros(3, 4)), steps=STEPS, feedback=next_chunk)

    @min_opset(10)
    def test_state_reset_by_a_counter(self, conform: Conform) -> None:
        def model(x: Tensor, state: Tensor, position: Tensor) -> tuple[Tensor, Tensor]:
            state = torch.where(position % 5 == 0, x, state + x)
            return state / (position % 5 + 1).float(), state

        conform(model, (randn(3), zeros(3), tensor(1)), steps=STEPS, feedback=next_position)

    @min_opset(9)
    def test_greedy_decoding_with_a_cache(self, conform: Conform) -> None:
        def greedy(inputs: Arguments, out: tuple[Tensor, Any]) -> Arguments:
            return {"tokens": out[0][:, -1:].argmax(-1), "cache": out[1]}

        model = trained(CachedDecoder(vocabulary=11, width=12, heads=3, layers=1))
        args = torch.randint(11, (2, 4)), [(randn(2, 3, 5, 4), randn(2, 3, 5, 4))]
        conform(
            model,
            args,
            input_names=["tokens", "keys", "values"],
            dynamic_axes={"tokens": {1: "new"}, "keys": {2: "seen"}, "values": {2: "seen"}},
            steps=STEPS,
            feedback=greedy,
        )

    @each(
        "use",
        read=lambda buffer, x: x + buffer,
        written_and_not_read=lambda buffer, x: (buffer.add_(x), x * 2)[1],
        overwritten_before_it_is_read=since(9, lambda buffer, x: buffer.copy_(x).relu()),
        cleared_before_it_is_read=since(9, lambda buffer, x: buffer.zero_().add_(x).tanh()),
        updated_in_a_copy=lambda buffer, x: buffer.clone().mul_(2).add_(x),
    )
    def test_buffer_that_carries_nothing_over(self, conform: Conform, use: Function) -> None:
        conform(WithBuffer(use), randn(2, 3), steps=4, feedback=lambda *_: {"x": randn(2, 3)})

    def test_batch_norm_keeps_its_statistics(self, conform: Conform) -> None:
        model = trained(nn.BatchNorm1d(3))
        conform(model, randn(4, 3), steps=4, feedback=lambda _, out: {"input": out + 1})
