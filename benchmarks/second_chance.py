"""Faults in random operators, put to the cases themselves, which judge by distribution."""

from __future__ import annotations

import json
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx
from faults import Fault

_PLAN = "ONNXCONFORM_PLAN"
_TEST_FILE = "import second_chance; globals().update(second_chance.test_classes())"


def caught_by_the_suite(
    exporter: str, opset: int, cases: Mapping[Fault, Sequence[str]]
) -> set[Fault]:
    """The faults with which one of their cases, all of which otherwise pass, is a mismatch."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "plan").write_bytes(pickle.dumps(dict(cases)))
        (folder / "test_planted.py").write_text(_TEST_FILE)
        options = [f"--onnx-exporter={exporter}", f"--onnx-opset={opset}", "--onnx-results=results"]
        subprocess.run(
            [sys.executable, "-m", "pytest", "--onnx-no-baseline", *options],
            cwd=folder,
            env=os.environ
            | {_PLAN: str(folder / "plan"), "PYTHONPATH": str(Path(__file__).parent)},
            capture_output=True,
        )
        _, *lines = map(json.loads, (folder / "results").read_text().splitlines())
    wrong = {(line["passes"][0], line["case"]) for line in lines if line["verdict"] == "mismatch"}
    return {
        fault
        for number, fault in enumerate(cases)
        if any((f"{__name__}:plant{number}", case) in wrong for case in cases[fault])
    }


def test_classes() -> dict[str, type]:
    """For each fault, a class that plants it and has only the tests of its cases."""
    from onnxconform import suite

    classes = {}
    for number, (fault, cases) in enumerate(
        pickle.loads(Path(os.environ[_PLAN]).read_bytes()).items()
    ):
        tests = {case.partition("::")[2].partition("[")[0] for case in cases}
        hidden = {name for name in dir(suite.TestAll) if name.startswith("test")} - tests
        attributes: dict[str, Any] = dict.fromkeys(hidden)
        attributes["passes"] = [_planter(fault, f"plant{number}")]
        classes[f"Test{number}"] = type(f"Test{number}", (suite.TestAll,), attributes)
    return classes


def _planter(fault: Fault, name: str) -> Any:
    def plant(model: onnx.ModelProto) -> onnx.ModelProto:
        mutant = fault.planted_in(onnx.shape_inference.infer_shapes(model))
        if mutant is None:
            return model
        for new, old in zip(mutant.graph.output, model.graph.output, strict=True):
            new.type.CopyFrom(old.type)
        return mutant

    plant.__name__ = name
    return plant
