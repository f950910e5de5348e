"""What a call changes in the model or in its inputs, which a graph cannot keep."""

import torch
from torch import nn, randn

import onnxconform as oc


class Streaming(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(2, 2, 3)

    def forward(self, x, tail):
        joined = torch.cat([tail, x], -1)
        return self.conv(joined), joined[..., -2:]


class StreamingWithItsOwnTail(Streaming):
    def __init__(self):
        super().__init__()
        self.register_buffer("tail", torch.zeros(1, 2, 2))

    def forward(self, x):
        y, tail = super().forward(x, self.tail)
        self.tail.copy_(tail)
        return y


def test_a_buffer_that_the_second_call_reads_is_caught():
    model = nn.Sequential(nn.Tanh(), StreamingWithItsOwnTail(), nn.Conv1d(2, 3, 1))
    result = oc.check(model, randn(1, 2, 6), exporter="dynamo")
    assert (result.verdict, result.blame) == ("mismatch", "exporter"), str(result)
    assert "in submodule 1 (" in result.location, str(result)


def test_state_that_goes_in_and_out_passes():
    result = oc.check(Streaming(), (randn(1, 2, 6), torch.zeros(1, 2, 2)), exporter="dynamo")
    assert (result.verdict, result.notes) == ("pass", ()), str(result)


def test_a_cache_that_changes_no_output_passes():
    class Cached(nn.Module):
        ramp = None

        def forward(self, x):
            if self.ramp is None:
                self.ramp = torch.arange(4.0)
            return x + self.ramp

    result = oc.check(Cached(), randn(2, 4), exporter="torchscript")
    assert (result.verdict, result.notes) == ("pass", ()), str(result)


def test_a_write_to_an_input_that_is_not_returned_is_a_note():
    def model(x, totals):
        totals.add_(x)
        return x * totals

    result = oc.check(model, (randn(4), randn(4)), exporter="torchscript")
    assert result.ok, str(result)
    assert any("writes" in note and "totals" in note for note in result.notes), str(result)


def test_new_totals_that_are_returned_pass():
    def model(x, totals):
        totals = totals + x
        return x * totals, totals

    result = oc.check(model, (randn(4), randn(4)), exporter="torchscript")
    assert (result.verdict, result.notes) == ("pass", ()), str(result)
