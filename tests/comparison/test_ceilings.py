"""Each allowance, just inside and just outside its limit. `benchmarks/ceilings.py` loosens each."""

import numpy as np
import pytest
import torch
from planted import assert_mismatch, assert_passes, changing, shifted, then, traced
from torch import nn, rand, randn, tensor
from torch.ao import quantization


def judged(model, args, change, **options):
    options = {"probe": False, "diagnose": False} | options
    return traced(model, args, backend=changing(change), **options)


def inside_and_outside(inside, outside):
    return pytest.mark.parametrize(
        ("amount", "passes"), [(inside, True), (outside, False)], ids=["inside", "outside"]
    )


def with_outputs_of_its_own(in_float32, in_float64):
    """No nudge moves a tensor that the model makes itself."""

    def model(x):
        values = in_float64 if x.dtype == torch.float64 else in_float32
        return torch.where(x > 0, tensor(values, dtype=x.dtype), x)

    return model


@inside_and_outside(3.9, 4.1)
def test_a_value_may_be_four_times_as_far_from_float64_as_eagers(amount, passes):
    model = with_outputs_of_its_own([1.01, 2, 3], [1, 2, 3])
    assert (
        judged(model, torch.ones(3), lambda y: np.float32([1 - amount * 0.01, 2, 3])).ok == passes
    )


@inside_and_outside(0.9, 1.1)
def test_eagers_error_elsewhere_counts_up_to_an_ordinary_tolerance(amount, passes):
    model = with_outputs_of_its_own([101, 100, 100, 1], [100, 100, 100, 1])
    assert judged(model, torch.ones(4), lambda y: shifted(y, 3, amount * 0.1)).ok == passes


def cancelling(x):
    """Exact in float32 and in float64, so that only the nudges move the first value."""
    return torch.cat([x[:1] - x[1:2], x[2:]])


CANCELLING = tensor([1000.1, 1000.0, 1.0])
ULP = float(np.spacing(np.float32(1000)))


@inside_and_outside(7.5, 8.5)
def test_a_value_may_be_twice_as_far_off_as_four_units_in_the_last_place_move_it(amount, passes):
    assert judged(cancelling, CANCELLING, lambda y: shifted(y, 0, amount * ULP)).ok == passes


@inside_and_outside(6, 9)
def test_a_function_may_be_off_by_a_few_units_in_the_last_place(amount, passes):
    def model(x):
        return torch.cat([(x[:1].sigmoid() - 0.5) * 1e4 - 2310, x[1:]])

    error = amount * 1e4 * float(np.finfo(np.float32).eps)
    assert judged(model, tensor([1.0, 1]), lambda y: shifted(y, 0, error)).ok == passes


def test_a_fused_multiply_add_may_round_twice():
    args = tensor([-3.31]), tensor([3.31])
    assert_passes(traced(lambda a, b: torch.add(a, b, alpha=1.000005), args))
    assert_mismatch(
        traced(
            lambda a, b: torch.add(a, b, alpha=1.000005), args, passes=[then("Mul", np.float32(2))]
        )
    )


def filtering(x):
    return x[x * 3 > 1]


@inside_and_outside(1, 3)
def test_there_may_be_about_as_many_rows_more_as_rounding_adds(amount, passes):
    x = torch.cat([torch.full([1], 1 / 3), torch.arange(1.0, 9)])

    def with_more_rows(y):
        return np.concatenate([np.full(amount, 1 / 3, np.float32), y[y > 0.5]])

    assert judged(filtering, x, with_more_rows).ok == passes


def test_but_none_that_rounding_cannot_add_or_take_away():
    x = torch.cat([torch.full([1], 1 / 3), torch.arange(1.0, 9)])
    assert not judged(filtering, x, lambda y: np.append(y[y > 0.5], np.float32(0.2))).ok
    assert not judged(filtering, x, lambda y: y[:-1]).ok


@pytest.mark.parametrize(
    ("wrong", "value", "passes"), [(3, 5, True), (4, 5, False), (1, 20, False)]
)
def test_among_values_that_jump_one_in_33_may_be_another_rows(wrong, value, passes):
    def model(x):
        y = torch.cat([x[:100] - 1000, x[100:]])
        return y[y > -50]

    probe = torch.cat([torch.full([100], 1000.01), torch.arange(1.0, 11)])

    def spoiled(y):
        if len(y) == 110 and y[0] > 0:
            y[:100] += 4 * ULP
            y[-wrong:] = value
        return y

    example = torch.cat([torch.full([100], 999.0), torch.arange(1.0, 11)])
    assert judged(model, example, spoiled, probe=lambda rng: probe).ok == passes


def best_three(x):
    return x.topk(3).indices


@pytest.mark.parametrize(
    ("indices", "passes"),
    [([31, 3, 28], True), ([0, 1, 32], False), ([0, 1, -1], False), ([0, 1, 1], False)],
    ids=["tied", "past the end", "negative", "twice"],
)
def test_an_index_may_be_that_of_any_equal_value(indices, passes):
    assert judged(best_three, torch.ones(32), lambda _: np.int64(indices)).ok == passes


@inside_and_outside(1, 0.99)
def test_but_not_of_a_smaller_one_that_lies_among_them(amount, passes):
    x = tensor([1.0] * 5 + [amount] * 22 + [1.0] * 5)
    assert judged(best_three, x, lambda _: np.int64([0, 1, 15])).ok == passes


@inside_and_outside(131, 132)
def test_an_index_that_is_computed_with_stays_among_those_of_the_ties(amount, passes):
    result = judged(
        lambda x: best_three(x) + 100, torch.ones(32), lambda _: np.int64([100, 101, amount])
    )
    assert result.ok == passes


def test_an_index_past_the_end_is_a_mismatch_with_all_probes_too():
    assert_passes(traced(best_three, torch.ones(32)))
    assert_mismatch(traced(best_three, torch.ones(32), passes=[then("Max", np.int64([0, 0, 33]))]))


quantizes = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")


def quantized_layer(ending=lambda y: y):
    x = randn(8, 16)
    model = quantization.QuantWrapper(nn.Linear(16, 8)).eval()
    model.qconfig = quantization.default_qconfig
    observed = quantization.prepare(model)
    observed(x)
    layer = quantization.convert(observed)
    return lambda x: ending(layer(x)), x, layer.module.scale


@quantizes
@pytest.mark.parametrize(
    ("steps", "passes"), [(1, True), (-1, True), (2, False), (0.4, False), (0.95, False)]
)
def test_a_quantized_value_may_be_one_whole_step_off(steps, passes):
    model, x, step = quantized_layer()
    right = model(x).numpy()
    assert judged(model, x, lambda _: shifted(right.copy(), (0, 0), steps * step)).ok == passes


@quantizes
@inside_and_outside(0.9, 1.3)
def test_and_so_may_what_is_computed_from_it(amount, passes):
    model, x, step = quantized_layer(lambda y: y + 0.123)
    right = model(x).numpy()
    assert judged(model, x, lambda _: shifted(right.copy(), (0, 0), amount * step)).ok == passes


@quantizes
@inside_and_outside(31, 32)
def test_but_not_half_of_the_values_to_one_side(amount, passes):
    model, x, step = quantized_layer()
    right = model(x).numpy()
    shift = np.float32(step * (np.arange(64) < amount).reshape(8, 8))
    assert judged(model, x, lambda _: right + shift).ok == passes


@quantizes
@pytest.mark.parametrize("size", [2, 1000])
@pytest.mark.parametrize("shift", [0.4, -1])
def test_a_quantizer_may_not_be_shifted(size, shift):
    def model(x):
        return torch.quantize_per_tensor(x, 0.1, 128, torch.quint8).dequantize()

    assert_passes(traced(model, randn(size)))
    assert_mismatch(traced(model, randn(size), passes=[then("Add", np.float32(shift * 0.1))]))


@quantizes
@inside_and_outside(0.25, 0.25003)
def test_it_may_round_either_way_only_halfway_between_two_steps(amount, passes):
    def model(x):
        return torch.quantize_per_tensor(x, 0.1, 128, torch.quint8).dequantize()

    x = tensor([amount, 1, 2, 3])
    other_way = 0.5 - float(model(x)[0])
    assert judged(model, x, lambda y: np.float32([other_way, 1, 2, 3])).ok == passes


def test_a_tolerance_does_not_hide_what_the_default_finds():
    x, clipped = rand(20) * 0.1, [then("Min", np.float32(0.9))]
    for tolerance in ({}, {"atol": 1e-4, "rtol": 1e-4}, {"atol": 0.01}):
        assert_passes(traced(torch.tanh, x, **tolerance))
        assert_mismatch(traced(torch.tanh, x, passes=clipped, **tolerance))


def off_by(on_the_example, on_huge_values, **tolerance):
    def change(y):
        return y + np.float32(on_huge_values if abs(y).max() > 100 else on_the_example)

    return judged(lambda x: x * 1, tensor([-1.0, 1]), change, probe=True, **tolerance).ok


@inside_and_outside(0.95, 1.05)
def test_an_error_may_grow_with_the_values_as_far_as_the_tolerance_does(amount, passes):
    assert off_by(0.009, amount * 200 * 0.01, atol=0.01, rtol=0) == passes


@inside_and_outside(0.95, 1.05)
def test_but_only_to_ten_times_what_the_example_has(amount, passes):
    assert off_by(1e-4, amount * 200 * 1e-3, atol=0.01, rtol=0) == passes


def test_and_a_tighter_tolerance_never_grows_past_the_default():
    def with_an_error(error):
        def change(y):
            return y + np.float32([5e-6, 0]) + np.float32([0, error * (abs(y[0]) > 100)])

        def model(x):
            return x * tensor([1, 0])

        return judged(model, tensor([-1.0, 1]), change, probe=True, atol=9e-6, rtol=1e-4).ok

    assert (with_an_error(9.5e-6), with_an_error(2e-5)) == (True, False)


@inside_and_outside(0, 2e-6)
def test_a_probe_that_fails_is_dropped_only_if_rounding_could_change_its_branch(amount, passes):
    def model(x):
        return x * 2 if x.sum() > 1 else x * 3

    at_the_edge = tensor([0.3, 0.7 - amount])
    result = traced(model, tensor([2.0, 3]), probe=lambda rng: at_the_edge, diagnose=False)
    assert (result.ok, result.coverage.dropped) == (passes, 4 if passes else 0)


@inside_and_outside(0.9, 1.1)
def test_a_later_input_may_have_the_share_of_rounding_that_an_earlier_one_had(amount, passes):
    """Only the example is inexact, by 0.005 in 100. The later input is twice as large."""

    def model(x):
        return x + (x == 100) * (0.005 if x.dtype == torch.float32 else 0)

    def change(y):
        return shifted(y, 3, 0.01 if y[0] < 150 else amount * 4 * 0.005 * 2)

    first = tensor([100.0, 100, 100, 1])
    assert judged(model, first, change, test_with_inputs=[2 * first]).ok == passes


def in_float16(model, args, change):
    return judged(model, args, change, precision="float16")


@inside_and_outside(0.009, 0.013)
def test_in_float16_a_value_may_be_off_by_that_tolerance(amount, passes):
    x = tensor([1000.1, 0.1, 0.1])
    assert in_float16(torch.relu, x, lambda y: shifted(y, 0, amount * 1000)).ok == passes


@inside_and_outside(0.0045, 0.0055)
def test_and_by_half_the_tolerance_of_an_ordinary_value(amount, passes):
    x = tensor([0.0, 100.1, 100.1])
    assert in_float16(torch.relu, x, lambda y: shifted(y, 0, amount * 100)).ok == passes


@inside_and_outside(1.7, 2.1)
def test_and_half_as_far_again_as_the_runs_in_float16_lie_apart(amount, passes):
    # Its steps are 0.5 here, and 1000.1 is rounded to any of three.
    def model(x):
        return torch.cat([x[:1] - 1000, x[1:]])

    x = tensor([1000.1, 0.1, 0.1])
    assert in_float16(model, x, lambda y: shifted(y, 0, amount * 0.5)).ok == passes


@inside_and_outside(2, 3)
def test_in_float16_a_selection_may_have_twice_as_many_rows_more(amount, passes):
    def more(y):
        return np.pad(y, (0, amount), "edge")

    result = in_float16(lambda x: x[x > 1], tensor([0.9999, 1.5, 2.5]) + 1e-9, more)
    assert (result.verdict != "mismatch") == passes
