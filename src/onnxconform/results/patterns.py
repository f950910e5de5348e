"""The regular expression by which a recorded failure will be known again."""

from __future__ import annotations

import re

from onnxconform.core.errors import headline

_LONGEST_PATTERN = 100
# What differs between runs of one failure: paths, addresses, counts and numbered names.
_INCIDENTAL = re.compile(r"""(?<![\w/])(?:[A-Z]:)?[/\\][^\s'",)]+|0x[0-9a-f]+|(?<![A-Za-z\d])\d+""")


def pattern_for(message: str) -> str:
    line = headline(message)
    if kind := re.search(r"(values|dtype|shape|count) differs?\b", line):
        return kind[0]
    if len(line) > _LONGEST_PATTERN:
        # The runtime's own preamble says little; and half a word would not match a number.
        line = re.sub(r".*(Status Message: |\[ONNXRuntimeError\] : \d+ : )", "", line)
        line = line[:_LONGEST_PATTERN].rsplit(" ", 1)[0] if len(line) > _LONGEST_PATTERN else line
    parts = (re.sub(r"([\\.^$*+?()\[\]{}|])", r"\\\1", part) for part in _INCIDENTAL.split(line))
    return re.sub(r"[^ -~]", ".", ".+".join(parts)).removeprefix(".+").strip()
