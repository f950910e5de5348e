"""A known mismatch is known by how it is wrong."""

import tomllib

import numpy as np
import onnx.parser
import pytest
import torch

import onnxconform as oc
from onnxconform.baselines.entries import Baseline
from onnxconform.baselines.recording import record_baseline
from onnxconform.core.target import Target
from onnxconform.results.records import Record

X = np.linspace(-2, 3, 60, dtype=np.float32).reshape(3, 20)
OLD = """format = 1

# Written by hand.
[[known]]
cases = ["test_mine::test_*"]
verdict = "mismatch"
reason = "It is a little large."
"""
TEST = """
import torch, onnxconform as oc

def test_scaled(conform):
    x = torch.linspace(-2, 3, 60)
    conform(lambda x: x * ({factor} if torch.onnx.is_in_onnx_export() else 1), x, isolate=False)
"""


def fingerprint(right, wrong, x=X):
    """Of a backend that gives `wrong` in place of `right`."""
    result = oc.check(
        lambda x: tuple(map(torch.as_tensor, right(x))),
        torch.tensor(x),
        exporter="torchscript",
        backend=lambda _: lambda feeds: list(map(np.asarray, wrong(*feeds.values()))),
        diagnose=False,
    )
    assert result.verdict == "mismatch"
    return result.fingerprint


def two(x):
    return x * 1, x * 2


def with_one_more(x):
    x = x.copy()
    x[1, 5] += 1
    return x


def noisy(x):
    return x * (1 + np.random.default_rng(1).uniform(-1e-5, 1e-5, x.shape)).astype(x.dtype)


def with_nan(x):
    return np.where(x > 2, np.float32("nan"), x)


FAULTS = {
    "slightly large": lambda x: x * 1.01,
    "halved": lambda x: x / 2,
    "reversed": lambda x: x[:, ::-1],
    "partly NaN": with_nan,
    "with an outlier": lambda x: np.where(x > 2.95, np.float32(3e38), x),
    "cut short": lambda x: x[:, :-1],
    "in float64": lambda x: x.astype(np.float64),
}
CHANGES = {
    "negated": np.negative,
    "five times as large": lambda x: x * 5,
    "larger by a tenth": lambda x: x * 1.1,
    "shuffled": lambda x: np.roll(x, 7),
    "transposed": np.transpose,
}


@pytest.mark.parametrize("fault", FAULTS)
def test_rounding_does_not_change_it(fault):
    known = fingerprint(two, lambda x: (FAULTS[fault](x), x * 2))
    again = fingerprint(two, lambda x: (FAULTS[fault](noisy(x)), noisy(x * 2)), noisy(X))
    assert again.departure_from(known) == ""


@pytest.mark.parametrize("fault", FAULTS)
def test_another_output_that_goes_wrong_does(fault):
    known = fingerprint(two, lambda x: (FAULTS[fault](x), x * 2))
    assert fingerprint(two, lambda x: (FAULTS[fault](x), x * -2)).departure_from(known)


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("fault", sorted(FAULTS.keys() - {"with an outlier"}))
def test_so_does_a_further_fault(fault, change):
    known = fingerprint(two, lambda x: (FAULTS[fault](x), x * 2))
    worse = fingerprint(two, lambda x: (CHANGES[change](FAULTS[fault](x)), x * 2))
    assert worse.departure_from(known)


def test_an_error_may_be_partly_noise():
    """As onnxruntime's `Sigmoid` is in its tail, with and without FMA."""
    known = fingerprint(two, lambda x: (x / 2, x * 2))
    assert not fingerprint(two, lambda x: (x / 2.02, x * 2)).departure_from(known)


def test_so_does_one_more_wrong_element():
    known = fingerprint(two, lambda x: (x / 2, x * 2))
    assert fingerprint(two, lambda x: (with_one_more(x / 2), x * 2)).departure_from(known)


def test_tiny_values_count_as_much():
    tiny = X * 1e-20
    known = fingerprint(two, lambda x: (x / 2, x * 2), tiny)
    assert fingerprint(two, lambda x: (x / -2, x * 2), tiny).departure_from(known)


@pytest.mark.parametrize(("factor", "is_known"), [(1.01, True), (1.09, True), (1.11, False)])
def test_on_other_data_only_the_size_of_the_error_counts(factor, is_known):
    known = fingerprint(two, lambda x: (x * 1.01, x * 2))
    other = fingerprint(two, lambda x: (x * factor, x * 2), X[:2] ** 3)
    assert (not other.departure_from(known)) == is_known


def test_a_graph_that_draws_for_itself_has_only_its_form():
    text = """<ir_version: 8, opset_import: ["": 18]>
    g (float[3, 20] x) => (int32[3, 2] y) { y = Multinomial<sample_size = 2>(x) }"""
    result = oc.verify(onnx.parser.parse_model(text), lambda x: x[:, :2], torch.tensor(X))
    assert result.fingerprint[:3] == ("out int32[3, 2]", 0, ())


def run(project, factor, option="baseline"):
    project.makepyfile(test_mine=TEST.format(factor=factor))
    return project.runpytest_inprocess("--onnx-exporter=torchscript", f"--onnx-{option}=known.toml")


def test_an_old_entry_takes_any_mismatch_until_it_is_recorded(project):
    known = project.makefile(".toml", known=OLD)
    run(project, 5).assert_outcomes(xfailed=1)
    run(project, 1.01, "record")
    assert OLD.partition("\n\n")[2] in known.read_text()
    run(project, 1.01).assert_outcomes(xfailed=1)
    grown = run(project, 5)
    grown.assert_outcomes(failed=1)
    grown.stdout.fnmatch_lines(["this is not the known mismatch (*): * grown from 0.01 to 4"])


def test_a_mismatch_that_has_changed_loses_its_reason(project):
    known = project.makefile(".toml", known=OLD)
    run(project, 1.01, "record")
    before = known.read_text()
    run(project, 1.01, "record")
    assert known.read_text() == before
    run(project, -1, "record")
    [entry] = tomllib.loads(known.read_text())["known"]
    assert entry["reason"].startswith("Not explained yet")
    run(project, -1).assert_outcomes(xfailed=1)
    run(project, 1.01).assert_outcomes(failed=1)


def test_each_target_keeps_its_own(tmp_path):
    half, nan = (
        fingerprint(two, lambda x, f=f: (f(x), x * 2)) for f in (FAULTS["halved"], with_nan)
    )
    seen = {9: half, 10: half, 11: nan}
    (path := tmp_path / "known.toml").write_text(OLD)
    case = "test_mine::test_scaled"
    for opset, each in seen.items():
        record = Record(case, Target("x", opset), oc.Verdict.MISMATCH, fingerprint=each)
        record_baseline(path, [Record.from_json(record.to_json())], [case])
    [entry] = Baseline.read(path).entries
    assert {n: entry.fingerprint(case, Target("x", n)) for n in range(9, 13)} == seen | {12: None}
    assert entry.fingerprint(case, Target("x", 9, backend="other")) is None
    assert path.read_text().count("sketch") == 2
