"""Faults from public reports, each checked with no more than the example that its reporter had."""

import pytest
import torch
from reported import builders, faulty_line, operators

import onnxconform as oc

pytestmark = pytest.mark.parametrize("build", builders(), ids=lambda build: build.__name__)


def test_the_wrong_export_is_caught_at_its_line(build):
    pair = build()
    result = oc.check(pair.wrong, pair.args, **{"exporter": "torchscript", **pair.options})
    if build is operators.right_shift_of_negatives and torch.__version__ >= "2.14":
        assert result.verdict == "pass", str(result)  # The exporter was mended in that version.
        return
    assert result.verdict in ("mismatch", "runtime_error", "ignored_request"), str(result)
    assert result.verdict == "ignored_request" or "the example itself passed" in result.message
    assert result.location.startswith(faulty_line(build)), str(result)
    assert len(str(result)) <= 2000


def test_its_twin_passes_without_a_note(build):
    pair = build()
    args = pair.twin_args or pair.args
    result = oc.check(pair.twin, args, **{"exporter": "torchscript", **pair.options})
    assert (result.verdict, result.notes) == ("pass", ()), str(result)
