import os
import re
import subprocess
import sys

import broken
import pytest
import torch

import onnxconform as oc
from onnxconform.isolation import processes
from onnxconform.isolation.supervisor import stop_worker

pytestmark = pytest.mark.skipif(not processes.CAN_FORK, reason="only Linux has the fork server")

LOGGING_IMPORTS = """
import sys

def note(event, arguments):
    if event == "import" and arguments[0] == "torch._tensor":
        print("torch", file=open(__file__ + ".log", "a"))

sys.addaudithook(note)
"""
CRASHING = "import os\ndef crash(model): os.abort()"
THREE_CASES = ("--exporter=torchscript", "-k", "test_slice[ and (closed or open_st)")


def python(folder, *arguments):
    """What it prints, and how often it and its descendants have imported torch."""
    (folder / "sitecustomize.py").write_text(LOGGING_IMPORTS)
    (folder / "crashing.py").write_text(CRASHING)
    done = subprocess.run(
        [sys.executable, *arguments],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": str(folder)},
        capture_output=True,
        text=True,
        timeout=300,
    )
    return done.stdout + done.stderr, len((folder / "sitecustomize.py.log").read_text().split())


def test_a_run_imports_torch_once_whatever_crashes(tmp_path):
    command = ("-m", "onnxconform", "run", "-n8", "--pass=crashing:crash", *THREE_CASES)
    printed, imports = python(tmp_path, *command)
    assert "3 workers [3 items]" in printed
    assert re.search(r"3 x crash.*SIGABRT during the pass crashing:crash", printed)
    assert imports == 1


def test_the_targets_of_one_case_need_no_worker(tmp_path):
    options = ("-n8", "--exporter=torchscript", "--opset=17,18", "-k", "::test_slice[closed]")
    printed, imports = python(tmp_path, "-m", "onnxconform", "run", *options)
    assert "2 passed" in printed
    assert "worker" not in printed
    assert imports == 1


CALLER = """
import os, signal, psutil, torch, crashing, onnxconform as oc
torch.set_num_threads(2)
x = torch.randn(512, 512)
x @ x

def check(*passes):
    model = lambda x: x @ x
    print(oc.check(model, x, exporter="torchscript", passes=passes, timeout=120).verdict)

for _ in range(2):
    check(crashing.crash)
check()
"""


def test_a_caller_that_has_used_threads_is_not_forked_and_pays_for_one_more_import(tmp_path):
    printed, imports = python(tmp_path, "-c", CALLER)
    assert (printed.split(), imports) == (["crash", "crash", "pass"], 2)


def test_checks_go_on_when_the_server_is_killed(tmp_path):
    killing = """
[server] = psutil.Process().children()
server.kill()
server.wait()
for _ in range(2):
    check(crashing.crash)
check()
"""
    printed, _ = python(tmp_path, "-c", CALLER + killing)
    assert printed.split() == ["crash", "crash", "pass"] * 2


@pytest.mark.parametrize(
    ("module", "is_forked"),
    [
        ("", True),
        ("raise RuntimeError", False),
        # No GPU is at hand, so the module's own file stands in for one.
        ("fork_server._GPU_DEVICES = __file__; device = open(__file__)", False),
    ],
    ids=["harmless", "half imported", "starts a GPU"],
)
def test_a_server_that_an_import_has_spoilt_starts_its_children_afresh(tmp_path, module, is_forked):
    (tmp_path / "mine.py").write_text(f"from onnxconform.isolation import fork_server\n{module}")
    program = """
from onnxconform.isolation.processes import start_python
code = "import atexit, sys;"
code += "atexit.register(print, 'onnxconform' in sys.modules, sys.argv[1], input())"
code += "; sys.exit(3)"
child = start_python(code, ["argument"], modules=["mine"])
child.stdin.write(b"line\\n")
child.stdin.close()
print(child.stdout.read().decode(), child.wait())
"""
    (tmp_path / "sitecustomize.py.log").touch()
    printed, _ = python(tmp_path, "-c", program)
    assert printed.split() == [str(is_forked), "argument", "line", "3"]


def test_where_there_is_no_fork_a_process_is_spawned(monkeypatch):
    stop_worker()
    monkeypatch.setattr(processes, "CAN_FORK", False)
    monkeypatch.delattr(processes, "_forked")
    options = {"exporter": "torchscript", "isolate": True}
    result = oc.check(torch.exp, torch.ones(2), passes=broken.segfault, **options)
    assert "killed by SIGSEGV during the pass" in result.message
