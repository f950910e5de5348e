from types import SimpleNamespace

import pytest

from onnxconform.core.target import Target
from onnxconform.core.verdicts import Verdict
from onnxconform.fuzz.causes import Cause
from onnxconform.fuzz.experience import Fate
from onnxconform.fuzz.findings import KnownFaults

WRONG_ATAN2 = Cause("values", "atan2")


@pytest.mark.parametrize(
    ("changes", "is_known"),
    [
        ({}, True),
        ({"backend": "openvino"}, False),
        ({"provider": "cuda"}, False),
        ({"passes": ("mine:optimize",)}, False),
    ],
)
def test_a_shipped_fault_is_avoided_everywhere_but_excuses_nobody_else(changes, is_known):
    known = KnownFaults.of(Target("torchscript", 20, **changes), [], "torchscript")
    [trap] = [trap for trap in known.traps if trap.cause == WRONG_ATAN2]
    assert trap.fate is (Fate.FAILED if is_known else Fate.INHERITED)
    failing = SimpleNamespace(trap=trap, verdict=Verdict.MISMATCH, message="values differ")
    assert (known.entry_for(failing) is not None) == is_known
