import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
USERS_FILE = """\
import numpy as np
import torch
import onnxconform as oc

m, x = torch.nn.Linear(3, 2), torch.ones(3)
oc.check(m, x, opset_version=17, dynamic_axes={"input": [0]}, passes=["a:b"], probe="shapes")
oc.verify("m.onnx", m, x, rtol=None, providers=("cuda", {"use_tf32": "1"})).raise_for_failure()
oc.compare("a.onnx", b"", {"x": np.ones(3)}, diagnose=False)
oc.check(m, x, steps=2, feedback=lambda _, out: {"input": out}, test_with_inputs=iter([x]))
oc.check_generation(m, x, steps=3, exporter="dynamo", accept={"logits": oc.Accuracy(top1=0.9)})
oc.check(m, opset_verison=3)  # wrong
oc.run_model_test(m, x, opset_version="17")  # wrong
oc.export_testcase(m, x, "case", rtoll=0.1)  # wrong
oc.verify("m.onnx", m, x, opset_version=17)  # wrong
oc.compare("a.onnx", "b.onnx", training=True)  # wrong
oc.check_generation(m, x, dynamic_axes={})  # wrong
oc.TestCase().run_test(m, x, prob=False)  # wrong

def test_mine(conform: oc.Conform) -> None:
    conform(m, x, flatten=False)
    conform(m, x, flaten=False)  # wrong
    conform.export(m, x, flaten=False)  # wrong
    conform.draw(m, x, flaten=False)  # wrong
"""


def test_mypy_finds_the_wrong_options_in_a_users_file(tmp_path):
    (tmp_path / "mine.py").write_text(USERS_FILE)
    # mypy cannot follow an editable install. With the lint run's settings, its cache serves.
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", str(tmp_path / "mine.py")]
    environment = os.environ | {"MYPYPATH": "src"}
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, env=environment)
    errors = [
        line.partition("mine.py:")[2] for line in done.stdout.splitlines() if "error:" in line
    ]
    wrong = [n for n, line in enumerate(USERS_FILE.splitlines(), 1) if line.endswith("# wrong")]
    assert [int(error.partition(":")[0]) for error in errors] == wrong, done.stdout
    assert 'Unexpected keyword argument "opset_verison"' in errors[0]
