import codecs
import itertools
import pathlib
import re
import tempfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from onnxconform import Blame, Verdict
from onnxconform.baselines.entries import Baseline
from onnxconform.baselines.patterns import pattern_for
from onnxconform.baselines.recording import record_baseline
from onnxconform.core.target import Target
from onnxconform.results.records import Record

CASES = ["T::a[1]", "T::a[2]", "T::b"]
TARGETS = [
    Target(exporter, opset, (), style)
    for exporter, opset, style in itertools.product("xy", (9, 10), ("constants", "inputs"))
]
WRITTEN = """\
# Ours.
format = 1

# About the first.
[[known]]
cases = ["T::a[*]"]  # all variants
exporter = "x"
opsets = "9-10"
verdict = "export_error"
reason = "Why the first fails."

# About the second.
[[known]]
cases = [
    "T::b",  # the plain one
]
exporter = "y"
verdict = "export_error"
reason = "Why the second fails."

# The end.
"""


@pytest.fixture
def path(tmp_path):
    (tmp_path / "known.toml").write_text(WRITTEN)
    return tmp_path / "known.toml"


def result(case, target, verdict="export_error", message="KeyError: 7"):
    return Record(case, target, Verdict(verdict), Blame.EXPORTER, message=message)


def known(path):
    entries = Baseline.read(path).entries
    return {
        (case, target): entry
        for case, target, entry in itertools.product(CASES, TARGETS, entries)
        if entry.applies_to(case, target)
    }


def test_like_failures_become_one_entry(tmp_path):
    path = tmp_path / "new" / "known.toml"
    record_baseline(path, [result(c, t) for c in CASES for t in TARGETS], CASES)
    [entry] = Baseline.read(path).entries
    assert entry.cases == tuple(CASES)
    assert 'opsets = "9-10"' in path.read_text()
    assert Baseline.read(path).recorded_with[0]["torch"]


def test_a_run_as_expected_changes_no_entry_and_no_comment(path):
    record_baseline(path, [result("T::a[1]", TARGETS[0])], CASES)
    first = path.read_text()
    assert first.endswith(WRITTEN[WRITTEN.index("# About the first") :])
    record_baseline(path, [result("T::a[1]", TARGETS[0])], CASES)
    assert path.read_text() == first


def test_a_fix_on_one_target_keeps_the_rest_with_its_reason(path):
    before = known(path)
    record_baseline(
        path,
        [result("T::a[1]", t, "pass" if t.opset == 9 else "export_error") for t in TARGETS[:4]],
        CASES,
    )
    after = known(path)
    assert before.keys() - after.keys() == {("T::a[1]", target) for target in TARGETS[:2]}
    assert all(entry.reason == before[key].reason for key, entry in after.items())
    for comment in ("Ours", "About the first", "all variants", "the plain one", "The end"):
        assert f"# {comment}" in path.read_text()
    assert '# About the second.\n[[known]]\ncases = [\n    "T::b"' in path.read_text()


def test_an_entry_that_is_wholly_fixed_goes_and_takes_only_its_own_comments(path):
    record_baseline(path, [result(c, t, "pass") for c in CASES[:2] for t in TARGETS], CASES)
    text = path.read_text()
    assert [entry.cases for entry in Baseline.read(path).entries] == [("T::b",)]
    assert "About the first" not in text
    assert "# About the second.\n[[known]]" in text
    assert text.startswith("# Ours.")
    assert text.endswith("# The end.\n")


def test_the_same_failure_at_another_opset_inherits_the_reason(path):
    record_baseline(path, [result("T::a[1]", Target("x", 11))], CASES)
    entries = [e for e in Baseline.read(path).entries if e.applies_to("T::a[1]", Target("x", 11))]
    assert [entry.reason for entry in entries] == ["Why the first fails."]


def test_line_ends_and_byte_order_mark_are_kept(path):
    path.write_bytes(codecs.BOM_UTF8 + WRITTEN.replace("\n", "\r\n").encode())
    record_baseline(path, [result("T::b", TARGETS[0], "crash")], CASES)
    content = path.read_bytes()
    assert content.startswith(codecs.BOM_UTF8)
    assert content.count(b"\n") == content.count(b"\r\n")


def test_a_failed_write_leaves_the_old_file(path, monkeypatch):
    def full_disk(self, data):
        self.write_text("half")
        raise OSError("No space left")

    monkeypatch.setattr(pathlib.Path, "write_bytes", full_disk)
    with pytest.raises(OSError, match="No space"):
        record_baseline(path, [result("T::b", TARGETS[0], "crash")], CASES)
    assert path.read_text() == WRITTEN
    assert list(path.parent.iterdir()) == [path]


@given(st.text(max_size=300))
def test_a_recorded_pattern_matches_its_own_message(message):
    with tempfile.TemporaryDirectory() as folder:
        path = pathlib.Path(folder, "known.toml")
        record_baseline(path, [result("T::b", TARGETS[0], message=message)], CASES)
        assert known(path)["T::b", TARGETS[0]].failure.matches(Verdict.EXPORT_ERROR, message)


def test_a_pattern_leaves_out_what_varies_and_keeps_what_does_not(tmp_path):
    path, message = tmp_path / "known.toml", "Fail: node_Add_{} in /tmp/{}/m.onnx wants {}"
    record_baseline(
        path, [result("T::b", TARGETS[0], message=message.format(1, "a", "int32"))], CASES
    )
    matches = known(path)["T::b", TARGETS[0]].failure.matches
    assert matches(Verdict.EXPORT_ERROR, message.format(25, "bc", "int32"))
    assert not matches(Verdict.EXPORT_ERROR, message.format(1, "a", "int64"))


runs = st.dictionaries(
    st.tuples(st.sampled_from(CASES), st.sampled_from(TARGETS)),
    st.sampled_from(["pass", "skipped", "crash", "mismatch"]),
)


@given(st.lists(runs, max_size=4))
def test_after_any_runs_the_baseline_holds_the_latest_verdict_of_each(history):
    latest = {}
    with tempfile.TemporaryDirectory() as folder:
        path = pathlib.Path(folder, "known.toml")
        for run in history:
            record_baseline(path, [result(*key, verdict) for key, verdict in run.items()], CASES)
            latest |= {key: verdict for key, verdict in run.items() if verdict != "skipped"}
            recorded = {key: entry.failure.verdict for key, entry in known(path).items()}
            assert recorded == {key: v for key, v in latest.items() if v != "pass"}


@pytest.mark.parametrize(
    "preamble",
    [
        f"Status Message: /{'deep/' * 20}reshape_helper.h:91 onnxruntime::Reshape(const Shape&) ",
        f"/{'deep/' * 30}model.py: ",
        f"{'strict inference objects: ' * 4}[ShapeInferenceError] Inference error(s): ",
    ],
)
def test_a_long_preamble_does_not_make_a_pattern_that_matches_any_error(preamble):
    pattern = pattern_for(f"{preamble}cannot reshape 4 values")
    assert re.search(pattern, f"{preamble}cannot reshape 12 values")
    assert not re.search(pattern, f"{preamble}out of memory")


def test_a_package_under_test_joins_the_versions_that_were_recorded(tmp_path):
    path, failure = tmp_path / "known.toml", result("T::b", TARGETS[0], "crash")
    record_baseline(path, [failure], CASES, ["onnx"])
    record_baseline(path, [failure], CASES, ["onnx", "rich"])
    assert list(map(list, Baseline.read(path).recorded_with)) == [["onnx", "rich"]]


@pytest.mark.parametrize("comment", ["", "  # the first"])
def test_many_cases_leave_one_entry_at_once(tmp_path, comment):
    path, target = tmp_path / "known.toml", Target("x", 9)
    cases = [f"T::a[#{n}]" for n in range(300)]
    failed = [Record(case, target, Verdict.EXPORT_ERROR, message="no") for case in cases]
    record_baseline(path, failed, cases)
    path.write_text(path.read_text().replace('"T::a[#0]",', f'"T::a[#0]",{comment}'))
    mended = [Record(case, target, Verdict.PASS) for case in cases[1::2]]
    assert record_baseline(path, mended, cases) == (0, 150)
    [entry] = Baseline.read(path).entries
    assert sorted(entry.cases) == sorted(cases[::2])
    assert f'"T::a[#0]",{comment}\n' in path.read_text()
