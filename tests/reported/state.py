"""Exports that lose what a model carries from one call to the next."""

import torch
from torch import nn

from . import Pair


def hidden_state_in_an_attribute():
    """A kept hidden state restarts at each call: https://github.com/microsoft/onnxruntime/issues/11085"""

    class Wrong(nn.Module):
        def __init__(self, gru):
            super().__init__()
            self.gru, self.hidden = gru, None

        def forward(self, frame):
            output, hidden = self.gru(frame, self.hidden)
            self.hidden = hidden.detach()  # The fault.
            return output

    class Twin(nn.Module):
        def __init__(self, gru):
            super().__init__()
            self.gru = gru

        def forward(self, frame, hidden):
            return self.gru(frame, hidden)

    gru, frame = nn.GRU(3, 4), torch.randn(1, 1, 3)
    twin_args = (frame, torch.zeros(1, 1, 4))
    return Pair(Wrong(gru), Twin(gru), (frame,), (torch.randn(1, 1, 3),), {}, twin_args)


def counter_in_a_buffer():
    """A buffer's increment does not last: https://github.com/pytorch/pytorch/pull/113686"""

    class Wrong(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("step", torch.tensor(0.0))

        def forward(self, x):
            self.step.add_(1)  # The fault.
            return x + self.step.sin()

    def twin(x, step):
        step = step + 1
        return x + step.sin(), step

    x = torch.randn(2, 3)
    return Pair(Wrong(), twin, (x,), (x,), {"exporter": "dynamo"}, (x, torch.tensor(0.0)))


def first_chunk_has_no_cache():
    """The branch for an empty cache is traced: https://github.com/wenet-e2e/wenet/pull/1023"""

    def attend(chunk, keys):
        return (chunk @ keys.transpose(1, 2)).softmax(2) @ keys, keys

    def wrong(chunk, cache):
        keys = torch.cat([cache, chunk], 1) if cache.size(1) > 0 else chunk  # The fault.
        return attend(chunk, keys)

    def twin(chunk, cache):
        return attend(chunk, torch.cat([cache, chunk], 1))

    chunk = torch.randn(1, 3, 4)
    args, witness = (chunk, torch.zeros(1, 0, 4)), (torch.randn(1, 3, 4), chunk)
    return Pair(wrong, twin, args, witness, {"dynamic_axes": {"cache": {1: "past"}}})


def queue_of_samples():
    """A queue kept in the module never advances: https://github.com/pytorch/pytorch/issues/70280"""

    class Wrong(nn.Module):
        def __init__(self):
            super().__init__()
            self.queue = torch.zeros(12)

        def forward(self, samples):
            self.queue = torch.cat([self.queue[4:], samples])  # The fault.
            return self.queue * 0.5

    def twin(samples, queue):
        queue = torch.cat([queue[4:], samples])
        return queue * 0.5, queue

    samples = torch.ones(4)
    return Pair(Wrong(), twin, (samples,), (samples,), {}, (samples, torch.zeros(12)))
