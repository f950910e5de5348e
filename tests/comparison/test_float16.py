"""`precision="float16"`: right runtimes pass, wrong kernels fail, and each excuse has a ceiling."""

import halves
import numpy as np
import pytest
import torch
from planted import assert_mismatch, assert_passes, changing, shifted, then, traced
from torch import nn, randn, tensor

import onnxconform as oc


def in_float16(model, args, backend=halves.between_nodes, **options):
    return traced(model, args, backend=backend, precision="float16", **options)


def judged(model, args, change, **options):
    return in_float16(model, args, changing(change), probe=False, diagnose=False, **options)


def network():
    return nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.LayerNorm(32), nn.Linear(32, 8))


def looping(x):
    for _ in range(x.size(0)):
        x = (x + 300.0) - 300.0 if bool(x.sum() > 0) else x.neg()
    return x


CLOSE = tensor([[1.0001, 1.0002, 0.5], [0.1, 0.7, 0.2]])
MODELS = {
    "network": lambda: (network(), randn(4, 16)),
    "cancelling": lambda: (lambda x: (x + 100) - 100, randn(50)),
    "overflow": lambda: (torch.exp, tensor([0.3, 2.1, 11.5, 30])),
    "hidden_overflow": lambda: (lambda x: x * (x * x).rsqrt(), tensor([400.0, 3.3, -0.7])),
    "underflow": lambda: (lambda x: (x * x) / 1e-3, tensor([1e-4, 0.3, 1.7])),
    "floor": lambda: (torch.floor, tensor([2.9999, 0.5, -1.00001, 7.3])),
    "comparison": lambda: (lambda x: x > 1, tensor([1.0001, 0.5, 3.0])),
    "argmax": lambda: (lambda x: x.argmax(1), CLOSE),
    "selection": lambda: (lambda x: x[x > 1], tensor([1.0001, 0.5, 3.3, 2.7])),
    "cast": lambda: (lambda x: (x * 100).long(), tensor([0.29999, 33.333, 0.555])),
}
if hasattr(torch.jit, "script"):
    MODELS["control_flow"] = lambda: (torch.jit.script(looping), randn(3, 20))


@pytest.mark.parametrize("name", MODELS)
def test_a_right_runtime_passes_only_with_the_option(name):
    model, args = MODELS[name]()
    assert_passes(in_float16(model, args))
    assert_mismatch(traced(model, args, backend=halves.between_nodes, diagnose=False))


@pytest.mark.parametrize("runtime", [halves.at_the_ends, halves.in_numpy], ids=["fused", "numpy"])
@pytest.mark.parametrize("name", ["network", "overflow", "argmax", "selection"])
def test_so_do_runtimes_that_round_at_other_places(name, runtime):
    assert_passes(in_float16(*MODELS[name](), runtime))


def test_and_one_that_saturates():
    assert_passes(judged(*MODELS["overflow"](), lambda y: np.minimum(y, 65504)))


def test_and_one_that_rounds_a_value_for_only_one_of_its_uses():
    x = tensor([3.3, -0.01, -0.02, 2.0])
    mixed = x.numpy() - halves.rounded(x.relu().numpy())
    assert_passes(judged(lambda x: x - x.relu(), x, lambda y: mixed))
    assert_mismatch(judged(lambda x: x - x.relu(), x, lambda y: shifted(y, 0, 0.004)))
    assert_mismatch(judged(lambda x: x - x.relu(), x, lambda y: shifted(y, 3, 0.0005)))


@pytest.mark.parametrize("fault", ["negated", "5% off", "zeros"])
@pytest.mark.parametrize("name", ["network", "overflow", "underflow", "floor", "selection"])
def test_a_wrong_kernel_fails(name, fault):
    result = in_float16(*MODELS[name](), halves.with_fault(fault), diagnose=False)
    assert_mismatch(result, "beyond what computing in float16 explains")


@pytest.mark.parametrize(
    ("fault", "layer", "node"),
    [("wrong axis", nn.Softmax(1), "(Softmax)"), ("wrong attribute", nn.ELU(0.7), "(Elu)")],
    ids=["axis", "attribute"],
)
def test_it_is_blamed_and_located_past_the_rounding_before_it(fault, layer, node):
    model = nn.Sequential(nn.Linear(16, 8, bias=False), nn.GELU(), layer, nn.Tanh())
    result = in_float16(model, randn(4, 16), halves.with_fault(fault))
    assert (result.verdict, result.blame) == ("mismatch", "runtime")
    assert node in result.location


def test_a_wrong_graph_is_not_its_own_excuse():
    def exporter(request):
        return then("Mul", np.float32(1.05))(oc.TorchScriptExporter()(request))

    options = {"backend": halves.between_nodes, "precision": "float16"}
    result = oc.check(network(), randn(4, 16), exporter=exporter, **options)
    assert (result.verdict, result.blame) == ("mismatch", "exporter")


def test_a_jump_is_excused_only_where_rounding_makes_it():
    model, args = MODELS["floor"]()
    assert_passes(judged(model, args, lambda y: shifted(y, 0, 1)))
    assert_mismatch(judged(model, args, lambda y: shifted(y, 0, 2)))
    assert_mismatch(judged(model, args, lambda y: shifted(y, 3, 1)))
    assert_passes(judged(lambda x: x.argmax(1), CLOSE, lambda y: np.array([0, 1])))
    assert_mismatch(judged(lambda x: x.argmax(1), CLOSE, lambda y: np.array([2, 1])))
    assert_mismatch(judged(lambda x: x.argmax(1), CLOSE, lambda y: np.array([0, 2])))


def test_a_tie_that_float16_holds_exactly_is_no_rounding():
    assert_mismatch(judged(lambda x: x > 1, tensor([1.0, 0.3, 2.2]), lambda y: shifted(y, 0, True)))


def test_an_overflow_excuses_only_its_own_element_and_sign():
    model, args = MODELS["overflow"]()
    assert_mismatch(judged(model, args, lambda y: shifted(y, 1, np.inf)))
    assert_mismatch(judged(model, args, lambda y: shifted(y, 3, -np.inf)))
    assert_mismatch(judged(model, args, lambda y: shifted(y, 3, np.nan)))


@pytest.mark.parametrize(
    ("x", "error"),
    [(tensor([5001, 7]), 1), (tensor([0.3, 0.7]).double(), 1e-5), (tensor([300.0, 7]), 1)],
    ids=["int64", "float64", "exact_in_float16"],
)
def test_what_float16_does_not_change_gets_no_slack(x, error):
    def change(y, z):
        return shifted(y, 0, error), z

    assert_mismatch(judged(lambda x, z: (x + x, z.exp()), (x, randn(3)), change))


@pytest.mark.parametrize("name", ["beyond_the_range", "below_it", "cancelled", "all_flip"])
def test_where_nothing_is_left_to_judge_there_is_no_pass(name):
    model, x = {
        "beyond_the_range": (lambda x: x.exp() * 1e6, randn(4)),
        "below_it": (lambda x: x * 1e-9, randn(4)),
        "cancelled": (lambda x: x * 1.00001 - x, randn(4)),
        "all_flip": (lambda x: x * 1.00001 == x, randn(4)),
    }[name]
    result = in_float16(model, x, probe=False)
    assert result.verdict == "inconclusive"
    assert "float16" in result.message


def test_a_tolerance_that_was_chosen_for_float32_does_not_switch_it_off():
    assert_passes(in_float16(network(), randn(4, 16), rtol=1e-5))


def test_the_drift_of_steps_and_the_results_of_postprocess_are_measured_too():
    def feedback(inputs, out):
        return {"x": out}

    x = tensor([0.3, 0.41, 0.9])
    steps = {"steps": 30, "feedback": feedback, "probe": False}
    assert_passes(in_float16(lambda x: x * 1.0004 + 30 - 30, x, **steps))
    assert_passes(in_float16(torch.relu, CLOSE, postprocess=lambda inputs, out: out.argmax(1)))


def test_a_graph_that_no_witness_runs_gets_the_tolerance_and_a_note():
    model = oc.TorchScriptExporter()

    def exporter(request):
        exported = model(request)
        exported.graph.node[0].domain = "mine"
        exported.opset_import.add(domain="mine", version=1)
        return exported

    def backend(factor):
        return lambda request: lambda feeds: [np.tanh(x) * factor for x in feeds.values()]

    options = {"exporter": exporter, "precision": "float16", "diagnose": False}
    result = oc.check(torch.tanh, randn(5), backend=backend(1.005), **options)
    assert_passes(result)
    assert any("could not be run in float16" in note for note in result.notes)
    assert_mismatch(oc.check(torch.tanh, randn(5), backend=backend(1.03), **options))


def test_an_unknown_precision_is_refused():
    with pytest.raises(oc.UsageError, match="unknown precision 'fp16'; it is float32 or float16"):
        oc.check(torch.tanh, randn(3), precision="fp16")
