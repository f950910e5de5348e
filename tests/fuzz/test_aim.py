import importlib.util
import itertools
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from onnxconform.cli import main
from onnxconform.fuzz.evaluation import Evaluation
from onnxconform.fuzz.listing import Listing
from onnxconform.fuzz.operators import LONE_FORMS, motifs
from onnxconform.fuzz.reach import reach_of
from onnxconform.fuzz.variations import variations

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

MINE = """
import numpy as np, onnx, os

def is_mended():
    return os.path.exists(os.path.join(os.path.dirname(__file__), "mended"))

def fuse(model):
    makers = {node.output[0]: node.op_type for node in model.graph.node}
    for node in model.graph.node:
        if node.op_type == "BatchNormalization" and makers.get(node.input[0]) == "Conv":
            assert is_mended(), "cannot fuse"
    return model

def without(model, *names):
    for node in model.graph.node if not is_mended() else ():
        for attribute in node.attribute:
            if node.op_type == "Gemm" and attribute.name in names:
                attribute.f = 1
    return model

def drop_beta(model):
    return without(model, "beta")
"""
EXPORTERS = """
import onnx
import onnxconform as oc
import mine

def wrapper(request):
    return oc.TorchScriptExporter()(request)

def loaded(request):
    model = wrapper(request)
    if isinstance(model, onnx.ModelProto):
        return model
    return onnx.load_from_string(model) if isinstance(model, bytes) else onnx.load(model)

def worse(request):
    model = loaded(request)
    for node in model.graph.node:
        node.op_type = "Tanh" if node.op_type == "Atan" else node.op_type
    return model

def drop_both(request):
    return mine.without(loaded(request), "alpha", "beta")
"""
FUZZ = ["fuzz", "--exporter=torchscript", "-n=1"]


@pytest.fixture
def mine(project):
    project.makepyfile(mine=MINE, wrapping=EXPORTERS)
    return project.path


def form(name):
    return next(each for each in LONE_FORMS if each.name == name)


def found(output):
    return re.findall(r"^== Fuzz::(.*), in", output, re.M)


def test_the_index_has_every_form():
    index = Path(importlib.util.find_spec("onnxconform.fuzz.reach").origin).with_suffix(".tsv")
    names = [line.partition("\t")[0] for line in index.read_text().splitlines()]
    assert names == [each.name for each in LONE_FORMS], "run python -m onnxconform.fuzz"


@pytest.mark.parametrize(
    "operator", ["aten.convolution", "aten._softmax", "aten.native_layer_norm", "prims.var", "Gemm"]
)
def test_an_operator_is_known_by_the_name_of_its_translation(operator):
    assert any(operator in reach_of(each).all for each in LONE_FORMS)


def test_every_form_and_motif_has_variations():
    every = [*LONE_FORMS, *motifs().values()]
    assert [each.name for each in every if not next(variations(each, "0"), None)] == []


def test_arguments_are_varied_alone_and_then_in_pairs():
    programs = list(variations(form("baddbmm 1"), "0"))
    calls = [re.search(r"beta=(\S+), alpha=(\S+)\)", Listing(x).module).groups() for x in programs]
    betas, alphas = map(set, zip(*calls, strict=True))
    assert betas & alphas >= {"0", "1", "0.5", "-1"}
    assert set(calls) == set(itertools.product(betas, alphas))
    alone = set(itertools.takewhile(lambda call: "1" in call, calls))
    assert alone == {call for call in calls if "1" in call}
    traits = {trait for each in programs for own in Evaluation.of(each).traits for trait in own}
    assert traits >= {"empty", "dynamic", "constant", "float64", "float16"}
    assert len(programs[-1].statements) == 3


def test_a_seed_gives_the_same_variations():
    def modules(seed):
        return [Listing(each).module for each in variations(motifs()["clips"], seed)]

    assert modules("0") == modules("0") != modules("1")


@pytest.mark.parametrize(
    ("operator", "words"),
    [
        ("aten.badbmm", "did you mean 'aten.baddbmm'"),
        ("Gemm,Transpos", "did you mean 'Transpose'"),
        ("Gemm,StringSplit", "cannot aim at StringSplit"),
        ("aten.bernoulli", "cannot aim at aten.bernoulli"),
    ],
)
def test_an_operator_out_of_reach_is_one_line(capsys, operator, words):
    assert main(["fuzz", f"--uses={operator}"]) == 2
    assert words in capsys.readouterr().err


def test_two_slips_in_one_operator_stay_apart(mine, capsys):
    assert main(["fuzz", "--exporter=wrapping:drop_both", "-n=1", "--uses=aten::addmm"]) == 1
    assert sorted(found(capsys.readouterr().out)) == ["values[addmm(alpha)]", "values[addmm(beta)]"]


@pytest.mark.parametrize(("onnx_pass", "nodes"), [("fuse", 2), ("drop_beta", 1)])
def test_a_fault_of_a_pass_comes_as_a_graph_in_text(mine, capsys, onnx_pass, nodes):
    aimed = [*FUZZ, "--uses=BatchNormalization", "--programs=80"]
    assert main([*aimed, f"--pass=mine:{onnx_pass}"]) == 1
    assert len(found(capsys.readouterr().out)) == 1
    [script] = Path("onnxconform-findings").resolve().glob("*/graph.py")
    assert len(re.findall(r"^ +v_\d+ = (?!Constant)", script.read_text(), re.M)) == nodes
    blocked = "import runpy, sys; sys.modules.update(torch=None, onnxconform=None)"
    command = [sys.executable, "-c", f"{blocked}; runpy.run_path({str(script)!r})"]
    assert b"AssertionError" in subprocess.run(command, capture_output=True).stderr
    (mine / "mended").touch()
    assert subprocess.run(command).returncode == 0


@pytest.mark.parametrize(("exporter", "status"), [("wrapper", 0), ("worse", 1)])
def test_a_wrapper_inherits_only_what_the_built_in_exporter_does_too(
    mine, capsys, exporter, status
):
    options = [f"--exporter=wrapping:{exporter}", "-n=1", "--uses=aten.atan2", "--programs=24"]
    assert main(["fuzz", *options]) == status
    output = capsys.readouterr().out
    assert found(output) == ["values[atan2]"] * status
    assert status or "0 known faults" not in output


def test_an_entry_for_a_pass_cancels_a_shipped_finding(mine, capsys):
    entry = 'cases = ["Fuzz::*atan2*"]\nverdict = "pass"\nreason = "We have mended it."\n'
    (mine / "known.toml").write_text(f"format = 1\n[[known]]\n{entry}")
    options = ["fuzz", "--exporter=torchscript", "-n=1", "--uses=aten.atan2", "--programs=24"]
    assert main([*options, "--baseline=known.toml"]) == 1
    assert any("atan2" in each for each in found(capsys.readouterr().out))


@pytest.mark.extended
@pytest.mark.parametrize(
    ("operator", "file", "right", "wrong"),
    [
        (
            "BatchNormalization",
            "rewriter/rules/common/_fuse_batchnorm.py",
            "var + eps",
            "var + 1e-5",
        ),
        ("Gemm", "rewriter/rules/common/_fuse_batchnorm.py", "gemm_beta * original", "original"),
    ],
)
def test_a_slip_in_onnxscript_is_one_finding(tmp_path, operator, file, right, wrong):
    installed = Path(importlib.util.find_spec("onnxscript").origin).parent
    planted = Path(shutil.copytree(installed, tmp_path / "onnxscript"), file)
    if right not in planted.read_text():
        pytest.skip("this onnxscript has other code there")
    planted.write_text(planted.read_text().replace(right, wrong))
    paths = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-m", "onnxconform", "fuzz", "--exporter=dynamo", "--programs=150"]

    def fuzz(option):
        return subprocess.run(
            [*command, f"--uses={operator}", option],
            env={**os.environ, "PYTHONPATH": paths},
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )

    assert len(found(fuzz("--record=known.toml").stdout)) == 1
    assert fuzz("--baseline=known.toml").returncode == 0
