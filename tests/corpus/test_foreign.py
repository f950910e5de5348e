"""Test data that others wrote, as a corpus."""

import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from commands import onnxconform, results_in

from onnxconform.cli import main

ONNXS_OWN = Path(onnx.__file__).parent / "backend" / "test" / "data" / "simple"
NAMES = ("test_expand_shape_model1", "test_sequence_model4", "test_shrink")


@pytest.fixture
def data(tmp_path):
    for name in NAMES:
        shutil.copytree(ONNXS_OWN / name, tmp_path / "data" / "my set" / name)
    return tmp_path / "data"


def test_cases_go_by_their_paths_and_a_wrong_output_fails(data):
    wrong = onnx.numpy_helper.from_array(np.ones(5, np.float32))
    onnx.save_tensor(wrong, data / "my set" / "test_shrink" / "test_data_set_0" / "output_0.pb")
    done = onnxconform("run", "--corpus=data", "--results=r", "-n2", cwd=data.parent)
    assert done.returncode == 1
    verdicts = {case: line["verdict"] for case, line in results_in(data.parent / "r").items()}
    assert verdicts == {f"my set/{n}": "mismatch" if "shrink" in n else "pass" for n in NAMES}
    listed = onnxconform("list", "--corpus=data", "--uses=Expand", cwd=data.parent, without="torch")
    assert listed.stdout == "my set/test_expand_shape_model1\n"


@pytest.mark.parametrize("name", ["model.onnx", "test_data_set_0/output_0.pb"])
@pytest.mark.parametrize("length", [None, 0, 11])
def test_a_missing_or_cut_file_is_named(data, capsys, name, length):
    file = data / "my set" / "test_shrink" / name
    if length is None:
        file.unlink()
    else:
        file.write_bytes(file.read_bytes()[:length])
    assert main(["run", f"--corpus={data}", "-n1"]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert "test_shrink" in line
    assert file.name in line


def test_many_failures_with_one_cause_are_printed_once_and_still_named(tmp_path):
    for number in range(12):
        shutil.copytree(ONNXS_OWN / "test_shrink", tmp_path / "data" / f"case_{number}")
    (tmp_path / "mine.py").write_text("def load(request): raise NotImplementedError('no Shrink')")
    command = ["run", "--corpus=data", "--backend=mine:load", "-n1", "-rf"]
    brief, verbose = (onnxconform(*command, *v, cwd=tmp_path).stdout for v in ([], ["-v"]))
    assert (brief.count("\nrepeat: "), verbose.count("\nrepeat: ")) == (1, 12)
    assert brief.count("\nFAILED ") == 12
    assert "12 x no_kernel (blame: runtime): cannot load: " in brief


def test_a_folder_without_cases_is_no_pass(tmp_path, capsys):
    assert main(["run", f"--corpus={tmp_path}"]) == 2
    assert "holds no case" in capsys.readouterr().err
