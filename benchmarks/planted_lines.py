"""How often a fault at a random node is traced to the line that made the node.

    python benchmarks/planted_lines.py [--faults N] [--seed N] [-k TEXT] [--exporter NAME]

The models are those of `model_defs` and, if transformers is installed, its architectures. Each
exporter records the line of each node, which is taken out of the graph before `verify` sees it.
A fault is one of `faults.py`, or a result that is a tenth too large. Faults are drawn until N of
them have given a mismatch; a graph that no longer runs is another kind of failure.
"""

from __future__ import annotations

import argparse
import copy
import importlib.util
import random
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import onnx
import torch
from faults import Context, faults_in
from onnx import helper, numpy_helper

import onnxconform as oc
from onnxconform import model_defs
from onnxconform.suite.architectures.catalog import CATALOG
from onnxconform.suite.support import trained

FRAME = re.compile(r'^(.+)\((\d+)\): \S+$|File "(.+)", line (\d+)', re.MULTILINE)
NOT_THE_MODELS = (str(Path(torch.__file__).parent / "_")[:-1], "<")
MOST_DRAWS = 8
Subject = tuple[str, torch.nn.Module, dict[str, Any], dict[str, Any]]


def subjects() -> Iterator[Subject]:
    """Each with its arguments and its dynamic axes."""
    torch.manual_seed(0)
    images, tokens = torch.randn(2, 3, 12, 16), torch.randint(1, 11, (2, 5))
    cache = [(torch.randn(2, 3, 4, 4), torch.randn(2, 3, 4, 4)) for _ in range(2)]
    for model, arguments in (
        (model_defs.ResidualCnn(width=4, classes=5), {"images": images}),
        (model_defs.UpsamplingNetwork(width=4), {"images": images}),
        (model_defs.TextEncoder(11, 12, 3, layers=2), {"tokens": tokens}),
        (model_defs.CachedDecoder(11, 12, 3, 2), {"tokens": tokens, "cache": cache}),
        (
            model_defs.WordLanguageModel("gru", 11, 6),
            {"words": tokens, "state": torch.randn(2, 5, 6)},
        ),
    ):
        yield type(model).__name__, trained(model), arguments, {}
    for row in CATALOG if importlib.util.find_spec("transformers") else ():
        if row.is_installed:
            yield row.model_type, row.build(), row.example() | row.flags, row.dynamic_axes


def exported(subject: Subject, exporter: str) -> onnx.ModelProto | None:
    """With each node's whole stack. None if the export is not right."""
    _, model, arguments, axes = subject
    options = {"verbose": True} if exporter == "torchscript" else {}
    with mock.patch.object(torch.fx.proxy.TracerBase, "_filter_traceback_frames", lambda _, x: x):
        result = oc.check(
            model,
            kwargs=arguments,
            exporter=exporter,
            dynamic_axes=axes or None,
            export_options=options,
            probe=False,
            diagnose=False,
        )
    return result.model if result.ok else None


def line_of(node: onnx.NodeProto) -> str:
    stack = {entry.key: entry.value for entry in node.metadata_props}.get(
        "pkg.torch.onnx.stack_trace"
    )
    frames = [
        "{}:{}".format(*filter(None, each)) for each in FRAME.findall(stack or node.doc_string)
    ]
    for frame in reversed(frames) if stack else frames:
        if "/onnxconform/pytorch/" in frame:  # Further out is the code that asked for the export.
            break
        if not frame.startswith(NOT_THE_MODELS):
            return frame
    return ""


def with_a_fault(model: onnx.ModelProto, position: int, rng: random.Random) -> onnx.ModelProto:
    graph = (mutant := copy.deepcopy(model)).graph
    node, opset = graph.node[position], model.opset_import[0].version
    own = sorted(each for each in faults_in(model) if each.operator == node.op_type)
    fault = rng.choice([None, *(each for each in own if not each.kind.startswith("output"))])
    if fault:
        fault.change(node, Context(onnx.defs.get_schema(node.op_type, opset), opset, {}))
    else:
        result, node.output[0] = node.output[0], "right"
        graph.initializer.append(numpy_helper.from_array(np.float32(1.1), "factor"))
        graph.node.insert(position + 1, helper.make_node("Mul", ["right", "factor"], [result]))
    for each in graph.node:
        each.ClearField("doc_string")
        each.ClearField("metadata_props")
    del graph.value_info[:]
    mutant.doc_string = f"{node.name}: {fault.kind if fault else 'scaled'}"
    return mutant


def outcomes(subject: Subject, exporter: str, count: int, seed: int) -> Iterator[tuple[str, int]]:
    """How each fault was located, and the length of its report."""
    name, model, arguments, _ = subject
    if (right := exported(subject, exporter)) is None:
        print(f"  {name} is left out: its export by {exporter} is not right")
        return
    rng = random.Random(f"{seed} {name} {exporter}")
    lines = {n: line for n, node in enumerate(right.graph.node) if (line := line_of(node))}
    for position in rng.choices(list(lines), k=MOST_DRAWS * count):
        mutant = with_a_fault(right, position, rng)
        if (
            oc.verify(mutant, model, (), arguments, probe=False, diagnose=False).verdict
            != "mismatch"
        ):
            continue
        result = oc.verify(mutant, model, (), arguments, probe=False)
        found = re.match(r"(.+?:\d+): ", result.location)
        outcome = "no line" if not found else "right" if found[1] == lines[position] else "wrong"
        if outcome != "right":
            print(f"  {name}, {exporter}: {mutant.doc_string}, at {lines[position]}")
            print(
                "    " + "\n    ".join([*result.location.splitlines(), *result.notes]), flush=True
            )
        yield outcome, len(str(result))
        if not (count := count - 1):
            return


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=3, help="for each model and exporter")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("-k", default="", help="only the models whose name matches")
    parser.add_argument("--exporter", action="append", choices=["torchscript", "dynamo"])
    given = parser.parse_args()
    for exporter in given.exporter or ["torchscript", "dynamo"]:
        chosen = (subject for subject in subjects() if re.search(given.k, subject[0]))
        found = [x for each in chosen for x in outcomes(each, exporter, given.faults, given.seed)]
        counts = Counter(outcome for outcome, _ in found)
        print(f"{exporter}: {dict(counts)}, {counts['right'] / len(found):.1%} right")
        print(f"  longest report {max(length for _, length in found):,}", flush=True)
