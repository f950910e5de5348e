import contextlib
import os
import subprocess
import sys

import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, max_examples=50, deadline=None, database=None)
settings.load_profile("seeded")
if "PYTEST_XDIST_WORKER" in os.environ:  # Threads that wait for a busy core spin for a long time.
    torch.set_num_threads(1)

LIST_CASES = """
import importlib.machinery, importlib.util, sys, pytest, torch

def refuse(*args, **kwargs):
    raise AssertionError("a model is built during collection")

class Lister:
    def pytest_collection_finish(self, session):
        from onnxconform.plugin.collector import COLLECTED_CASES
        print("", *(f"case {case}" for case in session.config.stash[COLLECTED_CASES]), sep="\\n")

torch.nn.Module.__init__ = refuse
# An empty one will do, since no case id may depend on it.
spec = importlib.machinery.ModuleSpec("transformers", None)
sys.modules["transformers"] = importlib.util.module_from_spec(spec)
options = ["--collect-only", "-qq", "--pyargs", "onnxconform.suite", "--onnx-architectures"]
sys.exit(pytest.main([*options, "--onnx-nodes"], [Lister()]))
"""


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["torchscript", "dynamo"])
def exporter(request):
    return request.param


@pytest.fixture
def links(tmp_path_factory):
    """Windows makes symbolic links only with a privilege, and Wine only says that it has."""
    link = tmp_path_factory.mktemp("links") / "link"
    with contextlib.suppress(OSError):
        link.symlink_to(__file__)
    if not link.exists():
        pytest.skip("needs symbolic links")


@pytest.fixture
def project(pytester, monkeypatch):
    """A folder in which pytest runs in this process, which saves importing torch again."""
    folder = str(pytester.path)

    class ForgetsOnlyTheProject:
        # pytester would also drop torch's lazy imports, which cannot be imported twice.
        def __init__(self, preserve=None):
            pass

        def restore(self):
            for name, module in list(sys.modules.items()):
                if str(getattr(module, "__dict__", {}).get("__file__")).startswith(folder):
                    del sys.modules[name]

    monkeypatch.setattr("_pytest.pytester.SysModulesSnapshot", ForgetsOnlyTheProject)
    monkeypatch.setattr(pytester._sys_modules_snapshot, "restore", ForgetsOnlyTheProject().restore)
    return pytester


@pytest.fixture(scope="session")
def shipped_cases(tmp_path_factory):
    command = [sys.executable, "-c", LIST_CASES]
    done = subprocess.run(
        command, capture_output=True, text=True, cwd=tmp_path_factory.mktemp("cwd")
    )
    assert done.returncode == 0, done.stdout
    return {line[5:] for line in done.stdout.splitlines() if line.startswith("case ")}
