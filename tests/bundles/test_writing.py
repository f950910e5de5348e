import json
import subprocess
import sys

import broken
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from commands import words_of
from torch import randn

import onnxconform as oc
from onnxconform.cli import main


def failing(folder, **options):
    args = (randn(2), torch.arange(1.0, 7).view(2, 3), torch.tensor([1.0, 10]))
    options = {"exporter": "torchscript", "passes": [broken.negate]} | options
    return oc.check(lambda unused, a, b: a * b[:, None], args, artifacts=folder, **options)


def test_a_bundle_is_plain_onnx_test_data(tmp_path):
    bundle = failing(tmp_path).bundle
    assert list(tmp_path.iterdir()) == [bundle]
    data = bundle / "test_data_set_0"
    inputs = [onnx.load_tensor(file) for file in sorted(data.glob("input_*.pb"))]
    feeds = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in inputs}
    [actual] = onnxruntime.InferenceSession(bundle / "model.onnx").run(None, feeds)
    expected = onnx.numpy_helper.to_array(onnx.load_tensor(data / "output_0.pb"))
    np.testing.assert_array_equal(actual, -expected)
    meta = json.loads((bundle / "meta.json").read_text())
    assert (meta["format"], meta["verdict"], meta["blame"]) == (1, "mismatch", "optimizer")
    assert meta["versions"]["onnx"] == onnx.__version__
    assert meta["command"] in (bundle / "report.md").read_text()


def test_a_pass_leaves_nothing_and_failures_do_not_overwrite_each_other(tmp_path):
    assert failing(tmp_path, passes=[]).bundle is None
    assert failing(tmp_path).bundle != failing(tmp_path).bundle
    assert len(list(tmp_path.iterdir())) == 2


def test_it_holds_the_generated_input_that_failed(tmp_path, capsys):
    model = lambda x: x if x.sum() > 0 else x * 2  # noqa: E731
    result = oc.check(model, torch.ones(2), exporter="torchscript", artifacts=tmp_path)
    assert main(["replay", str(result.bundle)]) == 1
    assert "got -1.0, expected -2.0" in capsys.readouterr().out


def test_a_crash_leaves_a_bundle_too(tmp_path):
    result = failing(tmp_path, passes=[], backend=lambda request: broken.segfault, isolate=True)
    assert result.verdict == "crash"
    assert main(["replay", str(result.bundle), "--backend=onnxruntime"]) == 0


def test_replay_imports_no_torch_and_takes_any_backend(tmp_path):
    backend = broken.backend_with_sigmoid_for_tanh
    result = oc.check(
        torch.tanh, randn(3), exporter="torchscript", backend=backend, artifacts=tmp_path
    )
    command = json.loads((result.bundle / "meta.json").read_text())["command"]
    assert main(words_of(command)[1:]) == 1
    assert main(["replay", str(result.bundle)]) == 2
    program = "import sys; sys.modules['torch'] = None; import onnxconform.__main__"
    command = [sys.executable, "-c", program, "replay", result.bundle, "--backend", "reference"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout.split("\n")[0], done.stderr) == (0, "pass", "")


def test_a_message_stays_text_in_the_report(tmp_path):
    def exporter(request):
        raise RuntimeError("\n```\n<script>")

    report = (failing(tmp_path, exporter=exporter).bundle / "report.md").read_text()
    assert "<script>" in report.split("````")[1]


@pytest.mark.parametrize(
    ("file", "content", "words"),
    [
        ("meta.json", '{"format": 2, "verdict": "crash"}', "has format 2"),
        ("meta.json", "{", "cannot read"),
        ("model.onnx", "junk", "cannot read"),
        ("test_data_set_0/input_0.pb", "junk", "cannot read"),
    ],
)
def test_a_damaged_bundle_is_a_usage_error(tmp_path, capsys, file, content, words):
    bundle = failing(tmp_path).bundle
    (bundle / file).write_text(content)
    assert main(["replay", str(bundle)]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert words in line
