"""What users get: the package built, and installed far from this checkout."""

import os
import shutil
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.extended

ROOT = Path(__file__).parents[1]
SOME_CASES = ("-k", "TestConstantFolding or (TestModels and torchscript)")


def run(*command, cwd, **environment):
    done = subprocess.run(
        command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """By way of a source archive, so that one is tested too."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", folder, ROOT, cwd=folder)
    [built] = folder.glob("*.whl")
    return built


def test_the_wheel_has_every_file_under_one_name(wheel):
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    tracked = run("git", "ls-files", "src", "model_defs", cwd=ROOT).splitlines()
    assert packed == {f"onnxconform/{name.removeprefix('src/onnxconform/')}" for name in tracked}


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_suite_runs_in_an_empty_folder(source, wheel, tmp_path):
    home, empty = tmp_path / "venv", tmp_path / "empty"
    empty.mkdir()
    venv.create(home)
    scripts = home / ("Scripts" if sys.platform == "win32" else "bin")
    requirement = wheel if source == "wheel" else f"git+{ROOT.as_uri()}"
    pip = (sys.executable, "-m", "pip", "--python", home)
    run(*pip, "install", "torch==2.13.0", requirement, cwd=empty)

    assert " passed" in run(scripts / "onnxconform", "run", "-Werror", *SOME_CASES, cwd=empty)
    suite = ("--pyargs", "onnxconform.suite", "--onnx-exporter=torchscript")
    assert " passed" in run(scripts / "pytest", *suite, *SOME_CASES, cwd=empty)
    lookup = "from importlib.util import find_spec as f; print(f('model_defs'), f('tests'))"
    assert run(scripts / "python", "-c", lookup, cwd=empty).split() == ["None", "None"]
    shutil.rmtree(home)


def test_the_downstream_example(wheel, tmp_path):
    example = shutil.copytree(ROOT / "examples" / "downstream", tmp_path / "downstream")
    tox = (sys.executable, "-m", "tox")
    output = run(*tox, cwd=example, ONNXCONFORM=str(wheel))
    assert "static-opset17" in output
    assert "static-opset18" in output
    assert "onnxconform: static at opset 17" in output
    assert "dynamo" not in output
    assert " xfailed" in output
    assert "matches no case" not in output
    shutil.rmtree(example / ".tox")
