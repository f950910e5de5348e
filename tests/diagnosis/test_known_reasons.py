"""A report on a model that no baseline names quotes the shipped entry that describes its fault."""

import inspect
import io
import runpy
from pathlib import Path

import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional
from written_examples import program

import onnxconform
from onnxconform.backends.interface import Backend
from onnxconform.baselines.entries import Baseline, shipped_baselines
from onnxconform.baselines.recording import record_baseline
from onnxconform.core.errors import UsageError
from onnxconform.core.places import Frozen
from onnxconform.core.target import Target
from onnxconform.diagnosis.known_faults import OF_NUMBERS, OF_TENSORS
from onnxconform.exporters.torchscript import TorchScriptExporter
from onnxconform.results.records import Record

pytestmark = pytest.mark.filterwarnings("ignore")
TESTS = Path(__file__).parents[1]
TINY = "`add`: a constant as small as 1e-8"
FLOOR = "`//`: a negative quotient"
INTEGERS = torch.tensor([[-7, 5, 9], [3, -1, -4]])
WITH_A_ZERO_ROW = torch.tensor([[1.0, -2, 3], [0, 0, 0]])


class Model(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def pixel_norm(x):
    return x * torch.rsqrt(x.pow(2).mean(1, keepdim=True) + 1e-8)


def bucket(x):
    return (x // 2 + 4) * 3


def angle(x):
    return torch.atan2(x[0], x[1])


def summed_windows(x):
    return functional.avg_pool2d(x.relu(), 2, divisor_override=1).flatten(1)


def gate(x):
    return x.exp() if x.sum() > 0 else x * 2


def mixed(x):
    return (x @ x.t() + 1e-5).sum(1)


def ramp(*shape):
    return torch.linspace(-1, 2, torch.Size(shape).numel()).reshape(shape)


def checked(function, x, **options):
    return onnxconform.check(Model(function).eval(), (x,), **{"probe": False} | options)


def exported(function, x, exporter):
    model, stream = Model(function).eval(), io.BytesIO()
    if exporter == "dynamo":
        return torch.onnx.export(model, (x,), dynamo=True, verbose=False).model_proto
    torch.onnx.export(model, (x,), stream, dynamo=False)
    return onnx.load_from_string(stream.getvalue())


def verified(file, function, x):
    return onnxconform.verify(file, Model(function).eval(), (x,), probe=False)


def swapping(old, new):
    def swap(model):
        next(node for node in model.graph.node if node.op_type == old).op_type = new
        return model

    return swap


def assert_claims_nothing(result, operator):
    assert result.verdict == "mismatch"
    assert [place.what for place in result.places] == [operator]
    assert result.known_fault == ""


@pytest.mark.parametrize(
    ("exporter", "function", "x", "reason"),
    [
        ("dynamo", pixel_norm, WITH_A_ZERO_ROW, TINY),
        ("dynamo", summed_windows, ramp(2, 3, 4, 4), "divisor_override is ignored"),
        ("dynamo", lambda x: (x * 1e-4).expm1() * 1e6, ramp(9), "`exp(x) - 1`"),
        ("dynamo", lambda x: (x + 1).median(1).values, ramp(2, 3), "median have no translation"),
        ("torchscript", bucket, INTEGERS, FLOOR),
        ("torchscript", summed_windows, ramp(2, 3, 4, 4), "divisor_override is ignored"),
        ("torchscript", lambda x: x.cos().roll(7, 1) + x, ramp(2, 5), "a shift larger than"),
        ("torchscript", lambda x: (x > 0).cumsum(1), ramp(2, 3), "Booleans go uncast into CumSum"),
        ("torchscript", lambda x: functional.gelu(x * 2), ramp(4).double(), "no float64 Erf"),
    ],
)
def test_the_report_gives_the_reason(exporter, function, x, reason):
    result = checked(function, x, exporter=exporter)
    assert reason in result.known_fault
    assert f"\nknown fault: {result.known_fault}" in str(result)


def test_a_frozen_branch_is_known():
    result = checked(gate, ramp(4), exporter="torchscript", test_with_inputs=[(-ramp(4),)])
    assert result.known_fault.startswith("`if`: a test of a tensor's values")


@pytest.mark.parametrize(
    ("y", "x", "reason"),
    [
        (0.0, -3.0, "on the negative x axis"),
        (5.0, -0.0, "where x is negative zero"),
        (0.0, 0.0, "at the origin"),
        (torch.inf, -torch.inf, "one infinity by the other"),
    ],
)
def test_the_wrong_element_tells_an_operators_faults_apart(y, x, reason):
    # The other points have a zero, a negative number and an infinity too, and come out right.
    points = torch.tensor([[0, 1, y, torch.inf], [2, -1, x, 1]])
    result = onnxconform.check(
        lambda y, x: y.atan2(x), tuple(points), exporter="torchscript", probe=False
    )
    assert reason in result.known_fault


@pytest.mark.parametrize(
    ("exporter", "function", "x", "reason"),
    [("dynamo", pixel_norm, WITH_A_ZERO_ROW, TINY), ("torchscript", bucket, INTEGERS, FLOOR)],
)
def test_a_file_has_the_faults_of_the_exporter_that_wrote_it(exporter, function, x, reason):
    file = exported(function, x, exporter)
    assert verified(file, function, x).known_fault.startswith(reason)
    file.producer_name = "another exporter"
    result = verified(file, function, x)
    assert (result.verdict, result.known_fault) == ("mismatch", "")


@pytest.mark.parametrize(
    ("old", "new", "operator"),
    [
        ("Add", "Mul", "aten.add"),
        ("MatMul", "Add", "aten.matmul"),
        ("ReduceSum", "ReduceMax", "aten.sum"),
    ],
)
@pytest.mark.parametrize("exporter", ["dynamo", "torchscript"])
def test_a_fault_in_an_edited_file_is_not_known(exporter, old, new, operator):
    file = swapping(old, new)(exported(mixed, ramp(3, 3), exporter))
    if new == "ReduceMax":  # It takes its axes as an input only from here.
        file.opset_import[0].version = max(file.opset_import[0].version, 18)
    assert_claims_nothing(verified(file, mixed, ramp(3, 3)), operator)


def test_nor_is_the_removal_of_a_larger_constant():
    def function(x):
        return (x.abs() + 1e-5).log()

    file = exported(lambda x: x.abs().log(), WITH_A_ZERO_ROW, "dynamo")
    assert_claims_nothing(verified(file, function, WITH_A_ZERO_ROW), "aten.add")


def test_nor_is_another_fault_in_an_operator_that_has_known_ones():
    file = swapping("Atan", "Tanh")(exported(angle, ramp(2, 6) + 2, "torchscript"))
    assert_claims_nothing(verified(file, angle, ramp(2, 6) + 2), "aten.atan2")


def test_a_pass_is_to_blame_even_if_its_fault_is_like_a_known_one():
    def skip_the_addition(model):
        [node] = (node for node in model.graph.node if node.op_type == "Add")
        node.op_type = "Identity"
        del node.input[1]
        return model

    options = {"exporter": "dynamo", "do_constant_folding": False, "passes": [skip_the_addition]}
    result = checked(pixel_norm, WITH_A_ZERO_ROW, **options)
    assert result.blame == "optimizer"
    assert_claims_nothing(result, "aten.add")


def test_an_innocent_pass_hides_nothing():
    result = checked(bucket, INTEGERS, exporter="torchscript", passes=[lambda model: model])
    assert result.known_fault.startswith(FLOOR)


def test_a_subclass_has_the_faults_of_its_exporter_and_another_exporter_has_none():
    class Mine(TorchScriptExporter):
        pass

    assert checked(bucket, INTEGERS, exporter=Mine).known_fault.startswith(FLOOR)
    result = checked(bucket, INTEGERS, exporter=lambda request: TorchScriptExporter()(request))
    assert_claims_nothing(result, "aten.floor_divide")


def test_another_backend_has_none_of_onnxruntimes_faults():
    def total(x):
        return x.sum(0)

    x, inner = torch.tensor([2**55, 1]), Backend.resolve("onnxruntime").function
    assert "rounded to 53 bits" in checked(total, x, exporter="torchscript").known_fault
    result = checked(total, x, exporter="torchscript", backend=lambda request: inner(request))
    assert (result.verdict, result.known_fault) == ("mismatch", "")


def test_an_entry_holds_only_at_its_opsets():
    def function(x):
        return x <= 1

    x = torch.tensor([torch.nan, 2])
    file = exported(function, x, "torchscript")
    assert (
        "below opset 12"
        in checked(function, x, exporter="torchscript", opset_version=11).known_fault
    )
    [node] = (node for node in file.graph.node if node.op_type == "LessOrEqual")
    node.op_type, [output], node.output[0] = "Greater", list(node.output), "greater"
    file.graph.node.append(onnx.helper.make_node("Not", ["greater"], [output]))
    assert_claims_nothing(verified(file, function, x), "aten.le")


def parameters_of(operator):
    """As the tracer names them."""
    functions = [getattr(home, operator, None) for home in (torch, functional, torch.Tensor)]
    functions.append(getattr(torch.linalg, operator.removeprefix("linalg_"), None))
    stand_ins = torch.overrides.get_testing_overrides()
    for function in filter(inspect.isroutine, functions):
        if written := function if inspect.isfunction(function) else stand_ins.get(function):
            yield from inspect.signature(written).parameters
    packet = getattr(torch.ops.aten, operator, None)
    for overload in packet.overloads() if packet else ():
        yield from (each.name for each in getattr(packet, overload)._schema.arguments)


def test_each_trait_is_one_that_a_call_can_have():
    of_calls = {"input", "second", "operand", "fixed"}
    roots = of_calls | {"op", "line", "node", "result", "graph", "alias", "excess", "error"}
    roots |= {"differs", "removed", "resized"}
    steps = {*of_calls, *OF_TENSORS, *OF_NUMBERS, "length", "constant", "from"}
    not_in_aten = {"indexing", "assignment", "T", "_sym_sqrt", "__interpolate", *Frozen.__members__}
    entries = [e for baseline in shipped_baselines() for e in baseline.entries if e.when]
    assert entries
    for entry in entries:
        traits = [trait for either in entry.when for trait in either]
        named = {x for t in traits if t.path[-1] in ("op", "from") for x in t.values}
        operators = {name for name in named - not_in_aten if "." not in name}
        for name in operators:
            assert any(hasattr(x, name) for x in (torch.ops.aten, torch, functional)), entry.place
        parameters = {each for name in operators for each in parameters_of(name)}
        paths = [t.path for t in traits]
        paths += [x.split(".") for t in traits for x in t.values if x.partition(".")[0] in roots]
        for root, *rest in paths:
            assert root in roots | parameters, entry.place
            assert {*rest} <= steps | parameters, entry.place


def test_a_trait_that_cannot_be_read_is_refused():
    text = (
        'format = 1\n[[known]]\ncases = "a"\nverdict = "mismatch"\nreason = "b"\nwhen = ["dim < 0"]'
    )
    with pytest.raises(UsageError, match=r"line 6: a trait must be like"):
        Baseline.parse(text, Path("known.toml"))


def test_recording_keeps_the_key_in_each_part_of_an_entry(tmp_path):
    entry = 'cases = ["a", "b"]\nopsets = "9-10"\nverdict = "mismatch"\nreason = "c"'
    (path := tmp_path / "known.toml").write_text(
        f'format = 1\n[[known]]\n{entry}\nwhen = ["dim<0"]'
    )
    [before] = Baseline.read(path).entries
    record_baseline(path, [Record("a", Target("dynamo", 9), onnxconform.Verdict.PASS)], ["a", "b"])
    assert [entry.when for entry in Baseline.read(path).entries] == [before.when] * 2


@pytest.mark.extended
def test_no_written_example_gets_another_faults_reason():
    silent_errors = runpy.run_path(str(TESTS / "suite" / "test_silent_errors.py"))
    found = {"own": [], "none": [], "wrong": []}
    for row in silent_errors["rows"]():
        entry, exporter, opset = row.values
        if row.marks[0].args[0]:  # It was recorded with other versions.
            continue
        made = program(silent_errors["GENERATOR"]["REASON"].fullmatch(entry.reason)["example"])
        claim = made.checked(exporter=exporter, opset_version=opset).known_fault
        found["own" if claim == entry.reason else "wrong" if claim else "none"].append(row.id)
    print({key: len(ids) for key, ids in found.items()}, found["none"])
    assert found["wrong"] == []
    assert len(found["own"]) > 5 * len(found["none"])
