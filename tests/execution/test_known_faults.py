"""A fault that is known in the export must not hide another, nor be charged to a bystander."""

import json
import shlex

import pytest

from onnxconform.core.packages import version_of

TS = "--onnx-exporter=torchscript"
FLOOR = ("-k", "test_division_of_integers and floor_operator")
OWN_ENTRY = """
format = 1
[[known]]
cases = ["*"]
verdict = "mismatch"
blame = "exporter"
error = '{}'
reason = "It rounds towards zero."
"""
OWN_TEST = """
import torch
def test_floor(conform):
    divide = torch.nn.Sequential(torch.nn.Identity())
    conform(lambda a: divide(a) // 2, torch.tensor([-7, 7]), isolate=False)
"""


def run(project, *options):
    """How the run ended, and the one result."""
    outcome = project.runpytest_inprocess(TS, "--onnx-results=r.jsonl", *options)
    [_, line] = (project.path / "r.jsonl").read_text().splitlines()
    return outcome.ret, json.loads(line)


@pytest.fixture
def suite(project):
    project.makepyfile(test_mine="from onnxconform.suite import TestArithmetic, TestRandom")
    return project


@pytest.mark.parametrize(
    ("backend", "verdict"),
    [("that_raises_on_div", "runtime_error"), ("with_12345_for_div", "mismatch")],
)
def test_a_backend_is_held_to_the_wrong_exports_own_values(suite, backend, verdict):
    options = (*FLOOR, f"--onnx-backend=broken:backend_{backend}")
    status, line = run(suite, *options)
    assert (status, line["verdict"], line["blame"], line["known"]) == (1, verdict, "runtime", False)
    repeated = run(suite, *shlex.split(line["repeat"])[1:])[1]
    assert repeated["message"] == line["message"]
    assert run(suite, *options, "--onnx-record=new.toml")[0] == 0
    status, line = run(suite, *options, "--onnx-baseline=new.toml")
    assert (status, line["blame"], line["known"]) == (0, "runtime", True)
    assert run(suite, *options, "--onnx-baseline=new.toml", "--onnx-resume")[0] == 0
    assert run(suite, *options)[0] == run(suite, *options, "--onnx-resume")[0] == 1


def test_a_sound_backend_is_not(suite):
    status, line = run(suite, *FLOOR, "--onnx-backend=reference")
    assert (status, line["blame"], line["known"]) == (0, "exporter", True)


def test_nor_one_that_is_right_in_some_places_where_onnxruntime_is_not(project):
    project.makepyfile(test_mine="from onnxconform.suite import TestLosses")
    status, line = run(project, "-k", "entropy_of_large_logits", "--onnx-backend=reference")
    assert (status, line["known"]) == (0, True)


@pytest.mark.skipif(not version_of("openvino"), reason="needs onnxconform[openvino]")
def test_nor_one_that_casts_an_infinity_to_another_integer(suite):
    status, line = run(suite, "-k", "test_division_by_zero[trunc]", "--onnx-backend=openvino")
    assert (status, line["blame"], line["known"]) == (0, "exporter", True)


def test_the_same_goes_for_an_entry_of_the_users_that_names_no_backend(project):
    project.makepyfile(test_mine=OWN_TEST)
    project.makefile(".toml", known=OWN_ENTRY.format("values differ"))
    assert run(project, "--onnx-baseline=known.toml", "--onnx-backend=reference")[0] == 0
    wrong = "--onnx-backend=broken:backend_with_12345_for_div"
    status, line = run(project, "--onnx-baseline=known.toml", wrong)
    assert (status, line["blame"]) == (1, "runtime")
    assert line["message"].startswith("against the model on onnxruntime, output 0: ")
    assert "--onnx-baseline=known.toml" in line["repeat"]
    run(project, "--onnx-record=known.toml", wrong)
    assert run(project, "--onnx-baseline=known.toml", wrong)[0] == 0
    assert run(project, "--onnx-baseline=known.toml")[0] == 0


@pytest.mark.parametrize("target", ["--onnx-pass=broken:add_identity", "--onnx-backend=reference"])
def test_an_entry_for_the_target_counts_even_if_it_reads_like_a_shipped_one(suite, target):
    options = (*FLOOR, target)
    run(suite, *options, "--onnx-no-baseline", "--onnx-record=new.toml")
    status, line = run(suite, *options, "--onnx-baseline=new.toml")
    assert (status, line["known"]) == (0, True)


def test_two_random_draws_are_not_compared(suite):
    options = ("-k", "test_normal[of_numbers]", "--onnx-pass=broken:add_identity")
    status, line = run(suite, *options)
    assert (status, line["blame"], line["known"]) == (0, "exporter", True)
    run(suite, *options, "--onnx-record=new.toml")
    assert run(suite, *options, "--onnx-baseline=new.toml")[0] == 0


def test_nor_where_the_known_fault_is_that_the_model_is_random(project):
    project.makepyfile("""
        import torch
        def test_a(conform): conform(lambda x: x.multinomial(50, True), torch.ones(1, 9))
    """)
    project.makefile(".toml", known=OWN_ENTRY.format("values differ"))
    assert run(project, "--onnx-baseline=known.toml", "--onnx-pass=broken:add_identity")[0] == 0


def test_a_pass_that_fails_otherwise_than_the_export_can_be_recorded_and_repeated(project):
    project.makepyfile("""
        import torch
        def test_a(conform): conform(torch.diagonal, torch.arange(9).view(3, 3), isolate=False)
    """)
    project.makefile(".toml", known=OWN_ENTRY.format("dtype differs"))
    options = ("--onnx-baseline=known.toml", "--onnx-pass=broken:negate")
    status, line = run(project, *options)
    assert (status, line["blame"]) == (1, "optimizer")
    assert run(project, *shlex.split(line["repeat"])[1:])[1]["message"] == line["message"]
    run(project, *options, "--onnx-record=known.toml")
    assert run(project, *options)[0] == 0


@pytest.mark.parametrize("error", ["in the same way", "floor_divide"], ids=["evidence", "location"])
def test_an_error_is_looked_for_in_the_message_alone(project, error):
    project.makepyfile(test_mine=OWN_TEST)
    project.makefile(".toml", known=OWN_ENTRY.format(error))
    status, line = run(project, "--onnx-baseline=known.toml")
    assert (status, line["known"], error in line["message"]) == (1, False, True)
    run(project, "--onnx-record=known.toml")
    assert run(project, "--onnx-baseline=known.toml")[0] == 0


@pytest.mark.skipif(not hasattr(pytest, "Subtests"), reason="needs pytest 9")
@pytest.mark.parametrize("shifts", [(1, 7), (7, 1), (7, 8)])
def test_a_failure_in_any_subtest_is_the_tests_result(project, shifts):
    project.makepyfile(f"""
        import torch
        def test_roll(conform, subtests):
            for shift in {shifts}:
                with subtests.test(shift=shift):
                    conform(lambda x: x.roll(shift, 0), torch.rand(3), isolate=False)
    """)
    status, line = run(project, "--onnx-artifacts=out")
    assert (status, line["verdict"], line["known"]) == (1, "mismatch", False)
    assert len(list(project.path.glob("out/*"))) == sum(shift > 3 for shift in shifts)
    run(project, "--onnx-record=known.toml")
    status, line = run(project, "--onnx-baseline=known.toml")
    assert (status, line["known"]) == (0, True)
