"""Running the command and bundles' scripts as a user would, in a process of their own."""

import json
import os
import shlex
import subprocess
import sys

_PROGRAM = """
import runpy, sys
sys.modules.update(dict.fromkeys(sys.argv.pop(1).split()))
first = sys.argv.pop(1)
(runpy.run_path if first.endswith(".py") else runpy.run_module)(first, run_name="__main__")
"""


def python(program, *arguments, cwd, without=""):
    """A script or a module, with the packages named in `without` made impossible to import."""
    command = [sys.executable, "-c", _PROGRAM, without, str(program), *map(str, arguments)]
    # A module that a test has just mended may have the size and the time of the old one.
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)


def onnxconform(*arguments, cwd, without=""):
    return python("onnxconform", *arguments, cwd=cwd, without=without)


def words_of(command):
    """As the platform's shell reads it."""
    return shlex.split(command.replace("\\", "\\\\") if sys.platform == "win32" else command)


def results_in(file):
    """By case."""
    return {line["case"]: line for line in map(json.loads, file.read_text().splitlines()[1:])}
