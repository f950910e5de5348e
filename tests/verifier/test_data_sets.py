"""Streams of inputs, and `where`."""

import functools
import gc
import os
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
import tqdm
from broken import keep, segfault
from onnx_files import exported, parsed
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import onnxconform as oc
from onnxconform.cli import main
from onnxconform.core.sample import Sample

check = functools.partial(oc.check, exporter="torchscript", probe=False)
here_and_isolated = pytest.mark.parametrize("isolate", [False, True], ids=["here", "isolated"])


def halves_large_values(x):
    return x / 2 if x.max() > 10 else x + 0


def filled(*values):
    return (torch.full((2,), float(value)) for value in values)


@here_and_isolated
def test_a_data_loader_is_run_to_its_short_last_batch(isolate):
    loader = DataLoader(TensorDataset(torch.randn(11, 3)), batch_size=4, shuffle=True)
    options = {"dynamic_axes": {"input": {0: "batch"}}, "isolate": isolate}
    result = check(nn.Linear(3, 2), torch.randn(2, 3), test_with_inputs=loader, **options)
    assert (result.ok, result.coverage.inputs) == (True, 4)
    assert result.coverage.sizes == {"batch": (2, 3, 4)}


@here_and_isolated
@pytest.mark.parametrize("kind", [iter, list])
def test_all_are_run_and_the_worst_is_shown(isolate, kind, tmp_path, capsys):
    batches = kind(filled(1, 20, 2, 90, 40, 3))
    options = {"isolate": isolate, "artifacts": tmp_path}
    result = check(halves_large_values, torch.ones(2), test_with_inputs=batches, **options)
    assert (result.blame, result.coverage.inputs) == ("exporter", 7)
    assert result.message.splitlines()[-2:] == [
        "the input was test_with_inputs[3]; the example itself passed",
        "3 of 7 inputs failed; this is the worst, and the first was test_with_inputs[1]",
    ]
    assert main(["replay", str(result.bundle)]) == 1
    assert "got 90.0, expected 45.0" in capsys.readouterr().out


def test_a_failed_example_is_not_said_to_have_passed():
    result = check(
        lambda x: x.roll(7, 0), torch.arange(3.0), test_with_inputs=[torch.arange(3.0) * 9]
    )
    assert "test_with_inputs[0]\n2 of 2 inputs failed" in result.message


def test_a_baseline_that_knows_the_first_failure_still_matches(project):
    project.makepyfile(
        test_mine="""
        import torch

        def test_it(conform):
            further = [torch.full((2,), 20.0), torch.full((2,), 90.0)]
            model = lambda x: x / 2 if x.max() > 10 else x + 0
            conform(model, torch.ones(2), test_with_inputs=further, isolate=False)
        """
    )
    project.makefile(
        ".toml",
        known="""
        format = 1
        [[known]]
        cases = ["*"]
        verdict = "mismatch"
        blame = "exporter"
        error = 'inputs\\[0\\]; the example itself passed$'
        reason = "Tracing freezes the branch."
        """,
    )
    result = project.runpytest_inprocess(
        "--onnx-exporter=torchscript", "--onnx-baseline=known.toml"
    )
    result.assert_outcomes(xfailed=1)


def test_a_stream_is_read_once_though_dynamo_confirms_its_failures():
    result = oc.check(torch.neg, torch.ones(2), test_with_inputs=filled(1, 2), passes=[to_abs])
    assert "3 of 3 inputs failed" in result.message


def to_abs(model):
    model.graph.node[0].op_type = "Abs"
    return model


def test_earlier_batches_are_let_go():
    def batches():
        yield from torch.randn(40, 2)
        gc.collect()
        alive.append(sum(type(each) is Sample for each in gc.get_objects()) - before)

    before = sum(type(each) is Sample for each in gc.get_objects())
    alive = []
    accept = oc.Accuracy(cosine=0.9)
    assert check(torch.neg, torch.ones(2), test_with_inputs=batches(), accept=accept).ok
    assert check(torch.neg, torch.ones(2), test_with_inputs=batches(), passes=[to_abs]).message
    assert max(alive) < 10


@here_and_isolated
def test_a_generator_draws_its_own_random_numbers_and_leaves_the_callers(isolate):
    drawn, bar = [], tqdm.trange(3)  # Its thread is none that could draw.

    def batches():
        for _ in bar:
            drawn.append(torch.randn(2))
            yield drawn[-1]

    check(torch.neg, torch.ones(2), test_with_inputs=batches(), isolate=isolate)
    assert torch.equal(torch.stack(drawn), torch.stack([torch.randn(2) for _ in range(3)]))


def test_batches_by_name_need_not_repeat_fixed_arguments():
    def model(x, scale):
        return x * scale

    batches = ({"x": x} for x in filled(1, 2))
    assert check(model, torch.ones(2), {"scale": 3}, test_with_inputs=batches).coverage.inputs == 3


def test_the_time_limit_is_for_each_batch_and_spares_the_loader():
    def slowly():
        for batch in filled(1, 2):
            time.sleep(1.6)
            yield batch

    check(torch.neg, torch.ones(2), isolate=True)  # So that the worker has done its imports.
    assert check(torch.neg, torch.ones(2), test_with_inputs=slowly(), timeout=3).ok


def test_a_crash_keeps_its_verdict_though_the_iterator_cannot_be_read_again():
    def dies_on_two(request):
        return lambda feeds: [-x if x[0] != 2 else segfault() for x in feeds.values()]

    options = {"backend": dies_on_two, "isolate": True, "passes": [keep]}
    result = check(torch.neg, torch.ones(2), test_with_inputs=filled(1, 2), **options)
    assert (result.verdict, result.blame) == ("crash", "runtime")
    assert "on test_with_inputs[1]" in result.message
    assert "has to read it a second time" in result.notes[0]


def failing_loader():
    yield torch.ones(2)
    raise OSError("disk gone")


@here_and_isolated
@pytest.mark.parametrize(
    ("batches", "message"),
    [
        (lambda: iter(()), "test_with_inputs is empty"),
        (failing_loader, r"reading test_with_inputs\[1\] raises OSError: disk gone"),
        (lambda: iter([torch.ones(2), (torch.ones(2), 1)]), r"inputs\[1\] has 2 arguments"),
        (lambda: iter([{"y": torch.ones(2)}]), r"test_with_inputs\[0\] has y; the example has"),
        (lambda: iter([torch.ones(3)]), r"test_with_inputs\[0\] does not fit"),
        (lambda: iter([np.ones(2)]), r"x is a NumPy array in test_with_inputs\[0\]"),
        (lambda: torch.ones(4, 2), "another iterable of inputs, not a Tensor"),
        (lambda: 5, "another iterable of inputs, not a int"),
    ],
)
def test_bad_data_names_the_batch(batches, message, isolate):
    with pytest.raises(oc.UsageError, match=message):
        check(lambda x: -x, torch.ones(2), test_with_inputs=batches(), isolate=isolate)


def test_an_empty_list_stands_for_no_further_inputs():
    assert check(torch.neg, torch.ones(2), test_with_inputs=[]).ok


@here_and_isolated
def test_files_take_streams_too(isolate):
    file = exported(nn.ReLU(), torch.ones(2), input_names=["x"])
    options = {"probe": False, "isolate": isolate}
    verified = oc.verify(file, torch.abs, torch.ones(2), test_with_inputs=filled(2, -3), **options)
    assert "test_with_inputs[1]; the example itself passed\n1 of 3" in verified.message
    other = parsed("g (float[2] x) => (float[2] y) { y = Abs(x) }")
    compared = oc.compare(file, other, ({"x": x.numpy()} for x in filled(1, 2, -3)), **options)
    assert "inputs[2]; the example itself passed\n1 of 3" in compared.message


def test_a_builders_generator_serves_each_target(tmp_path, capsys):
    (tmp_path / "streamed.py").write_text(
        "import torch\n"
        "def build():\n"
        "    batches = (torch.randn(2) for _ in range(3))\n"
        "    return dict(model=torch.neg, args=torch.ones(2), test_with_inputs=batches)\n"
    )
    builder = f"{tmp_path / 'streamed.py'}:build"
    assert main(["check", builder, "--exporter=torchscript", "--opset=17,18"]) == 0


SHOWS_PROGRESS = """
import numpy as np, onnx, onnxconform as oc
model = onnx.parser.parse_model(
    '<ir_version: 8, opset_import: ["": 17]> g (float[2] x) => (float[2] y) { y = Abs(x) }'
)
assert oc.compare(model, model, ({"x": np.ones(2, "f")} for _ in range(25))).ok
"""


@pytest.mark.skipif(sys.platform == "win32", reason="it needs a pseudo-terminal")
def test_progress_is_shown_on_a_terminal_and_nowhere_else():
    command, (ours, theirs) = [sys.executable, "-c", SHOWS_PROGRESS], os.openpty()
    subprocess.run(command, stderr=theirs, env=os.environ | {"TERM": "xterm"}, check=True)
    os.close(theirs)
    assert b"25/?" in os.read(ours, 1 << 16)
    os.close(ours)
    assert subprocess.run(command, capture_output=True, check=True).stderr == b""


def padded(x, mask):
    hidden = (x * mask[..., None]).relu()
    return x.relu(), hidden.sum(1)


def wrong_below_zero(model):
    [first, *_] = (node for node in model.graph.node if model.graph.output[0].name in node.output)
    first.op_type = "Abs"
    return model


def with_negatives_at(position, **options):
    x, mask = torch.ones(2, 3, 4), torch.tensor([[1, 1, 1], [1, 1, 0]])
    x[position] = -1
    options = {"where": lambda inputs: inputs["mask"], "passes": [wrong_below_zero]} | options
    return check(padded, (x, mask), **options)


def test_only_the_positions_in_the_mask_count():
    result = with_negatives_at((1, 2))
    assert (result.ok, result.metrics[0].max_abs, result.coverage.worst_error) == (True, 0, 0)
    assert not with_negatives_at((1, 2), where=None).ok
    assert "worst at [1, 1, 0]" in with_negatives_at((1, 1)).message


def test_an_output_with_other_leading_axes_counts_whole():
    def negate_the_sum(model):
        [node] = (node for node in model.graph.node if node.op_type == "ReduceSum")
        node.op_type = "ReduceMax"
        return model

    assert with_negatives_at((1, 2), passes=[negate_the_sum]).message.startswith("out[1]: 8 of 8")


def test_a_bundle_keeps_the_mask(tmp_path, capsys):
    result = with_negatives_at((1, slice(1, 3)), artifacts=tmp_path)
    assert main(["replay", str(result.bundle)]) == 1
    assert "out[0]: 4 of 24 values differ" in capsys.readouterr().out


def test_probes_are_masked_too():
    options = {"passes": [to_abs], "probe": True, "where": lambda inputs: inputs["x"] >= 0}
    result = check(lambda x: x.relu(), torch.ones(5), **options)
    assert result.ok
    assert result.coverage.inputs > 3


def test_a_probe_that_the_mask_does_not_fit_is_dropped_with_a_note():
    options = {"probe": "shapes", "dynamic_axes": {"x": [0]}, "where": lambda _: np.ones(5)}
    result = check(lambda x: -x, torch.ones(5), **options)
    assert result.ok
    assert result.notes[0].startswith("a probe without a mask was dropped")


@pytest.mark.parametrize(
    ("where", "message"),
    [
        (lambda _: torch.ones(3, 2), r"shape \(3, 2\) for the example, .*out\[0\] \(2, 3, 4\)"),
        (lambda inputs: inputs["masc"], "where raises on the example: KeyError"),
        (lambda _: None, "where gave None for the example, and not a mask"),
        (lambda inputs: inputs["mask"] * 0, "nothing was compared"),
        (torch.ones(2, 3), "where must be a function"),
    ],
)
def test_bad_masks(where, message):
    with pytest.raises(oc.UsageError, match=message):
        with_negatives_at((1, 2), where=where, passes=[])
