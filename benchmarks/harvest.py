"""What the suite's passing cases export and run, gathered by a backend that takes notes."""

from __future__ import annotations

import hashlib
import json
import os
import pickle
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx

from onnxconform.backends.onnxruntime import load
from onnxconform.core.target import Target
from onnxconform.plugin.case_ids import without_target

_FOLDER = "ONNXCONFORM_HARVEST"
_BACKEND = "harvest:backend"
RANDOM = ("Random", "Bernoulli", "Multinomial", "Dropout")


@dataclass
class Specimen:
    test: str
    model: onnx.ModelProto
    runs: list[tuple[dict[str, Any], list[Any]]] = field(default_factory=list)

    @property
    def is_random(self) -> bool:
        return any(node.op_type.startswith(RANDOM) for node in self.model.graph.node)


def backend(request: Any) -> Any:
    session = load(request)
    specimen = Specimen(os.environ["PYTEST_CURRENT_TEST"].removesuffix(" (call)"), request.model)
    name = hashlib.sha256(specimen.test.encode()).hexdigest()

    def run(feeds: dict[str, Any]) -> Any:
        outputs = session(feeds)
        specimen.runs.append((feeds, outputs))
        Path(os.environ[_FOLDER], f"{name}.pickle").write_bytes(pickle.dumps(specimen))
        return outputs

    return run


def gather(folder: Path, exporter: str, opset: int, selection: str) -> None:
    """Run the selected cases, adding to what the folder holds."""
    folder.mkdir(parents=True, exist_ok=True)
    results = folder / f"{len(list(folder.glob('*.jsonl'))):04}.jsonl"
    options = ["--exporter", exporter, "--opset", str(opset), "--backend", _BACKEND]
    # A case that fails catches nothing, and the one with an empty batch takes seconds to do so.
    selection = f"({selection or 'Test'}) and not TestNodes and not empty_batch"
    options += ["--results", str(results), "-k", selection]
    subprocess.run(
        [sys.executable, "-m", "onnxconform", "run", *options],
        cwd=Path(__file__).parent,
        env=os.environ | {_FOLDER: str(folder)},
        capture_output=True,
    )


def specimens(folder: Path, exporter: str, opset: int) -> list[Specimen]:
    """Those of the cases that passed, smallest first."""
    target = Target(exporter, opset, backend=_BACKEND)
    lines = [
        json.loads(line)
        for results in sorted(folder.glob("*.jsonl"))
        for line in results.read_text().splitlines()[1:]
    ]
    verdicts = {line["case"]: line["verdict"] for line in lines}
    found = []
    for file in folder.glob("*.pickle"):
        specimen = pickle.loads(file.read_bytes())
        specimen.test = without_target(specimen.test.partition("::")[2], target)
        if verdicts.get(specimen.test) == "pass":
            specimen.model = onnx.shape_inference.infer_shapes(specimen.model)
            found.append(specimen)
    return sorted(found, key=lambda specimen: (len(specimen.model.graph.node), specimen.test))
