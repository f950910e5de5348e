"""The regular expression by which a recorded failure will be known again."""

from __future__ import annotations

import re

from onnxconform.core.errors import headline
from onnxconform.core.result import EXAMPLE_PASSED, message_in

WHAT_DIFFERS = re.compile(r"(?:values|dtype|shape|count) differs?\b")
_LONGEST_PATTERN = 100
# What differs between runs of one failure: paths, addresses, counts and numbered names.
_INCIDENTAL = re.compile(r"""(?<![\w/])(?:[A-Z]:)?[/\\][^\s'",)]+|0x[0-9a-f]+|(?<![A-Za-z\d])\d+""")
# What onnx and onnxruntime put before the cause, down to a C++ file, line and signature.
_PREAMBLE = re.compile(
    r"^.*(Status Message: |\[ONNXRuntimeError\] : \d+ : |Inference error\(s\): )"
    r"(\S+:\d+ [^(]*::[^(]*\(.*?\) (const )?)?"
)
_VALUE_DUMP = re.compile(r"\s*\[Caused by the value.*")
_QUOTED_NAME = re.compile(r"'\w+'")
_WHICH_BACKEND = re.compile(r"^\S+ (cannot \w+) the model: ")
# Its name tells little, as an exporter may name a Cast after the Add that it serves.
_NODE = re.compile(r' #\d+ "[^"]*"|(?<=node) (?:node_|/)[\w/.]+| "(?:node_|/)[\w/.]+"')
_ROOT_CAUSE = re.compile(r"Caused by:\n(?: +\d+: .*\n)* +(?:\d+: )?(.+)")
_QUOTED_VALUE = re.compile(r"""'[\w/.]+'|"[^"]*"|(?<=node name: )[^)]*|(?<=name: )\S+""")
_SHAPE = re.compile(r"[\s,]+|[(\[{][-\s,?]*[)\]}]")
_FRAME = re.compile(r'^  File ".*", line \d+, in (\S+)$', re.MULTILINE)


def pattern_for(message: str) -> str:
    line = headline(message)
    if kind := WHAT_DIFFERS.search(line):
        # Or an export that is wrong on some inputs could go wrong on all, unnoticed.
        return f"(?s){kind[0]}.*{EXAMPLE_PASSED}" if EXAMPLE_PASSED in message else kind[0]
    line = _without_preamble(line)
    parts = (re.sub(r"([\\.^$*+?()\[\]{}|])", r"\\\1", part) for part in _lasting_parts(line))
    return re.sub(r"[^ -~]", ".", ".+".join(parts)).removeprefix(".+").strip()


def gist_of(message: str) -> str:
    """An error in a few words that are the same each time, with the function that raised it."""
    line = _QUOTED_NAME.sub("'_'", _VALUE_DUMP.sub("", headline(message)))
    words = "_".join(_lasting_parts(line))
    where = "".join(f" in {function}" for function in _FRAME.findall(message)[-1:])
    return " ".join(re.sub(r"[^ -~]|\*", ".", words + where).split())


def error_in(details: str) -> str:
    """A failure's error on one line, with the root cause that Rust libraries put at the end."""
    line, _, rest = message_in(details).strip().partition("\n")
    root = _ROOT_CAUSE.search(rest)
    line = _WHICH_BACKEND.sub(r"\1: ", _VALUE_DUMP.sub("", line))
    line = _without_preamble(line)
    return _NODE.sub("", f"{line}: {root[1]}" if root else line)


def lasting_words(error: str) -> str:
    """What all cases with this error have in common: no name of a node, no shape and no count."""
    return _SHAPE.sub("", _INCIDENTAL.sub("", _QUOTED_VALUE.sub("", error)))[: 2 * _LONGEST_PATTERN]


def _without_preamble(line: str) -> str:
    """A short line is left whole."""
    return (_PREAMBLE.sub("", line) or line) if len(line) > _LONGEST_PATTERN else line


def _lasting_parts(line: str) -> list[str]:
    """Shortened once the details are out, or one long path would leave nothing to match."""
    words = _INCIDENTAL.sub("\0", line)
    if len(words) > _LONGEST_PATTERN:
        words = words[:_LONGEST_PATTERN].rsplit(" ", 1)[0]
    return words.split("\0")
