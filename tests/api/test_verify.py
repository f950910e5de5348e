import broken
import onnx
import pytest
import torch
from onnx_files import exported, parsed
from torch import nn, randn
from wording import without_coverage

import onnxconform as oc
from onnxconform.cli import main


class Two(nn.Module):
    def forward(self, a, b):
        return {"difference": a - b, "product": a * b}


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


PAIR = (torch.tensor([1.0, 2.0]), torch.tensor([3.0, 5.0]))


@pytest.mark.parametrize("isolate", [False, True])
def test_a_path_bytes_or_a_proto(tmp_path, isolate):
    model, x = nn.Linear(3, 2), randn(4, 3)
    proto = exported(model, (x,), opset_version=11)
    onnx.save(proto, path := tmp_path / "m.onnx")
    for form in (path, str(path), proto.SerializeToString(), proto):
        result = oc.verify(form, model, x, isolate=isolate)
        assert (without_coverage(result), result.model) == ("pass", proto)
    assert oc.verify(path, nn.Linear(3, 2), x, isolate=isolate).verdict == "mismatch"
    assert list(tmp_path.iterdir()) == [path]


def test_what_check_returns_can_be_verified(exporter):
    model = nn.Sequential(nn.Linear(3, 2), nn.GELU())
    result = oc.run_model_test(model, randn(2, 3), exporter=exporter, dynamic_axes={"input": [0]})
    assert without_coverage(oc.verify(result.model, model, randn(5, 3))) == "pass"


def test_the_files_dynamic_axes_are_probed():
    model, x = Function(lambda x: x.sum(0) / len(x)), randn(3, 2)
    proto = exported(model, (x,), input_names=["x"], dynamic_axes={"x": {0: "rows"}})
    assert oc.verify(proto, model, x, probe=False).ok
    result = oc.verify(proto, model, x)
    assert (result.verdict, result.blame) == ("mismatch", "exporter")
    assert "(rows=6)" in result.message
    assert "export" not in " ".join([*result.evidence, *result.advice])


def test_so_are_values():
    model = Function(lambda x: x + 1 if x.sum() > 0 else x - 1)
    assert "negated" in oc.verify(exported(model, (PAIR[0],)), model, PAIR[0]).message


def test_an_axis_that_is_a_formula_of_another_follows_it():
    graph = 'g (float[n] x, float["2*n"] y) => (float[n] z) { t = Concat<axis=0>(x, x) '
    proto = parsed(graph + "u = Add(t, y) z, w = Split(u) }")
    assert (
        without_coverage(oc.verify(proto, lambda x, y: x + y[: len(x)], (randn(3), randn(6))))
        == "pass"
    )


def test_names_come_before_positions():
    graph = "g (float[2] b, float[2] a) => (float[2] product, float[2] difference)"
    proto = parsed(graph + "{ difference = Sub(a, b) product = Mul(a, b) }")
    result = oc.verify(proto, Two(), PAIR)
    assert without_coverage(result) == "pass"
    assert [output.tolist() for output in result.outputs] == [[3, 10], [-2, -3]]


def test_without_names_positions_decide_unless_the_caller_says_otherwise():
    proto = parsed(
        "g (float[2] p, float[2] q) => (float[2] r, float[2] s) { r = Sub(p, q) s = Mul(p, q) }"
    )
    assert without_coverage(oc.verify(proto, Two(), PAIR)) == "pass"
    assert not oc.verify(proto, Two(), PAIR, input_names=["q", "p"]).ok
    assert not oc.verify(proto, Two(), PAIR, output_names=["s", "r"]).ok


def test_keys_of_a_dict_are_names():
    proto = parsed("g (float[2] b, float[2] a) => (float[2] y) { y = Sub(a, b) }")
    batch = dict(zip("ab", PAIR, strict=True))
    assert oc.verify(proto, lambda batch: batch["a"] - batch["b"], (batch,)).ok


def test_numbered_names_are_not_taken_for_the_models():
    proto = parsed(
        "g (float[2] input_1, float[2] input_2) => (float[2] y) { y = Sub(input_1, input_2) }"
    )
    assert oc.verify(proto, torch.sub, PAIR).ok


def test_an_output_that_the_file_lacks_gets_a_note():
    proto = parsed("g (float[2] a, float[2] b) => (float[2] product) { product = Mul(a, b) }")
    result = oc.verify(proto, Two(), PAIR)
    assert result.ok
    assert result.notes == ('the ONNX model has no output for out["difference"]',)


def test_an_input_that_the_file_lacks_gets_a_note_and_is_still_varied():
    args = (torch.tensor([1, 2]), randn(2))
    unused = Function(lambda ids, x: x * 2)
    result = oc.verify(exported(unused, args), unused, args)
    assert (result.ok, result.notes) == (True, ("the ONNX model has no input for input_0",))
    frozen = Function(lambda x, scale: x * scale.item())
    args = (randn(2), torch.tensor(3.0))
    assert not oc.verify(exported(frozen, args), frozen, args).ok


def test_a_number_that_tracing_made_an_input():
    class Scaled(nn.Module):
        def forward(self, x, by=3.0):
            return x * by

    proto = exported(Scaled(), (randn(2),))
    assert len(proto.graph.input) == 2
    assert without_coverage(oc.verify(proto, Scaled(), randn(2))) == "pass"
    assert without_coverage(oc.verify(proto, Scaled(), (randn(2), 5.0))) == "pass"


@pytest.mark.parametrize(
    ("graph", "words"),
    [
        (
            "g (float[2] a, float[2] b, float[n] c) => (float[2] y) { y = Sum(a, b, c) }",
            r"inputs: .*c: float32\[n\]\), but the PyTorch model has \(a: float32\[2\], b: ",
        ),
        ("g (float[2] p) => (float[2] y) { y = Neg(p) }", r"cannot tell .*\(p: .*\(a: .*, b: "),
        (
            "g (float[2] a) => (float[2] x, float[2] y, float[2] z) "
            "{ x = Neg(a) y = Abs(a) z = Exp(a) }",
            r'outputs: .*z: float32\[2\]\), but .*out\["product"\]',
        ),
        ("g (double[2] a) => (double[2] y) { y = Neg(a) }", "float64.*float32.*same dtype"),
        ("g (float[1, 2] a) => (float[1, 2] y) { y = Neg(a) }", "same rank"),
        ("g (float[3] a) => (float[3] y) { y = Neg(a) }", "same shape"),
    ],
)
def test_what_cannot_be_matched(graph, words):
    with pytest.raises(oc.UsageError, match=words):
        oc.verify(parsed(graph), Two(), PAIR)


@pytest.mark.parametrize(
    "option",
    [
        {"exporter": "dynamo"},
        {"opset_version": 17},
        {"dynamic_axes": {"a": [0]}},
        {"dynamic_shapes": ({0: "n"}, None)},
        {"do_constant_folding": False},
        {"keep_initializers_as_inputs": True},
        {"export_options": {}},
        {"flatten": False},
    ],
)
def test_options_for_exporting_are_refused(option):
    with pytest.raises(oc.UsageError, match=f"{min(option)} is an option for exporting"):
        oc.verify(exported(Two(), PAIR), Two(), PAIR, **option)


def test_external_data(tmp_path):
    model, x = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2)), randn(2, 3)
    path = tmp_path / "m.onnx"
    onnx.save(
        exported(model, (x,)), path, save_as_external_data=True, size_threshold=0, location="w"
    )
    assert oc.verify(path, model, x).ok
    model[1].weight.data *= 2
    result = oc.verify(path, model, x, artifacts=tmp_path / "bundles")
    assert "in submodule 1 (Linear)" in result.location
    assert {file.name for file in tmp_path.iterdir()} == {"m.onnx", "w", "bundles"}
    with pytest.raises(oc.UsageError, match="lacks its external data, w; pass the model's path"):
        oc.verify(path.read_bytes(), model, x)
    (tmp_path / "w").write_bytes(b"cut")
    with pytest.raises(oc.UsageError, match="cannot read the external data"):
        oc.verify(path, model, x)
    (tmp_path / "w").unlink()
    with pytest.raises(oc.UsageError, match="in w, which is missing"):
        oc.verify(path, model, x)
    assert main(["replay", str(result.bundle)]) == 1


def test_weights_too_large_for_one_file_stay_outside_it(tmp_path, monkeypatch):
    monkeypatch.setattr("onnxconform.graph.storage.LARGEST_INLINE_BYTES", 1000)
    model, x = nn.Sequential(nn.Linear(30, 40), nn.Linear(40, 20)), randn(2, 30)
    proto, path = exported(model, (x,)), tmp_path / "m.onnx"
    assert oc.verify(proto, model, x).ok
    assert not proto.graph.initializer[0].external_data
    onnx.save(proto, path, save_as_external_data=True, location="w")
    model[1].weight.data *= 2
    assert "in submodule 1 (Linear)" in oc.verify(path, model, x).location
    assert {file.name for file in tmp_path.iterdir()} == {"m.onnx", "w"}


@pytest.mark.parametrize(
    ("options", "blame"),
    [
        ({"passes": [broken.negate]}, "optimizer"),
        ({"backend": broken.backend_with_sigmoid_for_tanh}, "runtime"),
    ],
)
def test_passes_and_backends_are_blamed_as_ever(options, blame):
    result = oc.verify(exported(nn.Tanh(), PAIR[:1]), torch.tanh, PAIR[0], **options)
    assert (result.verdict, result.blame) == ("mismatch", blame)
    assert "export" not in " ".join([*result.evidence, *result.advice])


def test_an_invalid_file_is_a_verdict():
    proto = broken.append_node(exported(nn.Tanh(), PAIR[:1]), "Add", "nowhere")
    assert oc.verify(proto, torch.tanh, PAIR[0]).verdict == "invalid_model"


def test_further_inputs():
    model = Function(lambda x: x.clamp(max=float(x.max())))
    proto = exported(model, PAIR[:1])
    result = oc.verify(proto, model, PAIR[0], test_with_inputs=[PAIR[1]], probe=False)
    assert "the input was test_with_inputs[0]" in result.message
    with pytest.raises(oc.UsageError, match=r"does not fit.*declared shape"):
        oc.verify(proto, model, PAIR[0], test_with_inputs=[randn(5)])
