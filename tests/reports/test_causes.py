"""Failures by cause and by operator."""

import re

import pytest
from commands import results_in
from runs import record, write

from onnxconform.cli import main
from onnxconform.reports.causes import by_cause
from onnxconform.reports.operators import charged_operators

FLOAT = ["float32"]
GRAPH = {"aten.celu": FLOAT, "aten.elu": [], "Add": FLOAT, "Celu": FLOAT, "Constant": FLOAT}
LOCATED = "out: 1 of 2 values differ\nlocation:\n  the first node\n  nodes: /model/Add_1 (Celu)"


def report(capsys, *arguments):
    main(["report", *map(str, arguments)])
    return capsys.readouterr().out


def unloadable(number, operator="Unique"):
    error = f'mine:load cannot load the model: Failed for node #{number} "/m/n_{number}" {operator}'
    message = (
        f"{error}\n\nCaused by:\n    0: Analysing\n    1: rank {[2] * (number % 3)} is unknown"
    )
    return record(f"TestA::test_{operator}{number}", "runtime_error", message=message)


def test_an_error_is_one_line_whatever_its_nodes_and_shapes_and_new_ones_lead(tmp_path, capsys):
    known = record("TestA::test_a", "crash", known=True, message="it died")
    wrong = record("TestB::test_b", "mismatch", blame="runtime", message=LOCATED, operators=GRAPH)
    results = write(tmp_path / "r", known, *map(unloadable, range(23)), unloadable(0, "If"), wrong)
    lines = report(capsys, results, "--markdown", tmp_path / "r.md").splitlines()
    found = [
        line.split(" (blame")[0].strip() for line in lines if re.search(r" x |failures:", line)
    ]
    assert found == [
        "New failures:",
        "1 x mismatch",
        "23 x runtime_error",
        "1 x runtime_error",
        "Known failures:",
        "1 x crash",
    ]
    assert any("Unique: rank [] is unknown; as in TestA::test_Unique0 on" in x for x in lines)
    items = re.findall(r"(?m)^(?:## |- \*\*)([^(*]+)", (tmp_path / "r.md").read_text())
    assert [item.strip() for item in items] == [each.rstrip(":") for each in found]


def test_errors_about_different_operators_are_different_causes():
    records = [
        record(f"{name}{n}", "unsupported", message=f"No function for '{name}'", operators=GRAPH)
        for name in ("aten.celu", "aten.mm", "Add", "Celu")
        for n in range(2)
    ]
    assert [len(cause.records) for cause in by_cause(records, known=False)] == [2, 2, 2, 2]


def test_wrong_values_are_one_cause_by_operator_or_else_by_test():
    records = [
        record("T::a", "mismatch", message=LOCATED, operators=GRAPH),
        record("T::b", "mismatch", message=LOCATED.replace("1 of 2", "5 of 9"), operators=GRAPH),
        *(
            record(case, "mismatch", message="out: 1 of 2 values differ")
            for case in ("c[0]", "c[1]", "d")
        ),
    ]
    groups = [[each.case for each in cause.records] for cause in by_cause(records, known=False)]
    assert groups == [["T::a", "T::b"], ["c[0]", "c[1]"], ["d"]]


def test_rare_wrong_results_leave_room_for_a_common_error(tmp_path, capsys):
    wrong = (record(f"TestB::test_{n}", "mismatch") for n in range(100))
    out = report(capsys, write(tmp_path / "r", *wrong, *map(unloadable, range(23))))
    assert "23 x runtime_error" in out


def test_many_causes_and_targets_fit_sixty_lines_unless_verbose(tmp_path, capsys):
    records = [
        record(f"Test{n}::test", "mismatch", opset=opset, known=n % 2 == 0)
        for n in range(200)
        for opset in range(7, 24)
    ]
    results = write(tmp_path / "r", *records)
    brief, verbose = report(capsys, results), report(capsys, results, "-v")
    assert len(brief.splitlines()) < 45
    assert "dynamo-opset7-23" in brief
    assert "1258 with 74 other causes" in brief
    assert (verbose.count(" x mismatch"), "| class" in verbose, "| class" in brief) == (200, 1, 0)


@pytest.mark.parametrize(
    ("blame", "message", "operators", "charged"),
    [
        ("runtime", LOCATED, GRAPH, ["Celu"]),
        ("exporter", LOCATED, GRAPH, ["Celu", "aten.celu"]),
        ("runtime", "out: 1 of 2 values differ", GRAPH, []),
        ("runtime", "out: 1 of 2 values differ", {"Celu": FLOAT, "Constant": FLOAT}, ["Celu"]),
        ("exporter", "out: 1 of 2 values differ", {"Mul": FLOAT}, []),
        ("runtime", 'no kernel for node "/model/Add" Celu', GRAPH, ["Celu"]),
        ("runtime", "Celu takes only a Constant", GRAPH, ["Celu"]),
        ("runtime", "Celu: 'c' is wrong\nlocation:\n  nodes: c (Constant)", GRAPH, ["Celu"]),
        ("runtime", f"{LOCATED}, c (Constant)", GRAPH, ["Celu"]),
        ("runtime", LOCATED.replace("Celu", "Constant"), GRAPH, ["Constant"]),
        ("exporter", "cannot export 'aten::elu'", GRAPH, ["aten.elu"]),
    ],
)
def test_who_is_charged(blame, message, operators, charged):
    failure = record("a", "mismatch", blame=blame, message=message, operators=operators)
    assert charged_operators(failure) == charged


def test_the_operator_table_charges_the_located_one_and_clears_none_of_the_others(tmp_path, capsys):
    wrong = record("a", "mismatch", blame="runtime", message=LOCATED, operators=GRAPH)
    right = record("b", operators={"Celu": ["float16"]})
    out = report(capsys, write(tmp_path / "r", wrong, right), "--by=operator")
    rows = [[cell.strip() for cell in line.split("|")] for line in out.splitlines()[2:4]]
    assert rows == [
        ["Celu", "dynamo-opset20", "1 mismatch (float32)", "1 (float16)", ""],
        ["Add", "dynamo-opset20", "", "", "1"],
    ]


def test_what_an_exporter_can_translate_and_no_case_reached(project, capsys, exporter):
    project.makepyfile("import torch\ndef test(conform): conform(torch.celu, torch.randn(2))")
    project.runpytest_inprocess(f"--onnx-exporter={exporter}", "--onnx-results=r")
    capsys.readouterr()
    listed = report(capsys, "r", "--by=operator").partition("that no case reached:")[2]
    names = set(re.findall(r"aten\.\w+", listed))
    assert {"aten.tanh", "aten.where"} <= names
    assert not {"aten.celu", "aten.size"} & names


def test_the_operators_that_were_located_count_and_not_the_message():
    failure = record("a", "mismatch", message=LOCATED, operators=GRAPH, located=("Add",))
    assert charged_operators(failure) == ["Add", "aten.celu"]


PADDING = """
import copy, onnxruntime, torch

def without_the_fill(model):
    model = copy.deepcopy(model)
    for node in model.graph.node:
        if node.op_type == "Pad":
            del node.input[2:]
    return model

def without_transposing(model):
    model = copy.deepcopy(model)
    for node in model.graph.node:
        if node.op_type == "Transpose":
            node.attribute[0].ints[:] = [0, 1]
    return model

def running(model):
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return lambda feeds: session.run(None, feeds)

def wrong_pad(request):
    return running(without_the_fill(request.model))

def wrong_transpose(request):
    return running(without_transposing(request.model))

def test_by_constants(conform):
    conform(lambda x: torch.nn.functional.pad(x, (1, 2, 3, 4), value=1.5), torch.randn(2, 3))

def test_by_an_input(conform):
    pad = lambda x, n: torch.nn.functional.pad(x, (n[0], n[1], 3, 4), value=1.5)
    conform(pad, (torch.randn(2, 3), torch.tensor([1, 2])), probe=False)
"""


@pytest.mark.parametrize(
    ("option", "charged"),
    [
        ("backend=test_padding:wrong_pad", "Pad"),
        ("pass=test_padding:without_the_fill", "Pad"),
        ("backend=test_padding:wrong_transpose", "Transpose"),
    ],
)
def test_of_an_operators_many_nodes_the_wrong_one_is_charged(project, capsys, option, charged):
    project.makepyfile(test_padding=PADDING)
    project.syspathinsert()
    options = ("--onnx-exporter=torchscript", "--onnx-no-isolation", "--onnx-results=r")
    project.runpytest_inprocess(*options, f"--onnx-{option}").assert_outcomes(failed=2)
    assert [x["located"] for x in results_in(project.path / "r").values()] == [
        [charged, "aten.pad"]
    ] * 2
    capsys.readouterr()
    rows = report(capsys, "r", "--by=operator").splitlines()
    assert [row.split()[0] for row in rows if "mismatch" in row] == [charged]


def test_each_form_lists_onnxs_operators_that_nothing_reached_or_passed(tmp_path, capsys):
    wrong = record("a", "mismatch", message=LOCATED, operators=GRAPH)
    results = write(tmp_path / "r", wrong, record("b", operators={"Add": FLOAT, "Constant": FLOAT}))
    files = ("--markdown", tmp_path / "r.md", "--html", tmp_path / "r.html")
    out = report(capsys, results, "--by=operator", *files)
    for text in (out, *(file.read_text("utf-8") for file in files[1::2])):
        missed, failed = text.partition("no case reached")[2].split(
            "that only failing cases reached"
        )
        names = set(re.findall(r"\w+", missed))
        assert {"Abs", "Xor"} <= names
        assert not {"Add", "Celu", "Upsample", "Binarizer"} & names
        assert re.findall(r"\b[A-Z]\w+", failed)[0] == "Celu"
