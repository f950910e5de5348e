"""Every node case, end to end. A run without onnxconform must end alike."""

import copy

import numpy as np
import onnx
import onnx.reference
import onnxruntime
import pytest
from commands import onnxconform, results_in
from onnx import TensorProto, helper, numpy_helper
from onnx.backend.test.runner import Runner

from onnxconform.nodes.cases import generated_cases
from onnxconform.nodes.open_results import dropped_share, with_settled_results
from onnxconform.nodes.opsets import at_opset

pytestmark = pytest.mark.extended

# It returns what each case expects, with the largest value of the last output a little off.
ASTRAY = """
import numpy as np
from onnxconform.graph.values import flat_arrays
from onnxconform.nodes.cases import generated_cases
from onnxconform.nodes.open_results import with_settled_results

def load(request):
    [case] = (x for x in generated_cases() if x.model.graph.name == request.model.graph.name)
    outputs = with_settled_results(case).outputs
    arrays = [x for x in flat_arrays(outputs) if x.size]
    if not arrays:
        return lambda feeds: [*outputs, np.zeros(1)]
    x = arrays[-1]
    def astray(value):
        if isinstance(value, list):
            return list(map(astray, value))
        if value is not x:
            return value
        place = 0 if x.dtype == object else np.abs(x.astype(float)).argmax()
        y, right = x.copy(), x.flat[place]
        others = ["?"] if x.dtype == object else [float(right) * 1.05, 0, 1]
        with np.errstate(all="ignore"):
            others = (np.array(each).astype(x.dtype) for each in others)
            y.flat[place] = next(each for each in others if each != right and each == each)[()]
        return y
    return lambda feeds: astray(list(outputs))
"""


def flat(value):
    """ONNX's runner cannot compare sequences that hold scalars."""
    if isinstance(value, list | tuple):
        return [array for item in value for array in flat(item)]
    if value is None:
        return []
    return [np.asarray(value, object if np.asarray(value).dtype.kind == "U" else None)]


def is_foreign(value):
    return isinstance(value, np.ndarray) and value.dtype.type.__module__ != "numpy"


def with_numpys_types(model, feeds, outputs):
    """For onnxruntime's plain `run`: other inputs become initializers, and outputs are cast."""
    model, outputs = copy.deepcopy(model), list(outputs)
    graph = model.graph
    model.ir_version = max(model.ir_version, 4)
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
    model, feeds, expected = case.model, dict(case.inputs), case.outputs
    try:
        if backend == "reference":
            with np.errstate(all="ignore"):
                actual = onnx.reference.ReferenceEvaluator(model).run(None, feeds)
        else:
            model, feeds, expected = with_numpys_types(model, feeds, expected)
            actual = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)
    except Exception:
        return "error"
    try:
        tolerance = case.tolerance
        Runner.assert_similar_outputs(flat(expected), flat(actual), tolerance.rtol, tolerance.atol)
    except AssertionError:
        return "mismatch"
    return "pass"


def results_of(folder, *options):
    onnxconform("run", "--nodes", "--results=r", "--tb=no", *options, cwd=folder, without="torch")
    results = results_in(folder / "r")
    assert results.keys() == {case.id for case in generated_cases()}
    return results


@pytest.mark.parametrize(
    ("backend", "options"),
    [("onnxruntime", []), ("onnxruntime", ["--opset=28"]), ("reference", [])],
    ids=["onnxruntime", "onnxruntime-28", "reference"],
)
def test_no_verdict_is_ours(tmp_path, backend, options):
    results, ours = results_of(tmp_path, f"--backend={backend}", *options), []
    for case in generated_cases():
        verdict, opset = (results[case.id][key] for key in ("verdict", "opset"))
        if verdict != "skipped" and not dropped_share(case):
            outcome = verdict if verdict in ("pass", "mismatch") else "error"
            as_run = with_settled_results(at_opset(case, opset))
            if outcome != (plain := outcome_without_onnxconform(as_run, backend)):
                ours.append(f"{case.name}: {verdict}, but {plain} without onnxconform")
    assert not ours, "\n".join(ours)


def test_every_case_can_fail(tmp_path):
    (tmp_path / "astray.py").write_text(ASTRAY)
    results = results_of(tmp_path, "--backend=astray:load", "--record=known.toml")
    assert {case: x["verdict"] for case, x in results.items() if x["verdict"] != "mismatch"} == {}


@pytest.mark.parametrize("options", [[], ["--opset=23"]], ids=["usual", "23"])
def test_nine_in_ten_operators_up_to_opset_23_pass_on_onnxruntime(tmp_path, options):
    results = results_of(tmp_path, *options).values()
    passed = {name for x in results if x["verdict"] == "pass" for name in x["operators"]}
    names = {schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain}
    standard = {name for name in names if onnx.defs.has(name, 23)}
    assert len(passed & standard) >= 0.9 * len(standard)
