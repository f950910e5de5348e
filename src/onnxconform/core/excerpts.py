"""An error of an exporter, a pass or a runtime, cut down to its cause for a report."""

from __future__ import annotations

import re

from onnxconform.core.errors import shortened
from onnxconform.core.introspection import is_torchs_code, is_users_code

_LONGEST_CAUSE = 600
_CUT = "(shortened; a bundle has the whole text)"
_FRAME = re.compile(r'\n  File "(?P<file>.*)", line \d+, in .*(?:\n    .*)*')
_CARETS = re.compile(r"\n +[~^]+$", re.MULTILINE)
# After these, an exporter goes on with its IR, the overloads that it tried, or general advice.
_END_OF_THE_CAUSE = re.compile(
    r"\n\s*\n|\s*\[Caused by the value|\s*Tried overloads:|\s*Please feel free to request"
    r"|\s*\(Size-like symbols|:?\s+graph\(|\s*If you are trying to export a custom op"
    r"|\s*Check https://|\s*: \[num_users="
)
# onnxruntime names the C++ function that raised. Shape inference lists each node after the first.
_NOISE = re.compile(r"(?<!\S)\S+\.(?:cc|h):\d+ [^(\n]*::[^(\n]*\(.*?\) (?:const )?|\n\(op_type:.*")


def excerpt(error: str, *, of_an_exporter: bool) -> str:
    """`error` may end in frames. Those of an installed exporter say nothing about the model."""
    frames = [
        _CARETS.sub("", frame[0])
        for frame in _FRAME.finditer(error)
        if (is_users_code(frame["file"]) if of_an_exporter else not is_torchs_code(frame["file"]))
    ]
    text = _FRAME.sub("", error).strip()
    if of_an_exporter:
        cause = _END_OF_THE_CAUSE.split(text, maxsplit=1)[0]
    else:
        cause = text = _NOISE.sub("", text)
    cause = shortened(cause, _LONGEST_CAUSE)
    return "".join([cause, *dict.fromkeys(frames), "" if cause == text else f"\n{_CUT}"])
