import functools
import inspect

import broken
import onnx
import pytest
import torch
from torch import nn, randn

import onnxconform as oc


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(4, 4, 1)
        self.norm = nn.BatchNorm1d(4)
        self.norm.running_var.fill_(2)
        self.mix = nn.Linear(5, 5)

    def forward(self, x):
        return x + self.mix(self.norm(self.conv(x)).tanh())


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(3))

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


class WrongPool(nn.Module):
    def forward(self, x):
        return nn.functional.avg_pool2d(x, 2, divisor_override=1)


def test_the_guilty_pass_is_named_among_others():
    passes = [broken.keep, broken.negate, "broken:keep"]
    result = oc.check(torch.exp, randn(3), exporter="torchscript", passes=passes)
    assert result.blame == "optimizer"
    assert "so the pass broken:negate makes it wrong" in result.evidence


def test_a_pass_is_not_blamed_for_the_exporters_fault():
    result = oc.check(WrongPool(), randn(1, 1, 2, 2), exporter="torchscript", passes=[broken.keep])
    assert result.blame == "exporter"


def test_a_pass_is_not_blamed_for_refusing_an_invalid_model():
    result = oc.check(torch.exp, randn(3), exporter=broken.dangling_input, passes=[broken.raises])
    assert (result.verdict, result.blame) == ("export_error", "exporter")


def test_nothing_is_written_beside_a_model_in_the_users_folder(tmp_path):
    def exporter(request):
        onnx.save(broken.negate(broken.sound(request)), tmp_path / "mine.onnx")
        return tmp_path / "mine.onnx"

    assert oc.check(Network(), randn(2, 4, 5), exporter=exporter).location
    assert [path.name for path in tmp_path.iterdir()] == ["mine.onnx"]


def test_a_changed_weight_is_located_past_fused_layers(exporter):
    change = functools.partial(broken.scale_initializer, shape=(5, 5), factor=1.05, nth=1)
    result = oc.check(Network(), randn(2, 4, 5), exporter=exporter, passes=[change])
    assert result.blame == "optimizer"
    assert "in submodule blocks.1.mix (Linear)" in result.location
    assert "(MatMul)" in result.location


def test_the_users_line_is_named(exporter):
    model = nn.Sequential(nn.Conv2d(1, 1, 1), nn.Sequential(nn.ReLU(), WrongPool()), nn.Tanh())
    result = oc.check(model, randn(1, 1, 4, 4).abs() * 9 - 4, exporter=exporter)
    line = inspect.getsourcelines(WrongPool.forward)[1] + 1
    assert "in submodule 1.1 (WrongPool)" in result.location
    assert f"{__file__}:{line}: return nn.functional.avg_pool2d" in result.location


def test_a_fault_between_submodules_is_not_put_on_the_next_one(exporter):
    first, second = nn.Conv2d(1, 1, 1), nn.Conv2d(1, 1, 1)

    def model(x):
        return second(nn.functional.avg_pool2d(first(x), 2, divisor_override=1))

    result = oc.check(model, randn(1, 1, 4, 4), exporter=exporter)
    assert result.location.splitlines()[1] == "aten.avg_pool2d"
    assert "(AveragePool)" in result.location


def test_a_wrong_backend_is_blamed_and_its_first_wrong_node_found():
    backend = broken.backend_with_sigmoid_for_tanh
    result = oc.check(Network(), randn(2, 4, 5), exporter="torchscript", backend=backend)
    assert result.blame == "runtime"
    assert "on onnxruntime: right" in result.evidence
    assert "nodes: /blocks.0/Tanh (Tanh)" in result.location


@pytest.mark.parametrize(
    ("error", "verdict"), [(oc.Unsupported, "no_kernel"), (RuntimeError, "runtime_error")]
)
def test_a_backend_that_raises(error, verdict):
    def backend(request):
        raise error("not today")

    result = oc.check(torch.exp, randn(3), exporter="torchscript", backend=backend)
    assert (result.verdict, result.blame) == (verdict, "runtime")


def test_the_reference_alone_does_not_settle_what_becomes_of_infinity():
    # Clip's upper bound is by default the largest finite number, which the reference overlooks.
    result = oc.check(lambda x: x.clamp(min=0), torch.tensor([torch.inf]), exporter="torchscript")
    assert (result.verdict, result.blame) == ("mismatch", "unknown")


def test_nor_where_a_nan_ranks():
    result = oc.check(torch.argmax, torch.tensor([1.0, torch.nan, 2.0]), exporter="torchscript")
    assert (result.verdict, result.blame) == ("mismatch", "unknown")
    assert "on reference: right" in result.evidence


def test_conflicting_evidence_gives_no_blame():
    # onnxruntime refuses this graph, rightly; the reference evaluator runs it.
    args = (torch.zeros(2), torch.tensor([1]), torch.tensor([3.0, 6.0]))
    result = oc.check(lambda x, i, v: x.scatter(0, i, v), args, exporter="torchscript")
    assert (result.verdict, result.blame) == ("runtime_error", "unknown")
    assert "on reference: right" in result.evidence


@pytest.mark.parametrize("role", ["exporter", "passes", "backend"])
def test_an_error_in_the_users_code_comes_with_its_line(role):
    result = oc.check(torch.exp, randn(3), **{"exporter": "torchscript", role: broken.raises})
    assert 'in raises\n    raise KeyError("lost")' in result.message


def test_so_does_one_that_the_model_meets_deep_in_torch():
    layer = nn.Linear(2, 2)
    with pytest.raises(oc.UsageError, match=r"(?s)cannot be multiplied.*test_blame\.py"):
        oc.check(lambda x: layer(x), randn(3))


def test_a_submodule_that_tracing_dropped_is_named():
    class Clip(nn.Module):
        def forward(self, x):
            return x / x.abs().max() if x.abs().max() > 10 else x

    model = nn.Sequential(nn.Linear(3, 3), Clip(), nn.Linear(3, 2))
    x = randn(2, 3)
    result = oc.check(model, x, test_with_inputs=[x * 100], exporter="torchscript")
    assert "in submodule 1 (Clip); the graph has it as it was in the export" in result.location


def test_a_slip_shared_with_the_reference_alone_is_not_put_on_the_exporter():
    # onnxruntime has no Gemm for integers, and the reference scales them by a float.
    a, b = torch.tensor([[2**60 + 1]]), torch.tensor([[3]])
    backend = broken.backend_with_sigmoid_for_tanh
    result = oc.check(torch.mm, (a, b), exporter="torchscript", backend=backend)
    assert "on reference: wrong in the same way" in result.evidence
    assert (result.verdict, result.blame) == ("mismatch", "unknown")


def test_a_dtype_that_the_graph_declares_is_the_exporters_fault():
    result = oc.check(torch.diagonal, torch.arange(9).view(3, 3), exporter="torchscript")
    assert (result.verdict, result.blame) == ("mismatch", "exporter")
    assert "the graph declares 'output_0' as float32" in result.evidence


def test_one_that_it_does_not_declare_is_the_backends():
    def backend(request):
        return lambda feeds: [x.astype("float64") for x in feeds.values()]

    result = oc.check(torch.relu, torch.ones(3), exporter="torchscript", backend=backend)
    assert (result.verdict, result.blame) == ("mismatch", "runtime")


def test_without_a_diagnosis_there_is_the_verdict_and_a_bundle(tmp_path):
    requests = []

    def exporter(request):
        requests.append(request)
        return broken.negate(broken.sound(request))

    options = {"exporter": exporter, "diagnose": False, "artifacts": tmp_path}
    result = oc.check(Network(), randn(2, 4, 5), **options)
    assert (result.verdict, result.blame, len(requests)) == ("mismatch", "unknown", 1)
    assert (result.evidence, result.location) == ((), "")
    assert (result.bundle / "model.onnx").exists()


POOL = nn.MaxPool2d(2, 2, 1, ceil_mode=True)


@pytest.mark.parametrize("model", [POOL, lambda x: POOL(x).sum((2, 3))], ids=["last", "inside"])
def test_a_runtime_that_gives_the_shape_which_the_opset_specifies_is_not_blamed(model):
    pytest.importorskip("openvino")
    result = oc.check(model, randn(1, 1, 7, 7), exporter="torchscript", backend="openvino")
    assert (result.verdict, result.blame) == ("mismatch", "exporter")
    assert "but opset 20 specifies the shape [1, 1, 5, 5]" in str(result)


def test_from_the_opset_that_specifies_another_it_is():
    pytest.importorskip("openvino")

    def exporter(request):
        model = broken.sound(request.replace(opset_version=20))
        model.opset_import[0].version = 22
        model.graph.output[0].type.tensor_type.shape.Clear()
        model.graph.output[0].type.tensor_type.shape.dim.extend(
            onnx.TensorShapeProto.Dimension(dim_value=size) for size in (1, 1, 4, 4)
        )
        return model

    options = {"exporter": exporter, "opset_version": 22, "backend": "openvino"}
    result = oc.check(POOL, randn(1, 1, 7, 7), **options)
    assert (result.verdict, result.blame) == ("mismatch", "runtime")


def declaring_a_scalar(model):
    """As onnxoptimizer's `eliminate_consecutive_idempotent_ops` does where a rank is unknown."""
    model.graph.value_info.append(onnx.helper.make_tensor_value_info("w", 1, []))
    return model


def of_unknown_rank(output, node):
    """A model, and its inputs."""
    model = onnx.parser.parse_model(
        f"""<ir_version: 8, opset_import: ["": 20]> g (float[24] x, int64[k] s) => ({output} y)
        {{ v = Reshape(x, s) w = Neg(v) y = {node}(w) }}"""
    )
    return model, {"x": randn(24).numpy(), "s": torch.tensor([3, 8]).numpy()}


def test_a_pass_that_declares_a_false_shape_is_blamed_though_some_runtime_ignores_it():
    model, inputs = of_unknown_rank("int64[k]", "Shape")
    model.graph.node[-1].output[0] = "u"
    model.graph.node.append(onnx.helper.make_node("Neg", ["u"], ["y"]))
    result = oc.compare(model, model, inputs, passes=[broken.keep, declaring_a_scalar], probe=False)
    assert result.blame == "optimizer"
    assert "after the passes, 'w' is declared with shape [], but has [3, 8]" in result.evidence
    assert "declaring_a_scalar makes it wrong" in result.evidence[-1]


def test_so_is_one_whose_graph_only_the_evaluator_takes():
    def widen_the_updates(model):
        [node] = (each for each in model.graph.node if each.op_type == "ScatterElements")
        longer = onnx.helper.make_node("Concat", [node.input[2]] * 2, ["longer"], axis=0)
        node.input[2] = "longer"
        model.graph.node.insert(0, longer)
        return model

    args = (torch.zeros(2), torch.tensor([1]), torch.tensor([3.0]))
    options = {"exporter": "torchscript", "passes": [widen_the_updates]}
    result = oc.check(lambda x, i, v: x.scatter(0, i, v), args, **options)
    assert "on reference: right" in result.evidence
    assert (result.verdict, result.blame) == ("runtime_error", "optimizer")


def test_a_harmless_declaration_does_not_take_the_blame_off_a_runtime():
    model, inputs = of_unknown_rank("float[a, b]", "Sigmoid")

    def with_tanh(model):
        """Right, and so no fault of the pass."""
        rest = onnx.parser.parse_graph(
            "g () => () { h = Constant<value_float=0.5>() m = Mul(w, h) t = Tanh(m) "
            "p = Mul(t, h) y = Add(p, h) }"
        )
        del model.graph.node[-1]
        model.graph.node.extend(rest.node)
        return declaring_a_scalar(model)

    options = {"passes": [with_tanh], "backend": broken.backend_with_sigmoid_for_tanh}
    assert oc.compare(model, model, inputs, probe=False, **options).blame == "runtime"
