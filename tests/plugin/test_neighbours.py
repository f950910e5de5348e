"""The plugin beside pytest's own options, other plugins, and projects that do not use it."""

import json
import re
import sys
from xml.etree import ElementTree

import pytest

TS = "--onnx-exporter=torchscript"
CASES = """
import pytest, torch

@pytest.mark.parametrize("shift", [1, 7, 8, 2])  # The exporter is wrong past the length.
def test_roll(conform, shift):
    conform(lambda x: x.roll(shift, 0), torch.randn(3), isolate=False)
"""
KNOWN = """
format = 1
[[known]]
cases = "*[7]"
verdict = "mismatch"
reason = "It does not wrap round."
"""


@pytest.fixture
def run(project):
    project.makepyfile(test_rolling=CASES)
    project.makefile(".toml", known=KNOWN)
    return lambda *options: project.runpytest_inprocess(TS, "--onnx-baseline=known.toml", *options)


def test_a_project_that_does_not_use_it_sees_and_imports_nothing(pytester):
    pytester.makepyfile("""
        import sys, onnxconform
        def test_light():
            assert not {"torch", "onnx", "onnxruntime", "numpy", "rich"} & sys.modules.keys()
        def test_wrong():
            assert not "right"
    """)

    def output(*options):
        result = pytester.run(sys.executable, "-m", "pytest", "-rA", "-Werror", *options)
        result.assert_outcomes(passed=1, failed=1)
        # pytest itself lists what is installed.
        [plugins] = [line for line in result.outlines if line.startswith("plugins: ")]
        assert ("onnxconform" in plugins) == (not options)
        return re.sub(r"=+ (.*) in [\d.]+s.*", r"\1", result.stdout.str().replace(plugins, ""))

    assert output() == output("-p", "no:onnxconform")


def test_warnings_as_errors_from_the_first_import_on(pytester):
    pytester.makepyfile("""
        import pytest, torch
        from onnxconform import suite

        @pytest.mark.parametrize("isolate", [False, True])
        def test_linear(conform, isolate):
            conform(torch.nn.Linear(3, 2), torch.randn(2, 3), isolate=isolate)
    """)
    pytester.runpytest_subprocess("-W", "error", "-p", "no:xdist").assert_outcomes(passed=4)


def test_exitfirst_passes_over_a_known_failure_and_stops_at_a_new_one(run):
    run("-x").assert_outcomes(passed=1, xfailed=1, failed=1)


def test_last_failed_repeats_only_the_new_failure(run):
    run().assert_outcomes(passed=2, xfailed=1, failed=1)
    run("--lf").assert_outcomes(failed=1)


def test_keywords_select_by_case_and_by_target(run):
    result = run("--onnx-opset=11,13", "-k", "opset11 and not 8")
    result.assert_outcomes(passed=2, xfailed=1, deselected=5)


def test_junit_xml_has_the_message_and_the_reason(project, run):
    run("--junitxml=junit.xml")
    report = ElementTree.parse(project.path / "junit.xml")
    assert len(report.findall(".//testcase")) == 4
    [failure], [known] = report.findall(".//failure"), report.findall(".//skipped")
    assert "values differ" in failure.text
    assert "It does not wrap round." in known.get("message")


def test_a_random_order_changes_no_result(project, run):
    def results(*options):
        run("--onnx-results=r.jsonl", "--onnx-opset=11,13", *options)
        _, *lines = map(json.loads, (project.path / "r.jsonl").read_text().splitlines())
        return [(line["case"], line["opset"], line["verdict"], line["message"]) for line in lines]

    plain, shuffled = results(), results("--random-order-seed=1")
    assert plain != shuffled
    assert sorted(plain) == sorted(shuffled)
