import onnx
import pytest
import torch
from torch import nn, randn

import onnxconform as oc
from onnxconform import graph


def exported(model, args, exporter, **options):
    """Checked in full, loaded in onnxruntime and compared with eager."""
    result = oc.run_model_test(model, args, exporter=exporter, **options)
    assert result.notes == ()
    onnx.checker.check_model(result.model, full_check=True)
    return result.model


def labels(model):
    computing = (n for n in graph.nodes(model) if n.op_type not in ("Constant", "Identity"))
    return [(node.op_type, graph.annotations(node)) for node in computing]


def anchors(model):
    """The name of each, with the operators that feed it and that it feeds."""
    makers = {name: node for node in model.graph.node for name in node.output}

    def title(node):
        return node.name if node.name.startswith("Anchor") else node.op_type

    return {
        node.name: (
            title(makers[node.input[0]]) if node.input[0] in makers else node.input[0],
            [title(other) for other in model.graph.node if node.output[0] in other.input],
        )
        for node in model.graph.node
        if node.name.startswith("Anchor")
    }


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv1d(2, 3, 2), nn.BatchNorm1d(3)

    def forward(self, x):
        x = x.sin()
        with oc.annotate(stage="stem", depth=1):
            x = self.norm(self.conv(x))
            with oc.annotate(depth=2, scales=[0.5, 2]):
                x = torch.tanh(x)
            x.mul_(3)
        return oc.apply_annotation(torch.exp, x, last=True).neg()


@pytest.mark.parametrize("options", [{}, {"flatten": False}, {"isolate": True}], ids=str)
def test_a_block_labels_its_nodes_and_no_others(exporter, options):
    stem = {"stage": "stem", "depth": 1}
    assert labels(exported(Net(), randn(1, 2, 5), exporter, **options)) == [
        ("Sin", {}),
        ("Conv", stem),
        ("Tanh", {"stage": "stem", "depth": 2, "scales": [0.5, 2]}),
        ("Mul", stem),
        ("Exp", {"last": True}),
        ("Neg", {}),
    ]


def test_labels_keep_their_types(exporter):
    given = {"text": '"1"\n\N{SNOWMAN}', "digits": "1", "one": 1, "real": 1.0, "function": [1, "a"]}
    model = exported(lambda x: oc.apply_annotation(torch.sin, x, **given), randn(3), exporter)
    assert repr(graph.annotations(graph.only_node(model, "Sin"))) == repr(given)


def test_a_size_as_a_label_is_the_examples_and_stays_dynamic(exporter):
    def model(x):
        return oc.apply_annotation(torch.sin, x, shape=x.shape)

    found = exported(model, randn(3, 2), exporter, dynamic_axes={"x": [0]})
    assert labels(found) == [("Sin", {"shape": [3, 2]})]


def test_nodes_that_an_optimizer_rewrites_keep_their_labels(exporter):
    def model(x):
        with oc.annotate(inside=1):
            first, second = x.split([1, 3])
            x = torch.cat((second.relu().clamp(max=0.5), x[:0], first)).view(-1).view(2, -1).t()
        return x.sin()

    *inside, outside = labels(exported(model, randn(4, 3), exporter))
    assert {str(found) for _, found in inside} == {"{'inside': 1}"}
    assert outside == ("Sin", {})


def test_the_branches_of_a_labelled_cond_are_labelled():
    def branch(x):
        with oc.annotate(inside=2):  # torch.compile traces this, where a block does nothing.
            return x.sin()

    def model(x):
        with oc.annotate(inside=1):
            return torch.cond(x.sum() > 0, branch, lambda x: x.cos(), (x,))

    found = dict(labels(exported(model, randn(3), "dynamo")))
    assert found["If"] == found["Sin"] == found["Cos"] == {"inside": 1}


def test_a_users_wrapper_of_torchs_exporter_is_served(exporter):
    def wrapper(request):
        path = request.scratch / "mine.onnx"
        options = {"input_names": request.input_names, "opset_version": request.opset_version}
        torch.onnx.export(request.model, request.args, path, dynamo=exporter == "dynamo", **options)
        return path

    model = exported(lambda x: oc.apply_annotation(torch.sin, x, a=1).cos(), randn(3), wrapper)
    assert labels(model) == [("Sin", {"a": 1}), ("Cos", {})]


def test_labels_that_reach_no_node_are_noted(exporter):
    def model(x):
        with oc.annotate(a=1):
            x.sin()
        return x.cos()

    [note] = oc.run_model_test(model, randn(3), exporter=exporter).notes
    assert "no node" in note


def test_anchors_stand_at_the_borders_of_nested_blocks(exporter):
    layer = nn.Conv1d(2, 2, 1)

    def model(x):
        with oc.annotate(net="a"), oc.scoped_anchor(part="outer"):
            x = layer(x)
            with oc.scoped_anchor(part="inner", net="b"):
                x = x.tanh()
        with oc.scoped_anchor(part="next"):
            return x.exp()

    found = exported(model, randn(1, 2, 3), exporter, output_names=["y"])
    assert anchors(found) == {
        "Anchor_0_start": ("x", ["Conv"]),
        "Anchor_1_start": ("Conv", ["Tanh"]),
        "Anchor_1_end": ("Tanh", ["Anchor_0_end"]),
        "Anchor_0_end": ("Anchor_1_end", ["Anchor_2_start"]),
        "Anchor_2_start": ("Anchor_0_end", ["Exp"]),
        "Anchor_2_end": ("Exp", []),
    }
    carried = {node.name: graph.annotations(node) for node in found.graph.node}
    assert carried["Anchor_0_start"] == carried["Anchor_0_end"] == {"net": "a", "part": "outer"}
    assert carried["Anchor_1_start"] == carried["Anchor_1_end"] == {"net": "b", "part": "inner"}
    assert carried["Anchor_2_end"] == {"part": "next"}
    assert labels(found) == [("Conv", {"net": "a"}), ("Tanh", {"net": "a"}), ("Exp", {})]


def test_each_tensor_that_crosses_a_border_gets_an_anchor(exporter):
    def model(x, y):
        with oc.scoped_anchor():
            difference = x - y
            squashed = difference.tanh()
        return difference * x, squashed

    found = exported(model, (randn(3), randn(3)), exporter, dynamic_axes={"x": [0], "y": [0]})
    assert anchors(found) == {
        "Anchor_0_start": ("x", ["Sub"]),
        "Anchor_0_start_1": ("y", ["Sub"]),
        "Anchor_0_end": ("Sub", ["Mul"]),
        "Anchor_0_end_1": ("Tanh", []),
    }


def test_an_anchor_reaches_into_the_branches_of_a_cond():
    def model(x):
        with oc.scoped_anchor():
            return torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,))

    found = exported(model, randn(3), "dynamo")
    assert graph.only_node(found, "Sin").input == ["Anchor_0_start_output"]


class WithExtras(nn.Module):
    def forward(self, x):
        oc.as_output("unused", x.cos())
        hidden = oc.as_output("hidden", x.sin())
        return {"y": hidden.add_(1)}


@pytest.mark.parametrize("flatten", [True, False])
def test_extra_outputs_follow_the_models_own(exporter, flatten):
    x = randn(3)
    result = oc.run_model_test(WithExtras(), x, exporter=exporter, flatten=flatten)
    assert [value.name for value in result.model.graph.output] == ["y", "unused", "hidden"]
    for actual, expected in zip(result.outputs, (x.sin() + 1, x.cos(), x.sin()), strict=True):
        torch.testing.assert_close(torch.from_numpy(actual), expected)


def test_the_models_own_output_and_an_input_can_be_extra_outputs(exporter):
    def model(x):
        return oc.as_output("again", oc.as_output("given", x).sin())

    found = exported(model, randn(3), exporter, output_names=["y"])
    assert [value.name for value in found.graph.output] == ["y", "given", "again"]


def test_a_wrong_extra_output_is_a_mismatch(exporter):
    def sin_for_cos(model):
        graph.only_node(model, "Cos").op_type = "Sin"
        return model

    result = oc.check(WithExtras(), randn(3), exporter=exporter, passes=[sin_for_cos])
    assert (result.verdict, result.blame) == ("mismatch", "optimizer")
    assert result.message.startswith("as_output('unused')")


@pytest.mark.parametrize(
    ("model", "problem"),
    [
        (lambda x: oc.apply_annotation(torch.sin, x, a=None), "the label a must be text"),
        (lambda x: oc.apply_annotation(torch.sin, x, a=[[1]]), "the label a must be text"),
        (lambda x: oc.apply_annotation(torch.sin, x, a=x.sum()), "not a Tensor"),
        (lambda x: oc.as_output(x, "y"), "is not a name"),
        (lambda x: oc.as_output("y", [x]), "takes a tensor, not a list"),
        (lambda x: oc.as_output("y", oc.as_output("y", x)), "called twice"),
        (lambda x: oc.as_output("x", x + 1), "has that name already"),
    ],
)
def test_mistakes_are_the_callers(model, problem):
    with pytest.raises(oc.UsageError, match=problem):
        oc.check(model, randn(3), exporter="torchscript")


def test_they_do_nothing_outside_the_harness(exporter, tmp_path):
    def annotated(x):
        with oc.scoped_anchor(a=1), oc.annotate(b=2):
            return oc.as_output("extra", x.sin()).cos()

    x, module = randn(3), nn.Module()
    module.forward = annotated
    exported(module, x, exporter)  # It must leave nothing behind.
    assert oc.as_output("same", x) is x
    assert torch.compile(annotated, backend="eager", fullgraph=True)(x).equal(x.sin().cos())
    torch.onnx.export(module.eval(), (x,), tmp_path / "m.onnx", dynamo=exporter == "dynamo")
    model = onnx.load(tmp_path / "m.onnx")
    graph.assert_operators(model, ["Sin", "Cos"])
    assert labels(model) == [("Sin", {}), ("Cos", {})]


def test_they_work_through_conform_and_export_testcase(project, exporter):
    project.makepyfile("""
        import onnx, torch, onnxconform as oc

        def model(x):
            with oc.scoped_anchor(), oc.annotate(a=1):
                return oc.as_output("extra", x.sin()).cos()

        def test_it(conform, tmp_path):
            oc.export_testcase(model, torch.randn(3), tmp_path, exporter=conform.target.exporter)
            for found in conform(model, torch.randn(3)).model, onnx.load(tmp_path / "model.onnx"):
                assert oc.graph.annotations(oc.graph.only_node(found, "Sin")) == {"a": 1}
                assert found.graph.node[0].name == "Anchor_0_start"
                assert found.graph.output[1].name == "extra"
    """)
    project.runpytest_inprocess(f"--onnx-exporter={exporter}").assert_outcomes(passed=1)
