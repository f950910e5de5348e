"""A fix's code makes the same graph, however the model is called."""

import dataclasses
import runpy
import textwrap

import onnx
import pytest
import torch
from commands import onnxconform, python
from plain_runs import assert_mended, disagreement, graph_written_by
from torch import nn, randn, tensor
from torch.export import Dim

import onnxconform as oc
from onnxconform.cli import main

MODELS = """
import torch, torch.nn.functional as F
from torch import nn

class Entropy(nn.Module):
    def forward(self, p):
        return -(p * (p + 1e-8).log()).sum(-1)

class Pooled(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(2, 2, 1)

    def forward(self, x, *, turn=None):
        y = F.adaptive_avg_pool2d(self.conv(x), 3)
        return {"angle": torch.atan2(y.relu(), y), "rolled": y.roll(7, -1) * turn}

def entropy():
    return nn.Sequential(nn.Softmax(-1), Entropy()), torch.randn(2, 8)

def pooled():
    given = {"model": Pooled(), "args": torch.randn(1, 2, 7, 5), "kwargs": {"turn": torch.ones(3)}}
    return given | {"exporter": "torchscript", "dynamic_axes": {"x": [2]}, "remedies": ["rewrite"]}

def masked():
    def model(x, mask):
        return x if mask.all() else x * mask

    args = torch.rand(300), torch.ones(300, dtype=torch.bool)
    return {"model": model, "args": args, "exporter": "torchscript"}

def hopeless():
    return lambda x: x + 1 if x.sum() > 0 else x, torch.rand(3)

def built(name):
    torch.manual_seed(0)
    given = globals()[name]()
    return given if isinstance(given, dict) else dict(zip(("model", "args"), given))
"""


@pytest.fixture
def models(tmp_path):
    (tmp_path / "models.py").write_text(MODELS)
    return runpy.run_path(str(tmp_path / "models.py"))


@pytest.mark.parametrize("name", ["entropy", "pooled", "masked"])
def test_the_code_runs_without_onnxconform(name, models, tmp_path):
    given = models["built"](name)
    result = oc.fix(**given)
    opening = f"import models\nglobals().update(models.built({name!r}))\n"
    (tmp_path / "export.py").write_text(opening + result.fixes[-1].code)
    done = python(tmp_path / "export.py", cwd=tmp_path, without="onnxconform")
    assert done.returncode == 0, done.stderr
    written = onnx.load(tmp_path / "model.onnx")
    assert oc.graph.canonical(written) == oc.graph.canonical(result.model)
    assert not disagreement(written, given["model"], given["args"], given.get("kwargs"))


@dataclasses.dataclass
class Pair:
    first: torch.Tensor
    rest: list


HOSTILE = 'it\'s "quoted"]\nimport sys'


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 3)

    def forward(self, pair, factor, model=None, unused=True, **named):
        y = (self.linear(pair.first) + pair.rest[1][HOSTILE] + model + named["a b"]) * factor
        return Pair(torch.atan2(y.relu(), y), [None, {HOSTILE: y}, y.shape[0]])


def test_nested_arguments_and_results(exporter):
    args = Pair(randn(2, 3), ["text", {HOSTILE: randn(3)}]), 2
    kwargs = {"model": randn(3), "a b": randn(3)}
    result = assert_mended(Nested(), args, "atan2", kwargs=kwargs, exporter=exporter)
    assert "linear.bias" in [weight.name for weight in result.model.graph.initializer]


class Angle(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.dropout = nn.Linear(3, 3), nn.Dropout()

    def forward(self, x, y=None):
        x = self.dropout(self.linear(x if y is None else x + y.sum(0)))
        return torch.atan2(x.relu(), x)

    def encode(self, x):
        return self(x)


@pytest.mark.parametrize("shape", ["derived", "hint"])
@pytest.mark.parametrize("flatten", [True, False])
def test_dynamic_shapes(shape, flatten):
    n = Dim("n", max=64)
    shapes = ({0: n}, {0: 2 * n}) if shape == "derived" else ({0: Dim.DYNAMIC}, {0: Dim.AUTO})
    options = {"dynamic_shapes": dict(zip("xy", shapes, strict=True)), "flatten": flatten}
    assert_mended(Angle(), randn(4, 3), "atan2", kwargs={"y": randn(8, 3)}, **options)


def test_a_method_with_a_state_dict():
    state = {f"module.{name}": x for name, x in Angle().state_dict().items()}
    assert_mended(Angle().encode, randn(2, 3), "atan2", exporter="torchscript", state_dict=state)


def test_an_exported_program():
    x = randn(2, 3)
    program = torch.export.export(Shifted(), (x,))
    result = oc.fix(program)
    exec(result.fixes[0].code, {"model": program, "args": ()})
    assert not disagreement(onnx.load("model.onnx"), program, x * 0)


class Shifted(nn.Module):
    def forward(self, x):
        return (x.abs() + 1e-8).log()


def test_an_exporter_of_ones_own():
    def exporter(request):
        path, names = request.scratch / "own.onnx", (request.input_names, request.output_names)
        keywords = dict(zip(("input_names", "output_names"), names, strict=True))
        torch.onnx.export(request.model, request.args, path, dynamo=False, **keywords)
        return path

    assert_mended(Angle(), randn(2, 3), "atan2", exporter=exporter)


def test_the_code_raises_once_its_line_has_changed():
    def before(x):
        return x // 2

    def after(x):
        return x // 3

    [fix] = oc.fix(before, tensor([-7]), exporter="torchscript").fixes
    with pytest.raises(RuntimeError, match="no line `return x // 2` has called it"):
        graph_written_by(fix.code, after, tensor([-7]))


def test_export_options_and_a_pass_in_memory():
    def stamped(model):
        model.doc_string = "stamped"
        return model, True

    mode = {"operator_export_type": torch.onnx.OperatorExportTypes.ONNX}
    options = {"exporter": "torchscript", "export_options": mode, "passes": [stamped]}
    assert_mended(lambda x: x // 2, tensor([-7]), "floordiv", **options)
    assert onnx.load("model.onnx").doc_string == "stamped"


def test_the_command_saves_the_graph_and_prints_its_code(models, tmp_path):
    done = onnxconform(
        "fix", "models.py:pooled", "-o", "out/right.onnx", "--opset=17", cwd=tmp_path
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "fixes:\n  rewrite adaptive_avg_pool2d" in done.stdout
    assert "opset_version=17" in done.stdout
    compile(textwrap.dedent(done.stdout.partition("\n\n")[2]), "printed", "exec")
    assert onnx.load(tmp_path / "out/right.onnx").opset_import[0].version == 17


def test_the_command_saves_no_wrong_graph(models, tmp_path):
    (tmp_path / "model.onnx").write_text("an earlier one")
    flags = ["-o", "model.onnx", "--exporter=torchscript", "--remedies=example,settings"]
    done = onnxconform("fix", "models.py:hopeless", *flags, cwd=tmp_path)
    assert done.returncode == 1
    assert "needs a change" in done.stdout
    assert "dynamo=True" not in done.stdout
    assert (tmp_path / "model.onnx").read_text() == "an earlier one"


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--opset=17-18", "give --opset one value"),
        ("--initializers=both", "must be constants or inputs"),
        ("--remedies=magic", "unknown remedy 'magic'"),
    ],
)
def test_flags_that_the_command_refuses(flag, words, models, capsys):
    assert main(["fix", "models.py:hopeless", flag]) == 2
    assert words in capsys.readouterr().err
