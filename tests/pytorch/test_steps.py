"""`steps` and `feedback`."""

import functools
import re

import numpy as np
import onnx
import pytest
import torch
from broken import append_node, scale_initializer
from onnx import numpy_helper
from onnx_files import exported, parsed
from torch import nn

import onnxconform as oc
from onnxconform.cli import main

check = functools.partial(oc.check, exporter="torchscript", probe=False)


class Integrator(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(3))

    def forward(self, x, state):
        state = state * self.gain + x
        return state.sum(), state


def slightly_off(model):
    """Within the tolerance at each step, but not over many."""
    return scale_initializer(model, (3,), np.float32(1.0003))


def carry_state(inputs, out):
    return {"state": out[1]}


def integrated(steps, feedback=carry_state, **options):
    args = torch.zeros(3), torch.ones(3)
    return check(Integrator(), args, steps=steps, feedback=feedback, **options)


def failed_step(result):
    return int(re.search(r"this was step (\d+) ", result.message)[1])


def test_a_recurrent_cell_passes_each_step(exporter):
    def feedback(inputs, out):
        return {"hx": out, "input": inputs["input"].roll(1, 1)}

    args = torch.randn(2, 3), (torch.zeros(2, 4), torch.zeros(2, 4))
    result = check(nn.LSTMCell(3, 4), args, steps=12, feedback=feedback, exporter=exporter)
    assert (result.verdict, result.notes, result.coverage.inputs) == ("pass", (), 12)


def test_drift_adds_up_and_is_blamed_on_its_cause():
    assert integrated(3, passes=[slightly_off]).ok
    result = integrated(20, passes=[slightly_off])
    assert (result.verdict, result.blame, failed_step(result)) == ("mismatch", "optimizer", 4)
    assert "right, so the error has built up over the steps" in result.evidence[-1]


def written_into_a_buffer(inputs, out):
    buffer = torch.zeros(3)
    buffer[:] = out[1]
    return {"state": buffer}


@pytest.mark.parametrize(
    "feedback",
    [
        lambda inputs, out: {"state": out[1].detach().clone()},
        lambda inputs, out: {"state": torch.cat([out[1][:1], out[1][1:]]) * 1},
        lambda inputs, out: {"state": inputs["state"].copy_(out[1])},
        lambda inputs, out: {"state": out[1] + 1e-9 * torch.randn_like(out[1])},
        written_into_a_buffer,
    ],
)
def test_state_is_followed_through_what_feedback_computes(feedback):
    assert integrated(20, feedback).notes == ()
    assert failed_step(integrated(20, feedback, passes=[slightly_off])) == 4


def test_state_that_leaves_torch_is_eagers_and_says_so():
    result = integrated(20, lambda _, out: {"state": torch.from_numpy(out[1].numpy() * 1)})
    assert result.ok
    assert "feedback computes outside torch" in result.notes[0]


@pytest.mark.parametrize("isolate", [False, True])
def test_feedback_is_called_once_a_step_so_it_may_draw_chunks(isolate):
    chunks = iter(list(torch.randn(5, 3)))

    def feedback(inputs, out):
        return {"x": next(chunks), "state": out[1].tanh()}

    assert integrated(6, feedback, isolate=isolate).coverage.inputs == 6


def test_random_inputs_differ_from_step_to_step_and_not_between_the_sides():
    drawn = []

    def feedback(inputs, out):
        drawn.append(torch.randn(3))
        return {"x": drawn[-1], "state": out[1]}

    assert integrated(5, feedback).ok
    assert len({float(x[0]) for x in drawn}) == 4


def test_rounding_that_a_chaotic_loop_magnifies_is_no_fault():
    def chaotic(x):
        return 3.9 * x.sin().asin() * (1 - x)

    result = check(chaotic, torch.rand(64) * 0.8 + 0.1, steps=40, feedback=lambda _, x: {"x": x})
    assert result.ok, str(result)
    assert result.coverage.rounded > 5


def test_where_rounding_picks_another_token_both_go_on_with_eagers():
    table = nn.Embedding.from_pretrained(
        torch.tensor([[0, 1, 0.9999], [0, 1, 0.9999], [9, 0, 0.0]])
    )

    def favour_the_last(model):
        return scale_initializer(model, (3, 3), np.float32([1, 1, 1.0002]))

    def greedy(inputs, out):
        return {"input": out.argmax(-1)}

    result = check(table, torch.tensor([0]), steps=4, feedback=greedy, passes=[favour_the_last])
    assert result.ok
    assert result.notes == (
        "rounding made the sides choose other tokens, and both went on with eager's "
        "(first for step 2 from the example)",
    )


def test_sampling_draws_the_same_token_on_both_sides():
    def sample(inputs, out):
        return {"input": torch.multinomial(out.softmax(-1), 1)[0]}

    assert check(nn.Embedding(9, 9), torch.tensor([0]), steps=9, feedback=sample).notes == ()


def grows(cache):
    return torch.cat([cache, cache[-1:] + 1]) * (2 if cache.shape[0] > 4 else 1)


def test_the_bundle_replays_the_step_that_failed(tmp_path, capsys):
    result = check(
        grows,
        torch.ones(2),
        dynamic_axes={"cache": [0]},
        steps=9,
        feedback=lambda _, out: {"cache": out},
        artifacts=tmp_path,
    )
    assert (result.blame, failed_step(result)) == ("exporter", 4)
    assert result.evidence[-1] == "this step alone, on eager's state: wrong"
    stored = onnx.load_tensor(result.bundle / "test_data_set_0" / "input_0.pb")
    assert numpy_helper.to_array(stored).tolist() == [1, 1, 2, 3, 4]
    assert main(["replay", str(result.bundle)]) == 1
    assert result.message.splitlines()[1] in capsys.readouterr().out


def test_the_bundle_of_a_drift_holds_the_drifted_state(tmp_path):
    result = integrated(20, passes=[slightly_off], artifacts=tmp_path)
    assert main(["replay", str(result.bundle)]) == 1


def test_a_failure_at_once_names_the_first_step():
    result = integrated(5, passes=[lambda model: append_node(model, "Neg")])
    assert failed_step(result) == 1
    assert "itself passed" not in result.message


def test_state_kept_in_the_model_is_carried_by_eager_alone():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.calls = 0

        def forward(self, x):
            self.calls += 1
            return x * (1 if self.calls < 30 else 2)

    assert check(Counting(), torch.ones(2), steps=29).ok
    result = check(Counting(), torch.ones(2), steps=40)
    assert (result.blame, failed_step(result)) == ("exporter", 30)
    assert "pass that state in as an input" in result.advice[0]


def test_each_further_input_starts_steps_of_its_own():
    further = [(torch.zeros(3), torch.zeros(3)), (torch.zeros(3), torch.full((3,), 5.0))]
    assert integrated(4, test_with_inputs=further).coverage.inputs == 12
    result = integrated(9, test_with_inputs=further, passes=[slightly_off])
    assert "step 4 from test_with_inputs[1]" in result.message
    assert "2 of 3 inputs failed" in result.message


def test_accuracy_is_pooled_over_the_steps():
    def at_least(sqnr_db, steps):
        return integrated(steps, passes=[slightly_off], accept=oc.Accuracy(sqnr_db=sqnr_db))

    assert at_least(50, steps=5).ok
    result = at_least(50, steps=40)
    assert result.blame == "optimizer"
    assert "the worst was step 40 from the example" in result.message


def test_steps_of_a_file_against_its_model():
    args = torch.zeros(3), torch.ones(3)
    file = exported(Integrator(), args)
    verify = functools.partial(oc.verify, model=Integrator(), args=args, feedback=carry_state)
    assert verify(file, steps=20).ok
    assert failed_step(verify(slightly_off(file), steps=20)) == 4


@pytest.mark.parametrize("key", ["new", 0])
def test_steps_of_one_file_against_another(key):
    def with_gain(gain):
        graph = "g (float[3] state) => (float[3] new) { new = Mul(state, gain) }"
        return parsed(graph, gain=np.float32([gain] * 3))

    def compared(gain):
        inputs = {"state": np.ones(3, np.float32)}
        options = {"steps": 9, "feedback": lambda _, out: {"state": out[key]}, "probe": False}
        return oc.compare(with_gain(1), with_gain(gain), inputs, **options)

    assert compared(1).coverage.inputs == 9
    assert failed_step(compared(1.0003)) == 4


def test_a_test_case_has_a_data_set_for_each_step(tmp_path):
    args, chunks = (torch.ones(3), torch.ones(3)), iter(torch.randn(2, 3))
    options = {"steps": 3, "feedback": lambda _, out: {"x": next(chunks), "state": out[1]}}
    oc.export_testcase(Integrator(), args, tmp_path / "case", exporter="torchscript", **options)
    assert len(list(tmp_path.glob("case/test_data_set_*"))) == 3
    assert main(["replay", str(tmp_path / "case")]) == 0


def late(changes):
    return lambda inputs, out: changes() if out[0] > 6 else {"x": torch.ones(3), "state": out[1]}


@pytest.mark.parametrize(
    ("feedback", "message"),
    [
        (late(lambda: 1 / 0), "feedback raises after step 3 from the example: ZeroDivisionError"),
        (late(lambda: {"stat": 1}), "after step 3 .*unknown argument 'stat'; did you mean 'state'"),
        (late(dict), "gave {} after step 3 from the example, which names no argument"),
        (late(lambda: None), "gave None after step 3 .*the keys x, state"),
        (late(lambda: {"x": torch.ones(3).int()}), "x is a 1-d torch.int32 tensor in step 4"),
        (late(lambda: {"x": torch.ones(1)}), "step 4 from the example does not fit.*dynamic_axes"),
        (late(lambda: {"x": torch.ones(2)}), "the model itself raises on step 4"),
    ],
)
def test_bad_feedback_names_the_step(feedback, message):
    with pytest.raises(oc.UsageError, match=message):
        integrated(9, feedback)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": 0}, "steps must be a whole number above 0"),
        ({"steps": 2.0}, "steps must be a whole number above 0"),
        ({"feedback": carry_state}, "say how many with steps"),
        ({"steps": 2, "feedback": {"state": 1}}, "feedback must be a function"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(oc.UsageError, match=message):
        check(torch.neg, torch.ones(2), **options)
