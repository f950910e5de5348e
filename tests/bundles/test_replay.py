"""Test data that others wrote."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from onnxconform.cli import main

ONNXS_OWN = Path(onnx.__file__).parent / "backend" / "test" / "data" / "simple"


def folder_of(path, graph, inputs, outputs, model_file="model.onnx"):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 18]> {graph}')
    onnx.save(model, path / model_file)
    (path / "test_data_set_0").mkdir()
    for kind, protos in (("input", inputs), ("output", outputs)):
        for index, proto in enumerate(protos):
            (path / "test_data_set_0" / f"{kind}_{index}.pb").write_bytes(proto.SerializeToString())
    return str(path)


def floats(*values):
    return numpy_helper.from_array(np.float32(values))


@pytest.mark.parametrize(
    "name",
    ["expand_shape_model1", "sequence_model4", "shrink", "strnorm_model_nostopwords_nochangecase"],
)
def test_onnxs_own_cases_pass(name):
    assert main(["replay", str(ONNXS_OWN / f"test_{name}"), "--backend=reference"]) == 0


def test_wrong_text_is_a_mismatch(tmp_path, capsys):
    shutil.copytree(ONNXS_OWN / "test_strnorm_model_nostopwords_nochangecase", tmp_path / "case")
    wrong = numpy_helper.from_array(np.array(["monday", "friday"], object))
    onnx.save_tensor(wrong, tmp_path / "case" / "test_data_set_0" / "output_0.pb")
    assert main(["replay", str(tmp_path / "case"), "--backend=reference"]) == 1
    assert "got 'tuesday', expected 'friday'" in capsys.readouterr().out


def test_unnamed_inputs_go_by_number_and_the_model_may_have_any_name(tmp_path):
    names = [f"x{n}" for n in range(11)]
    inputs = ", ".join(f"float[1] {name}" for name in names)
    graph = f"g ({inputs}) => (float[11] y) {{ y = Concat <axis = 0> ({', '.join(names)}) }}"
    folder = folder_of(tmp_path, graph, map(floats, range(11)), [floats(*range(11))], "net.onnx")
    assert main(["replay", folder]) == 0


@pytest.mark.parametrize(("last", "status"), [(2, 0), (3, 1)])
def test_sequences_and_optionals(tmp_path, last, status):
    graph = """
    g (seq(float[1]) s, optional(float[1]) o, float[1] x) => (seq(float[1]) t, bool has) {
        t = SequenceInsert(s, x)
        has = OptionalHasElement(o)
    }"""
    one = np.float32([1])
    inputs = [numpy_helper.from_list([one]), numpy_helper.from_optional(None, dtype=1), floats(2)]
    outputs = [numpy_helper.from_list([one, one * last]), numpy_helper.from_array(np.array(False))]
    assert main(["replay", folder_of(tmp_path, graph, inputs, outputs)]) == status


def test_a_stated_tolerance_holds(tmp_path):
    graph = "g (float[1] x) => (float[1] y) { y = Neg(x) }"
    folder = folder_of(tmp_path, graph, [floats(1)], [floats(-1.01)])
    assert main(["replay", folder]) == 1
    (tmp_path / "data.json").write_text(json.dumps({"rtol": 0.02, "atol": 1e-7}))
    assert main(["replay", folder]) == 0


@pytest.mark.parametrize("backend", ["onnxruntime", "reference", "onnxruntime.backend"])
@pytest.mark.parametrize("names", [("", ""), ("x", ""), ("x", "w")])
def test_a_data_set_may_override_an_initializer(tmp_path, backend, names):
    graph = "g (float[1] x, float[1] w) => (float[1] y) <float[1] w = {1}> { y = Mul(x, w) }"
    inputs = [floats(2), floats(3)]
    inputs[0].name, inputs[1].name = names
    folder = folder_of(tmp_path, graph, inputs, [floats(6)])
    assert main(["replay", folder, f"--backend={backend}", "--no-isolation"]) == 0


def test_a_crash_is_reported(tmp_path, capsys):
    graph = "g (float[1] x) => (float[1] y) { y = Abs(x) }"
    folder = folder_of(tmp_path, graph, [floats(2)], [floats(2)])
    assert main(["replay", folder, "--backend=broken:segfault"]) == 1
    assert capsys.readouterr().out.startswith("crash: the process was killed by SIGSEGV during")
