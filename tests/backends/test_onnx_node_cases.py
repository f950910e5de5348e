"""ONNX's own node cases through `replay`. A run without onnxconform must end alike."""

import copy
import json
from collections import Counter

import numpy as np
import onnx
import onnx.backend.test.loader
import onnx.reference
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.backend.test.runner import Runner

from onnxconform.bundles.replay import replay

pytestmark = pytest.mark.extended

CONVERTERS = {
    "tensor_type": numpy_helper.from_array,
    "sequence_type": numpy_helper.from_list,
    "optional_type": numpy_helper.from_optional,
}


def as_array(value):
    if isinstance(value, TensorProto):
        return numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def write(case, folder):
    """As onnx's `backend-test-tools` wrote them, while its wheel still had these files."""
    folder.mkdir()
    onnx.save(case.model, folder / "model.onnx")
    (folder / "data.json").write_text(json.dumps({"rtol": case.rtol, "atol": case.atol}))
    graph = case.model.graph
    for number, (inputs, outputs) in enumerate(case.data_sets):
        (data := folder / f"test_data_set_{number}").mkdir()
        for kind, declared, values in (
            ("input", graph.input, inputs),
            ("output", graph.output, outputs),
        ):
            for position, (about, value) in enumerate(zip(declared, values, strict=False)):
                if not isinstance(value, onnx.TensorProto):
                    value = CONVERTERS[about.type.WhichOneof("value")](value, about.name)
                (data / f"{kind}_{position}.pb").write_bytes(value.SerializeToString())


def flat(value):
    """ONNX's runner cannot compare sequences that hold scalars."""
    if isinstance(value, list | tuple):
        return [array for item in value for array in flat(item)]
    return [] if value is None else [np.asarray(value)]


def is_foreign(value):
    return isinstance(value, np.ndarray) and value.dtype.type.__module__ != "numpy"


def with_numpys_types(model, feeds, outputs):
    """For onnxruntime's plain `run`: other inputs become initializers, and outputs are cast."""
    model, outputs = copy.deepcopy(model), list(outputs)
    graph = model.graph
    graph.initializer.extend(
        numpy_helper.from_array(x, n) for n, x in feeds.items() if is_foreign(x)
    )
    for position, value in enumerate(graph.output):
        if is_foreign(outputs[position]):
            wide, outputs[position] = f"wide_{position}", outputs[position].astype(np.float32)
            graph.node.append(helper.make_node("Cast", [value.name], [wide], to=TensorProto.FLOAT))
            value.name, value.type.tensor_type.elem_type = wide, TensorProto.FLOAT
    return model, {name: x for name, x in feeds.items() if not is_foreign(x)}, outputs


def outcome_without_onnxconform(case, backend):
    for inputs, outputs in case.data_sets:
        feeds = {v.name: as_array(x) for v, x in zip(case.model.graph.input, inputs, strict=False)}
        model, expected = case.model, list(map(as_array, outputs))
        try:
            onnx.checker.check_model(model)
            if backend == "reference":
                actual = onnx.reference.ReferenceEvaluator(model).run(None, feeds)
            else:
                model, feeds, expected = with_numpys_types(model, feeds, expected)
                actual = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)
        except Exception:
            return "error"
        try:
            Runner.assert_similar_outputs(flat(expected), flat(actual), case.rtol, case.atol)
        except AssertionError:
            return "mismatch"
    return "pass"


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    root = tmp_path_factory.mktemp("node")
    found = {root / case.name: case for case in onnx.backend.test.loader.load_node_model_tests()}
    for folder, case in found.items():
        write(case, folder)
    return found


@pytest.mark.parametrize("backend", ["onnxruntime", "reference"])
def test_no_failure_is_ours(cases, backend):
    verdicts, ours = Counter(), []
    for folder, case in cases.items():
        result = replay(folder, backend, None)
        verdicts[str(result.verdict)] += 1
        outcome = result.verdict if result.verdict in ("pass", "mismatch") else "error"
        if not result.ok and outcome != (plain := outcome_without_onnxconform(case, backend)):
            ours.append(f"{case.name}: {plain} without onnxconform, but {result}")
        elif result.ok and outcome_without_onnxconform(case, backend) == "mismatch":
            ours.append(f"{case.name}: a mismatch without onnxconform, but a pass")
    print(f"{backend}: {len(cases)} cases, {dict(verdicts)}")
    assert not ours, "\n".join(ours)
    assert verdicts["pass"] > len(cases) / 2
