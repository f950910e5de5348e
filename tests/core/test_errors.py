import pickle

from onnxconform import Blame, ConformanceError, Result, Verdict
from onnxconform.core.errors import describe


def test_a_description_is_of_the_root_cause_and_obeyed_by_no_terminal():
    error = RuntimeError("general advice")
    error.__cause__ = ValueError("\x1b[96mred\x1b[0m \x1b]0;title\x07")
    assert describe(error) == r"ValueError: red \x1b]0;title\x07"


def test_a_conformance_error_survives_pickling():
    result = Result(Verdict.MISMATCH, Blame.EXPORTER, "differs")
    error = pickle.loads(pickle.dumps(ConformanceError(result)))
    assert error.result == result
    assert str(error) == "mismatch (blame: exporter): differs"
