"""What a pass says it has tried, and what it says it has not."""

import re

import pytest
import torch
from broken import append_node
from torch import nn, randn, tensor
from torch.export import Dim

import onnxconform as oc
from onnxconform.backends.reference import load


def traced(model, args, **options):
    return oc.check(model, args, exporter="torchscript", **options)


def test_it_counts_the_inputs_and_sizes_that_the_backend_was_given():
    seen = []

    def backend(request):
        run = load(request)
        return lambda feeds: (seen.append(feeds["x"].shape), run(feeds))[1]

    shapes = ({0: Dim("batch", max=300)},)
    coverage = traced(lambda x: x * 2, randn(4, 3), dynamic_shapes=shapes, backend=backend).coverage
    assert coverage.inputs == len(seen)
    assert coverage.sizes == {"batch": tuple(sorted({rows for rows, _ in seen}))}
    assert (min(coverage.sizes["batch"]), max(coverage.sizes["batch"])) == (1, 300)


def test_a_pass_prints_one_line_of_it_with_the_worst_error():
    result = traced(nn.Linear(64, 8), randn(4, 64), dynamic_axes={"input": {0: "batch"}})
    line = r"coverage: \d+ inputs compared, batch 1 to 1025; worst error \d\S*"
    assert re.fullmatch(rf"pass\n{line}.*", str(result))
    assert 0 < result.coverage.worst_error < 1e-3


def test_without_probes_it_is_the_callers_own_inputs():
    result = traced(torch.relu, randn(3), test_with_inputs=[randn(3)], probe=False)
    assert str(result) == "pass\ncoverage: 2 inputs compared; worst error 0"


def test_it_comes_back_from_an_isolated_check():
    here, there = (traced(torch.relu, tensor([1.0, -1]), isolate=each) for each in (False, True))
    assert here.coverage == there.coverage
    assert there.coverage.inputs > 1


def out_of_reach(x):
    if x.sin().sum() > 100:
        return x * 2
    return x + 1


def test_a_decision_that_no_input_changes_is_named_with_its_line():
    result = traced(out_of_reach, randn(3))
    line = out_of_reach.__code__.co_firstlineno + 1
    assert result.coverage.untested == (f"{__file__}:{line} (`if x.sin().sum() > 100:`)",)
    assert result.notes == (f"no input changed the decision at {result.coverage.untested[0]}",)
    assert "1 decision untested" in str(result)


@pytest.mark.parametrize(
    "model",
    [
        lambda x: x * 2 if float(x.sin().max()) > 100 else x + 1,
        lambda x: x * (2 if int(x.sin().max() * 50) == 77 else 3),
        lambda x: x * 2 if x.sin().max().item() * 2 > 100 else x + 1,
        lambda x: x * 2 if x.sin().detach().numpy().min() < -5 else x + 1,
        lambda x: x * 2 if max(x.sin().tolist()) > 5 else x + 1,
    ],
    ids=["float", "int", "item", "numpy", "tolist"],
)
def test_so_is_one_on_a_number_that_has_varied_but_never_enough(model):
    [untested] = traced(model, randn(3)).coverage.untested
    assert untested.startswith(f"{__file__}:{model.__code__.co_firstlineno} ")


def test_a_number_that_is_only_logged_or_asserted_on_is_not():
    def model(x):
        log = f"{float(x.mean())} {x.tolist()}"
        assert float(x.sin().max()) <= 1, log
        return x * 2

    assert traced(model, randn(3)).notes == ()


def test_nor_is_one_that_the_graph_computes_too():
    assert oc.run_model_test(lambda x: x * x.max().item(), randn(3), exporter="dynamo").notes == ()


def test_the_callers_own_input_may_be_the_one_that_tests_it():
    def harmless(x):
        return x + 1 if x.sum() > 0 else 1 + x

    assert traced(harmless, torch.ones(3), probe=False).coverage.untested
    assert not traced(harmless, torch.ones(3), probe=False, test_with_inputs=[-torch.ones(3)]).notes


def guarded(x):
    assert x.sigmoid().max() <= 1
    if x.tanh().min() < -2:
        raise ValueError("impossible")
    return x * 2


def deciding_on_weights():
    layer = nn.Linear(3, 3)
    return lambda x: layer(x) if layer.weight.abs().sum() > 0 else x


@pytest.mark.parametrize(
    "build",
    [
        lambda: guarded,
        deciding_on_weights,
        lambda: lambda x: x * 2 if torch.ones_like(x).all() else x,
        lambda: lambda x: x * 2 if (x[:0] > 0).all() else x,
        lambda: lambda x: x * 2 if x.shape[0] == 3 else x,
    ],
    ids=["guards", "weights", "only its shape", "none of its values", "a static size"],
)
def test_guards_and_decisions_that_do_not_depend_on_the_inputs_get_no_note(build):
    assert traced(build(), randn(3)).notes == ()


def test_a_condition_that_is_tested_twice_is_one_decision():
    def model(x):
        if (x > 0).all():
            return x + 1
        return x * 2 if (x[:3] > 0).all() else 1 + x

    assert traced(model, tensor([1.0, -1, 2])).notes == ()


def another_threshold(x):
    if (x.sin() > 0.5).any():
        return x + 1
    return x * 2 if (x.sin() > 1.5).any() else 1 + x


def written_in_between(x):
    y = x.sin()
    if (y > 0.5).any():
        return x + 1
    y -= 1
    return x * 2 if (y > 0.5).any() else 1 + x


@pytest.mark.parametrize("model", [another_threshold, written_in_between])
def test_a_condition_that_only_looks_like_an_earlier_one_keeps_its_note(model):
    [untested] = traced(model, tensor([0.1, -1, 0.2])).coverage.untested
    assert "return x * 2 if" in untested


def test_a_branch_that_the_graph_keeps_gets_none_either():
    def model(x):
        return torch.cond(x.mean() > 50, torch.sin, torch.cos, (x,))

    assert oc.run_model_test(model, randn(3)).notes == ()


def test_an_input_that_the_graph_lacks_is_noted_if_eager_reads_it():
    def model(x, gain, unused):
        return x * (2 if gain.sin() < 5 else 3)

    notes = traced(model, (randn(3), tensor(1.0), randn(2))).notes
    assert "eager reads the input 'gain', but the graph has no such input" in notes
    assert "unused" not in "".join(note for note in notes if "decision" not in note)


def test_a_model_that_cannot_be_watched_is_still_probed_and_says_so():
    def model(x):
        if torch.overrides.has_torch_function((x,)):
            raise TypeError("only plain tensors")
        return x + 1 if x.sum() > 0 else x - 1

    result = traced(model, torch.ones(3))
    assert result.verdict == "mismatch"
    assert "decisions could not be followed" in result.notes[0]


def test_verify_is_guided_too_and_names_the_decision():
    def model(x):
        if x.max() > 5000:
            x = x.clamp(max=5000)
        return x + 1

    file = traced(model, randn(3), probe=False).model
    result = oc.verify(file, model, randn(3))
    assert (result.verdict, result.blame) == ("mismatch", "exporter")
    assert "(`if x.max() > 5000:`) from False to True" in result.message


def test_a_test_of_a_size_is_named_by_its_own_line():
    def model(x):
        length = len(x)
        x = x + 1
        if length * 3 > 100:
            x = x * 2
        return x

    assert "(`if length * 3 > 100:`)" in traced(model, randn(3), dynamic_axes={"x": [0]}).message


def test_a_failure_says_how_far_the_check_got():
    negate = lambda model: append_node(model, "Neg")  # noqa: E731
    assert traced(torch.exp, randn(3), passes=[negate]).coverage.inputs == 1


def test_labels_whose_range_is_mostly_invalid_are_still_varied():
    args = randn(6, 4), tensor([2, -100, 3, -100, 1, 0])
    assert traced(lambda x, y: nn.functional.cross_entropy(x, y), args).notes == ()
