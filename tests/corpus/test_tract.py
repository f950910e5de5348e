"""A real runtime with many faults, as its maintainer would try it."""

import re
from pathlib import Path

import pytest
from commands import onnxconform

pytestmark = pytest.mark.extended
BACKEND = f"{Path(__file__).parents[2] / 'examples' / 'tract_backend.py'}:load"


def test_the_summary_is_short_and_the_operator_table_shows_its_wrong_celu(tmp_path):
    assert onnxconform("corpus", "c", "--exporter=torchscript", cwd=tmp_path).returncode == 0
    options = ["--corpus=c", f"--backend={BACKEND}", "--results=r.jsonl"]
    done = onnxconform("run", *options, cwd=tmp_path)
    assert done.returncode == 1
    assert 10 < len(done.stdout.partition("= onnxconform =")[2].splitlines()) <= 60
    report = onnxconform("report", "r.jsonl", "--by=operator", cwd=tmp_path).stdout
    assert re.search(r"(?m)^Celu .* mismatch \(float32\)", report)
    assert ", tract " in report
