import codecs
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from onnxconform import UsageError
from onnxconform.baselines.case_sets import CaseSet, as_written
from onnxconform.baselines.entries import Baseline
from onnxconform.core.target import Target

TEXT = """\
format = 1

[[known]]
cases = ["TestA::test_x[*]", "!TestA::test_x[sound]"]
exporter = "dynamo"
opsets = "17-18"
provider = "CPUExecutionProvider"
verdict = "mismatch"
reason = "Größe"
"""
DYNAMO = Target("dynamo", 18)


def read(tmp_path, content):
    path = tmp_path / "known.toml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return Baseline.read(path)


@pytest.mark.parametrize("mark", [b"", codecs.BOM_UTF8])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_an_entry_selects_cases_and_targets(tmp_path, mark, line_end):
    [entry] = read(tmp_path, mark + TEXT.replace("\n", line_end).encode()).entries
    assert entry.reason == "Größe"
    assert entry.place.endswith("known.toml, line 3")
    assert entry.applies_to("TestA::test_x[a-b]", DYNAMO)
    assert not entry.applies_to("TestA::test_x[sound]", DYNAMO)
    assert not entry.applies_to("TestA::test_x", DYNAMO)
    assert not entry.applies_to("TestA::test_x[a]", Target("dynamo", 19))
    assert not entry.applies_to("TestA::test_x[a]", Target("torchscript", 18))


@pytest.mark.parametrize(("allowed", "applies"), [(">=2.9", True), ("<2", False)])
def test_version_ranges(tmp_path, allowed, applies):
    [entry] = read(tmp_path, f'{TEXT}versions = {{ torch = "{allowed}" }}').entries
    assert entry.applies_to("TestA::test_x[a]", DYNAMO) == applies


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"dynamo"', "dynamo", "not valid TOML.*line 5"),
        ("format = 1", "format = 2", "has format 2.*upgrade"),
        ("format = 1", "", "expected format = 1"),
        ("[[known]]", "[[knwon]]", "line 3: unknown key 'knwon'; did you mean 'known'"),
        ("[[known]]", "[known]", "line 3: known must be a list of tables"),
        ("opsets", "opset", "line 6: unknown key 'opset'; did you mean 'opsets'"),
        ("17-18", "18-17", "line 6: opsets 18-17 run backwards"),
        ('"mismatch"', '"mismach"', "line 8: unknown verdict 'mismach'; did you mean 'mismatch'"),
        ('"mismatch"', '"skipped"', "line 8: 'skipped' is not a failure"),
        ("reason", 'fingerprints = [{ case = "a" }]\nreason', "line 9: a fingerprint is damaged"),
        ("reason", "fingerprints = 3\nreason", "line 9: a fingerprint is damaged"),
        ('"Größe"', '" "', "line 9: an entry needs its reason"),
        ('reason = "Größe"', "", "line 3: an entry needs its reason"),
        ('"dynamo"', "3", "line 5: exporter must be text"),
        ("reason", 'error = "("\nreason', "line 9: error is not a regular expression"),
        ("reason", 'versions = { torch = "2.13" }\nreason', "line 9: versions must be like"),
    ],
)
def test_a_mistake_is_one_line_that_says_where(tmp_path, old, new, words):
    with pytest.raises(UsageError, match=words) as caught:
        read(tmp_path, TEXT.replace(old, new))
    assert "\n" not in str(caught.value)


def test_a_file_with_nothing_in_it_yet_is_an_empty_baseline(tmp_path):
    assert read(tmp_path, "# None so far.\n").entries == ()


def test_another_encoding_is_named(tmp_path):
    with pytest.raises(UsageError, match="line 9: not UTF-8"):
        read(tmp_path, TEXT.encode("latin-1"))


@given(st.lists(st.text("ab[", max_size=3), min_size=1, max_size=4), st.text("ab[*", max_size=8))
def test_a_star_stands_for_any_text_unless_it_is_escaped(parts, case):
    fits = re.fullmatch(".*".join(map(re.escape, parts)), case) is not None
    assert (case in CaseSet(["*".join(parts)])) == fits
    assert case in CaseSet([as_written(case)])
    assert f"{case}a" not in CaseSet([as_written(case)])


def test_no_pattern_is_compiled_or_tried_twice():
    """With regular expressions, the last alone would never end."""
    patterns = CaseSet([*(f"*::test_{n}[*" for n in range(1000)), "*a" * 30 + "*b"])
    assert patterns.matching("Test::test_7[" + "a" * 99) == ["*::test_7[*"]
    assert patterns.matching("b" + "a" * 99) == []
