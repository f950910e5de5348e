"""A probe may take only so much memory, and running out excuses only a graph that has cause to."""

import sys

import numpy as np
import pytest
import torch
from onnx_files import parsed
from planted import assert_mismatch, assert_passes, changing, traced
from torch import tensor

import onnxconform as oc
from onnxconform.core.limits import resident_bytes

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux bounds it")

# Like a voice whose `scale` multiplies the length of its audio, but steeply: 2 asks for 8 GB.
SPEAKING = """g (float[1] scale) => (float y) {
    power = Pow(scale, steepness) samples = Clip(power, one, most) length = Cast<to=7>(samples)
    audio = Expand(scale, length) waves = Sin(audio) y = ReduceMax<keepdims=0>(waves) }"""


@pytest.mark.parametrize("isolate", [False, True])
def test_a_probe_that_needs_far_more_memory_than_the_example_is_dropped(isolate):
    import resource

    stored = {"steepness": 8, "one": 1, "most": 4e9}
    voice = parsed(SPEAKING, **{name: np.float32(x) for name, x in stored.items()})
    limit = resource.getrlimit(resource.RLIMIT_DATA)
    result = oc.compare(voice, voice, np.float32([1]), isolate=isolate)
    assert_passes(result)
    assert result.coverage.dropped
    assert "far more memory than the example (" in result.notes[0]
    assert resource.getrlimit(resource.RLIMIT_DATA) == limit


def test_so_is_one_in_eager():
    def model(x):
        return torch.ones(1).repeat_interleave((x.abs().max() ** 8).clamp(1, 4e9).long()).sum() + x

    result = oc.verify(
        parsed("g (float[1] x) => (float[1] y) { y = Add(x, one) }", one=np.float32(1)),
        model,
        tensor([1.0]),
        values={"x": (1, 100)},
        probe=lambda rng: tensor([100.0]),
    )
    assert (result.ok, result.coverage.dropped) == (True, 4)
    assert "far more memory" in str(result)


RELU = "g (float[n] x) => (float[n] y) { y = Relu(x) }"
# Right at a size of 4. Each element more or less asks for four terabytes.
GREEDY = """g (float[n] x) => (float[n] y) {
    size = Shape(x) more = Sub(size, four) other = Abs(more) length = Mul(other, many)
    zeros = ConstantOfShape(length) zero = ReduceSum<keepdims=0>(zeros)
    positive = Relu(x) y = Add(positive, zero) }"""


def greedy_compared(**options):
    greedy = parsed(GREEDY, four=np.int64([4]), many=np.int64([1 << 40]))
    return oc.compare(parsed(RELU), greedy, np.float32([1, -2, 3, 4]), **options)


@pytest.mark.parametrize("isolate", [False, True])
def test_a_graph_that_runs_out_at_a_nearby_size_fails(isolate):
    result = greedy_compared(isolate=isolate)
    assert (result.verdict, "allocate memory" in result.message) == ("runtime_error", True)


@pytest.mark.parametrize(("size", "passes"), [(3, False), (7, False), (8, True)])
def test_it_may_run_out_on_an_input_twice_the_size(size, passes):
    result = greedy_compared(sizes={"n": (4, 4)}, probe=lambda rng: np.ones(size, np.float32))
    assert result.ok == passes
    assert any("the backend ran out" in note for note in result.notes) == passes


def needing(room):
    def allocate(y):
        np.empty(room(y), np.uint8)  # No page of it is touched.
        return y

    return changing(allocate)


def test_or_where_it_computes_a_size_from_values():
    stored = {"steepness": 8, "one": 1, "most": 4e9}
    voice = parsed(SPEAKING, **{name: np.float32(x) for name, x in stored.items()})
    result = oc.verify(voice, lambda x: x.sin()[0], tensor([1.0]), probe=lambda _: tensor([20.0]))
    assert_passes(result)
    assert "the backend ran out" in str(result)
    assert "every input that the probe function gave was dropped" in result.notes


@pytest.mark.parametrize("on_the_example", [True, False])
def test_a_probe_gets_as_much_room_as_the_example_needs(on_the_example):
    room, x = resident_bytes() + (2 << 30), tensor([1.0, 2, 3])
    backend = needing(lambda y: room if on_the_example or not np.array_equal(y, x) else 0)
    result = traced(torch.relu, x, backend=backend)
    assert result.verdict == ("pass" if on_the_example else "runtime_error")
    assert not result.coverage.dropped


def test_so_a_frozen_branch_is_caught_in_a_large_model_too():
    room = resident_bytes() + (2 << 30)
    options = {"backend": needing(lambda _: room), "diagnose": False}
    assert_mismatch(traced(lambda x: x * 2 if x.max() > 10 else x + 0, torch.ones(3), **options))
