"""Eager is held to full float32, and the caller's settings are put back."""

import pytest
from commands import python

PROGRAM = """
import torch, onnxconform as oc
backends, seen = torch.backends, set()
switches = (backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul, backends.mkldnn.matmul)

def settings():
    found = [each.fp32_precision for each in (backends, *switches)]
    for old in (lambda: backends.cudnn.allow_tf32, torch.get_float32_matmul_precision):
        try:
            found.append(old())
        except RuntimeError:
            found.append("refused")
    return tuple(found)

def model(x):
    seen.add(settings())
    return x @ x

%s
before = settings()
assert oc.check(model, torch.randn(4, 4), exporter="torchscript").ok
[during] = seen
assert set(during) <= {"none", "ieee", False, "highest"}, during
assert settings() == before, (settings(), before)
"""


@pytest.mark.parametrize(
    "setting",
    [
        "torch.set_float32_matmul_precision('medium'); backends.disable_global_flags()",
        "backends.fp32_precision = 'tf32'; backends.cudnn.rnn.fp32_precision = 'ieee'",
    ],
)
def test_float32_is_exact_during_a_check(tmp_path, setting):
    (tmp_path / "program.py").write_text(PROGRAM % setting)
    done = python("program.py", cwd=tmp_path)
    assert done.returncode == 0, done.stderr


def test_cudnn_still_follows_the_general_switch_after_a_check(tmp_path):
    after = """
oc.check(torch.nn.Conv1d(1, 1, 1), torch.ones(1, 1, 1))
backends.fp32_precision = "ieee"
assert [each.fp32_precision for each in switches] == follows, settings()
"""
    before = """
backends.fp32_precision = "ieee"
follows = [each.fp32_precision for each in switches]
backends.fp32_precision = "none"
"""
    (tmp_path / "program.py").write_text(PROGRAM % before + after)
    done = python("program.py", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
