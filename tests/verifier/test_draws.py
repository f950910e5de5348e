"""Random models get a verdict on their values, since both sides are given the same draws."""

import copy
import random
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from broken import add_identity, dangling_input, scale_initializer
from lossy import to_int8
from onnx import helper, numpy_helper
from onnx_files import exported, parsed
from planted import assert_mismatch, assert_passes, traced
from torch import nn, rand, randn

import onnxconform as oc
from onnxconform.bundles.replay import replay
from onnxconform.graph.reading import operators
from onnxconform.pytorch.wrappers import as_module

BATCH = {"x": {0: "batch"}}
SAME_DRAWS = "both sides were given the same random numbers"


class Vae(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = nn.Linear(6, 8), nn.Linear(4, 6)

    def forward(self, x):
        mean, log_variance = self.encoder(x).chunk(2, -1)
        z = mean + torch.randn_like(mean) * (log_variance / 2).exp()
        return self.decoder(z).tanh()


def wrong_decoder(model):
    return scale_initializer(model, (6, 4), 1.01)


def random_nodes(model):
    return [node for node in model.graph.node if node.op_type.startswith("Random")]


def stating(**attributes):
    def change(model):
        for node in random_nodes(model):
            kept = [each for each in node.attribute if each.name not in attributes]
            node.ClearField("attribute")
            node.attribute.extend(kept + [helper.make_attribute(*x) for x in attributes.items()])
        return model

    return change


def rsample(x):
    return torch.distributions.Normal(x, x.abs() + 1, validate_args=False).rsample()


RANDOM = {
    "randn": lambda x: x + randn(x.shape),
    "scalar": lambda x: x * rand(()),
    "rand_like": lambda x: x * torch.rand_like(x),
    "float64": lambda x: torch.randn_like(x.double()) * 0.3,
    "normal": lambda x: torch.normal(x, x.abs() + 1),
    "randint": lambda x: x + torch.randint(2, 50_000, (5,)),
    "bernoulli": lambda x: x * torch.bernoulli(x, 0.3),
    "dropout": lambda x: F.dropout(F.dropout(x, 0.3).exp(), 0.6),
    "shuffle": lambda x: x.gather(1, torch.rand_like(x).argsort(1)),
}


@pytest.mark.parametrize("kind", RANDOM)
def test_each_kind_of_draw_passes_at_every_size(kind, exporter):
    result = oc.check(RANDOM[kind], randn(3, 5), exporter=exporter, dynamic_axes=BATCH)
    assert_passes(result)
    assert not result.notes
    assert (result.coverage.undefined, len(result.coverage.sizes["batch"]) > 3) == (0, True)


def test_rsample(exporter):
    assert_passes(oc.check(rsample, randn(3, 5), exporter=exporter))


def test_draws_that_only_dynamo_exports():
    def model(x):
        return F.dropout1d(F.gumbel_softmax(x), 0.4) + torch.empty_like(x).normal_(1, 2)

    assert_passes(oc.check(model, randn(9, 5)))


def test_dropout_in_training(exporter):
    model = nn.Sequential(nn.Linear(4, 9), nn.Dropout(0.2), nn.Linear(9, 9), nn.Dropout())
    assert_passes(oc.check(model, randn(3, 4), exporter=exporter, training=True))


def test_float16_does_not_move_a_value_across_a_chance():
    x = randn(300, 300).half()
    assert_passes(traced(RANDOM["bernoulli"], x, probe=False))


def test_a_draw_may_be_empty():
    assert_passes(traced(lambda x: x + torch.randn_like(x), randn(2, 0), probe=False))


@pytest.mark.parametrize(
    "options",
    [{}, {"isolate": True}, {"passes": [add_identity]}],
    ids=["plain", "isolated", "pass"],
)
def test_the_graph_that_is_returned_keeps_its_random_nodes(options):
    result = traced(Vae(), randn(3, 6), dynamic_axes=BATCH, **options)
    assert_passes(result)
    assert "RandomNormalLike" in operators(result.model)
    assert [value.name for value in result.model.graph.input] == ["x"]


def test_a_wrong_weight_after_the_noise_is_found_and_located():
    model, x = Vae(), randn(3, 6)
    right = exported(model, (x,))
    wrong = wrong_decoder(copy.deepcopy(right))
    assert_passes(oc.verify(right, model, x))
    assert_mismatch(oc.verify(wrong, model, x), "blame: exporter", "decoder (Linear)", SAME_DRAWS)
    assert_passes(oc.compare(right, right))
    assert_mismatch(oc.compare(right, wrong), "blame: exporter", "/decoder/Gemm")


def uniform_for_normal(model):
    random_nodes(model)[0].op_type = "RandomUniformLike"
    return model


def frozen(model):
    [node] = random_nodes(model)
    value = numpy_helper.from_array(randn(3, 4).numpy())
    node.CopyFrom(helper.make_node("Constant", [], node.output, value=value))
    return model


def one_row_for_all(model):
    [node] = random_nodes(model)
    node.CopyFrom(helper.make_node("RandomNormal", [], node.output, shape=[1, 4]))
    return model


@pytest.mark.parametrize(
    "fault", [uniform_for_normal, stating(scale=1.02), stating(mean=0.02), frozen, one_row_for_all]
)
def test_a_wrong_draw_fails(fault):
    result = traced(Vae(), randn(3, 6), passes=[fault])
    words = "the graph has no node that does" if fault is frozen else SAME_DRAWS
    assert_mismatch(result, "blame: optimizer", "torch.randn_like(mean)", words)


def test_wrong_bounds_fail():
    assert_mismatch(traced(RANDOM["rand_like"], randn(3, 5), passes=[stating(high=0.98)]))


def test_a_slightly_wrong_chance_shows_on_other_draws():
    def coins(chance):
        return lambda x: x * torch.bernoulli(x, chance)

    file, x = exported(as_module(coins(0.55)), (randn(4),)), randn(4)
    assert_passes(oc.verify(file, coins(0.55), x))
    assert_mismatch(oc.verify(file, coins(0.5), x))


@pytest.mark.parametrize("chance", [0.2, 0.8])
def test_a_coin_that_tracing_has_frozen_fails_whichever_way_it_fell(chance):
    result = traced(lambda x: x + 1 if rand(()) < chance else x - 1, randn(3))
    assert_mismatch(result, "blame: exporter")


def two_draws(first="RandomNormalLike(x)", second="RandomNormalLike(x)", order="ab"):
    lines = {"a": f"a = {first}", "b": f"b = {second}", "u": "u = RandomNormalLike(x)"}
    body = "\n".join(lines[name] for name in order)
    return parsed(
        f"g (float[n, 3] x) => (float[n, 3] y) {{ {body} \n c = Mul(x, a) y = Sub(c, b) }}"
    )


def with_two_draws(x):
    rand([])  # As transformers does, to drop layers in training.
    return x * torch.randn_like(x) - torch.randn_like(x)


@pytest.mark.parametrize("order", ["ab", "ba", "uba"])
def test_the_order_of_the_nodes_and_unused_draws_do_not_matter(order):
    assert_passes(oc.verify(two_draws(order=order), with_two_draws, randn(2, 3)))
    assert_passes(oc.compare(two_draws(), two_draws(order=order)))
    assert_passes(oc.compare(two_draws(order=order), two_draws()))


def test_nor_if_only_a_probe_shows_the_order():
    def model(x):
        return x * (torch.randn_like(x) - torch.randn_like(x).exp())

    body = "b = RandomNormalLike(x) a = RandomNormalLike(x) e = Exp(b) c = Sub(a, e) y = Mul(x, c)"
    graph = parsed(f"g (float[3] x) => (float[3] y) {{ {body} }}")
    assert_passes(oc.verify(graph, model, torch.zeros(3)))


SEEDED = "RandomNormalLike<seed=1.0>(x)"


@pytest.mark.parametrize("graph", [two_draws(second="Identity(a)"), two_draws(SEEDED, SEEDED)])
def test_one_draw_may_not_stand_for_two_nor_two_for_one(graph):
    assert_mismatch(oc.verify(graph, with_two_draws, randn(2, 3)), "blame: exporter")
    assert_mismatch(oc.compare(two_draws(), graph), "blame: exporter")
    assert_mismatch(oc.compare(graph, two_draws()), "blame: exporter")


def voice(weight):
    """Its first draw decides the length of its second, as in VITS."""
    body = """
        noise = RandomUniformLike<low=1.0, high=9.0>(x)
        total = ReduceSum(noise)
        length = Cast<to=7>(total)
        silence = ConstantOfShape(length)
        breath = RandomNormalLike(silence)
        y = Mul(breath, weight)
    """
    return parsed(f"g (float[n] x) => (float[t] y) {{ {body} }}", weight=np.float32(weight))


def test_a_draw_whose_size_is_random():
    assert_passes(oc.compare(voice(2), voice(2)))
    assert_mismatch(oc.compare(voice(2), voice(2.01)), "y (Mul)")


def test_a_failure_names_the_file(tmp_path):
    onnx.save(voice(3), path := tmp_path / "loud.onnx")
    assert_mismatch(oc.compare(voice(2), path), "the file was loud.onnx")


def test_runtimes_that_round_otherwise_still_share_a_fault():
    def rounding(request):
        run = oc.OnnxRuntime()(request)
        return lambda feeds: [run(feeds)[0] + np.float32(5e-4)]

    options = {"backend": rounding, "passes": [lambda model: voice(3)], "probe": False}
    result = oc.compare(voice(2), voice(2), np.zeros(200, np.float32), **options)
    assert_mismatch(result, "on onnxruntime: wrong in the same way")


def test_a_diffusion_loop():
    model, x = Vae(), randn(3, 6)
    options = {"steps": 5, "feedback": lambda inputs, out: {"x": out}}
    result = traced(model, x, **options)
    assert_passes(result)
    options["feedback"] = lambda inputs, out: {"x": out[0]}
    assert_passes(oc.compare(result.model, result.model, x.numpy(), **options))


def test_rounding_is_still_excused_and_a_small_error_is_not():
    def model(x):
        return (x + torch.randn_like(x)).cumsum(0)

    result = traced(model, randn(16_000))
    assert_passes(result)
    assert result.coverage.rounded
    assert_mismatch(traced(model, randn(16_000), passes=[stating(mean=1e-4)]))


def test_a_lossy_random_model_gets_metrics():
    options = {"passes": [to_int8], "accept": oc.Accuracy(cosine=0.99)}
    assert_passes(traced(Vae(), randn(32, 6), **options))
    options["accept"] = oc.Accuracy(sqnr_db=80)
    assert traced(Vae(), randn(32, 6), **options).layers[0].sqnr_db > 20


def test_an_invalid_random_graph_gets_its_own_verdict():
    assert oc.check(RANDOM["dropout"], randn(3), exporter=dangling_input).verdict == "invalid_model"


def test_the_random_nodes_themselves_must_run():
    def declining(request):
        if "RandomNormalLike" in operators(request.model):
            raise oc.Unsupported("no noise here")
        return oc.OnnxRuntime()(request)

    assert traced(Vae(), randn(3, 6), backend=declining).verdict == "no_kernel"


def test_a_runtime_that_inverts_bernoulli_is_not_covered_for():
    def inverting(request):
        class Bernoulli(onnx.reference.op_run.OpRun):
            def _run(self, x, **_):
                return ((np.random.rand(*x.shape) > x).astype(x.dtype),)

        evaluator = onnx.reference.ReferenceEvaluator(request.model, new_ops=[Bernoulli])
        return lambda feeds: evaluator.run(None, feeds)

    options = {"values": {"input_0": (0, 1)}, "diagnose": False}
    assert_passes(traced(torch.bernoulli, rand(4, 5), backend="reference", **options))
    assert_mismatch(traced(torch.bernoulli, rand(4, 5), backend=inverting, **options))


def in_a_loop(x):
    for _ in range(x.size(0)):
        x = x + torch.randn_like(x)
    return x


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize(
    "build",
    [
        lambda: lambda x: x.softmax(-1).multinomial(9, True) + torch.rand_like(x[:, :1]),
        lambda: lambda x: x + torch.randn_like(x) * random.random(),
        pytest.param(
            lambda: torch.jit.script(in_a_loop),
            marks=pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="cannot script"),
        ),
    ],
    ids=["multinomial", "Python", "Loop"],
)
def test_draws_that_cannot_be_shared_are_blamed_on_the_model(build):
    assert_mismatch(traced(build(), randn(3, 5)), "blame: model")


def test_a_model_that_seeds_itself_is_held_to_its_own_numbers():
    def model(x):
        torch.manual_seed(7)
        return x + torch.randn_like(x)

    assert_mismatch(traced(model, randn(3)))


def test_a_bundle_reproduces_the_failure_with_the_graph_as_it_is(tmp_path):
    result = traced(Vae(), randn(3, 6), passes=[wrong_decoder], artifacts=tmp_path)
    assert "RandomNormalLike" in operators(onnx.load(result.bundle / "model.onnx"))
    again = replay(result.bundle, None, None)
    assert again.message.splitlines()[:2] == result.message.splitlines()[:2]
    assert_passes(replay(result.bundle, None, None, ["broken:keep"]))


def test_a_bundle_keeps_the_pairing(tmp_path):
    def wrong_on_large_inputs(request):
        run = oc.OnnxRuntime()(request)
        return lambda feeds: [run(feeds)[0] + (len(feeds["x"]) > 2)]

    graph, options = two_draws(order="ba"), {"backend": wrong_on_large_inputs}
    result = oc.verify(graph, with_two_draws, randn(2, 3), artifacts=tmp_path, **options)
    assert_mismatch(result, "blame: runtime")
    assert_passes(replay(result.bundle, "onnxruntime", None))
    script = [sys.executable, result.bundle / "repro.py"]
    assert "values differ" in subprocess.run(script, capture_output=True, text=True).stdout


def test_no_test_case_is_written_that_no_runner_could_pass(tmp_path):
    with pytest.raises(oc.ConformanceError, match="blame: model"):
        oc.export_testcase(Vae(), randn(3, 6), tmp_path / "case", exporter="torchscript")


@pytest.mark.parametrize("coin", [random.random, np.random.rand], ids=["python", "numpy"])
@pytest.mark.parametrize("chance", [0.15, 0.5, 0.85])
def test_a_coin_from_outside_torch_fails_though_the_export_tossed_it_alike(coin, chance):
    result = traced(lambda x: x + 1 if coin() < chance else x - 1, randn(3))
    assert (result.verdict, result.blame) == ("mismatch", "model"), str(result)
    assert_passes(traced(lambda x: x + 1 if coin() < 2 else x - 1, randn(3)))


@pytest.mark.parametrize("odds", [1.0, 4.0])
@pytest.mark.parametrize("beside", [torch.zeros_like, torch.randn_like], ids=["alone", "noise"])
def test_a_frozen_coin_from_multinomial_fails(odds, beside):
    def model(x):
        return x + beside(x) + (1 if torch.multinomial(torch.tensor([1, odds]), 1).item() else -1)

    assert traced(model, randn(3)).verdict == "mismatch"
