import json

import pytest

from onnxconform.cli import main

TS = "--onnx-exporter=torchscript"
ENTRY = """
format = 1
{header}
[[known]]
cases = ["test_mine::test_roll"]
verdict = "{verdict}"
blame = "exporter"
error = "{error}"
reason = "The shift does not wrap."
"""
LENIENT = """
format = 1
[[known]]
cases = ["*"]
verdict = "{}"
strict = false
reason = "Not written yet."
"""
CANCELLING = """
format = 1
[[known]]
cases = ["TestIndexing::test_index_add_with_duplicates"]
verdict = "pass"
reason = "We have mended it."
"""
OTHER_VERSIONS = 'recorded_with = [{ torch = "1.0" }]'
MODELS = {
    "right": "x.roll(1, 0)",
    "wrong": "x.roll(7, 0)",
    "refused": "x.digamma()",
    "frozen": "x * 2 if x.sum() > 0 else x",
}


def write(project, model, verdict="mismatch", error="values differ", header=""):
    project.makepyfile(
        test_mine=f"""
        import torch
        def test_roll(conform):
            conform(lambda x: {MODELS[model]}, torch.rand(3), isolate=False)
        """
    )
    project.makefile(".toml", known=ENTRY.format(header=header, verdict=verdict, error=error))


def run(project, *options):
    return project.runpytest_inprocess(TS, "--onnx-baseline=known.toml", "-rx", *options)


def test_a_known_failure_is_expected_and_not_diagnosed(project):
    write(project, "wrong")
    result = run(project, "--onnx-results=r.jsonl", "--onnx-artifacts=bundles")
    result.assert_outcomes(xfailed=1)
    line = json.loads((project.path / "r.jsonl").read_text().splitlines()[1])
    assert (line["verdict"], line["blame"], line["known"]) == ("mismatch", "exporter", True)
    assert "evidence" not in line["message"]
    assert not (project.path / "bundles").exists()
    run(project, "--onnx-no-baseline").assert_outcomes(failed=1)


@pytest.mark.parametrize(
    ("model", "entry", "words"),
    [
        ("right", {}, "*remove this entry (*known.toml, line 3)*"),
        ("refused", {}, "*expects mismatch*but it is unsupported*"),
        ("wrong", {"error": "dtype differs"}, "*expects mismatch matching 'dtype differs'*"),
        ("wrong", {"verdict": "crash", "header": OTHER_VERSIONS}, "*expects crash*it is mismatch*"),
    ],
)
def test_anything_else_fails(project, model, entry, words):
    write(project, model, **entry)
    result = run(project)
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines([words])


@pytest.mark.parametrize(("model", "listed"), [("right", "fixed"), ("refused", "changed")])
def test_on_other_versions_a_change_is_only_listed(project, model, listed):
    write(project, model, header=OTHER_VERSIONS)
    result = run(project)
    assert result.ret == 0
    result.stdout.fnmatch_lines([f"{listed}: test_mine::test_roll on torchscript-opset20*"])


def test_an_entry_for_no_case_is_reported_but_not_one_that_is_deselected(project):
    write(project, "wrong")
    project.makepyfile(test_other="def test_other(conform): pass")
    run(project, "-k", "test_other").stdout.no_fnmatch_line("*matches no case*")
    (project.path / "test_mine.py").unlink()
    run(project).stdout.fnmatch_lines(["*line 3: 'test_mine::test_roll' matches no case*"])


def test_a_report_is_red_where_the_run_was_for_an_entry_that_must_go(project):
    write(project, "right")
    run(project, "--onnx-results=r.jsonl").stdout.fnmatch_lines(["*| 1 now passing"])
    assert main(["report", "r.jsonl", "--markdown=r.md"]) == 1
    assert "entries must go: test_mine::test_roll" in (project.path / "r.md").read_text()
    result = project.runpytest_inprocess(TS, "--onnx-record=known.toml", "--onnx-results=r.jsonl")
    result.stdout.fnmatch_lines(["recorded *known.toml: 0 added, 1 removed"])
    assert main(["report", "r.jsonl"]) == 0


def test_under_a_pass_an_entry_without_passes_is_about_the_export(project):
    write(project, "wrong")
    run(project, "--onnx-pass=broken:keep").assert_outcomes(xfailed=1)
    result = run(project, "--onnx-pass=broken:negate")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["mismatch (blame: optimizer): against the model before the*"])
    run(project, "--onnx-pass=broken:negate", "--onnx-record=known.toml")
    run(project, "--onnx-pass=broken:negate").assert_outcomes(xfailed=1)
    run(project).assert_outcomes(xfailed=1)
    assert (project.path / "known.toml").read_text().count("The shift does not wrap.") == 1


def test_recording_under_a_pass_keeps_the_exporters_entry(project):
    write(project, "right")
    assert run(project, "--onnx-pass=broken:keep", "--onnx-record=known.toml").ret == 0
    assert "The shift does not wrap." in (project.path / "known.toml").read_text()


@pytest.mark.parametrize(
    ("model", "outcome"), [("right", "passed"), ("refused", "xfailed"), ("wrong", "failed")]
)
def test_an_entry_that_is_not_strict_only_allows_its_failure(project, model, outcome):
    write(project, model)
    project.makefile(".toml", known=LENIENT.format("unsupported"))
    run(project).assert_outcomes(**{outcome: 1})
    run(project, "--onnx-record=known.toml")
    assert 'cases = ["*"]\n' in (project.path / "known.toml").read_text()


def test_a_failure_recorded_on_a_probe_does_not_cover_one_on_the_example(project):
    write(project, "frozen")
    project.runpytest_inprocess(TS, "--onnx-record=new.toml")
    project.runpytest_inprocess(TS, "--onnx-baseline=new.toml").assert_outcomes(xfailed=1)
    write(project, "wrong")
    project.runpytest_inprocess(TS, "--onnx-baseline=new.toml").assert_outcomes(failed=1)


def test_recording_makes_the_next_run_green(project):
    for model, outcome in (("wrong", "xfailed"), ("refused", "xfailed"), ("right", "passed")):
        write(project, model)
        assert project.runpytest_inprocess(TS, "--onnx-record=new.toml").ret == 0
        result = project.runpytest_inprocess(TS, "--onnx-baseline=new.toml")
        result.assert_outcomes(**{outcome: 1})
    assert "[[known]]" not in (project.path / "new.toml").read_text()


class TestShipped:
    """`test_index_add_with_duplicates` is a known mismatch of the TorchScript exporter."""

    def outcome(self, project, attributes, *options):
        project.makepyfile(
            test_mine=f"""
            import broken, onnxconform as oc
            from onnxconform import suite
            class Child(oc.TorchScriptExporter): pass
            class Fixed(oc.TorchScriptExporter):
                def __call__(self, request): return oc.DynamoExporter()(request)
            class TestMine(suite.TestIndexing):
                {attributes}
            """
        )
        result = project.runpytest_inprocess(TS, "-k", "test_index_add_with_duplicates", *options)
        [outcome] = result.parseoutcomes().keys() - {"deselected", "warnings"}
        return outcome, result.stdout.str()

    @pytest.mark.parametrize(
        ("attributes", "expected"),
        [
            ("exporter = Child", "xfailed"),
            ("exporter = Fixed", "passed"),
            ("exporter = lambda request: broken.sound(request)", "xfailed"),
            ("exporter = lambda request: broken.negate(broken.sound(request))", "failed"),
            ("exporter = lambda request: oc.DynamoExporter()(request)", "passed"),
            ("backend = 'reference'", "xfailed"),
            ("passes = [broken.keep]", "xfailed"),
        ],
    )
    def test_whom_they_apply_to(self, project, attributes, expected):
        assert self.outcome(project, attributes)[0] == expected

    def test_a_pass_is_held_to_the_model_before_it(self, project):
        outcome, output = self.outcome(project, "passes = [broken.negate]")
        assert outcome == "failed"
        assert "mismatch (blame: optimizer): against the model before the passes" in output

    def test_a_missing_kernel_is_not_put_down_to_them(self, project):
        outcome, output = self.outcome(project, "backend = broken.declines")
        assert outcome == "failed"
        assert "no_kernel (blame: runtime)" in output

    def test_an_entry_that_is_not_strict_does_not_displace_them(self, project):
        project.makefile(".toml", known=LENIENT.format("no_kernel"))
        assert self.outcome(project, "pass", "--onnx-baseline=known.toml")[0] == "xfailed"

    def test_they_can_be_ignored(self, project):
        assert self.outcome(project, "pass", "--onnx-no-baseline")[0] == "failed"

    def test_a_subclass_that_is_wrong_in_another_way_fails(self, project):
        own = "class exporter(Child): __call__ = lambda _, r: broken.negate(broken.sound(r))"
        assert self.outcome(project, own)[0] == "failed"

    @pytest.mark.parametrize(
        "attributes", ["pass", "passes = [broken.keep]", "backend = 'reference'"]
    )
    def test_an_entry_for_a_pass_cancels_them(self, project, attributes):
        project.makefile(".toml", known=CANCELLING)
        assert self.outcome(project, attributes, "--onnx-baseline=known.toml")[0] == "failed"

    def test_a_cancelled_entry_need_not_fail(self, project):
        project.makefile(".toml", known=CANCELLING)
        options = ("--onnx-record=known.toml", "--onnx-strict")
        assert self.outcome(project, "exporter = Fixed", *options)[0] == "passed"
        assert "We have mended it." in (project.path / "known.toml").read_text()


WRAPPERS = """
import onnxconform as oc
from torch.onnx import export

def by_torch(request):
    path = request.scratch / "model.onnx"
    export(request.model, request.args, path, dynamo=False, input_names=request.input_names)
    return path

def by_dynamo(request):
    return oc.DynamoExporter()(request)

def independent(request):
    raise RuntimeError("LSTMs with projections")
"""


@pytest.mark.parametrize(
    ("wrapper", "case", "outcome"),
    [
        ("by_torch", "test_lstm_projection", "xfailed"),
        ("by_torch", "test_avg_pool2d[divisor]", "xfailed"),
        ("by_dynamo", "test_lstm_projection", "xfailed"),
        ("independent", "test_lstm_projection", "failed"),
    ],
)
def test_a_function_inherits_from_the_exporter_that_it_calls(project, wrapper, case, outcome):
    project.makepyfile(mine=WRAPPERS)
    project.syspathinsert()
    options = (f"--onnx-exporter=mine:{wrapper}", "--onnx-no-isolation", "-k", case)
    result = project.runpytest_inprocess("--pyargs", "onnxconform.suite", *options)
    result.assert_outcomes(**{outcome: 1})


def test_a_missing_baseline_is_to_be_recorded(project):
    write(project, "wrong")
    result = project.runpytest_inprocess(TS, "--onnx-baseline=new.toml")
    result.stderr.fnmatch_lines(["*new.toml does not exist; to write it, run once with --record*"])


@pytest.mark.parametrize(
    "case", ["test_nonzero_of_0d_tensor", "test_binary_cross_entropy[positive_weights]"]
)
def test_a_pass_is_not_charged_with_a_wrong_graphs_declarations_or_nans(project, case):
    options = (TS, "--onnx-pass=broken:keep", "--onnx-no-isolation", "-k", case)
    result = project.runpytest_inprocess("--pyargs", "onnxconform.suite", *options)
    result.assert_outcomes(xfailed=1)
