"""Commands for people to paste into their shell."""

from __future__ import annotations

import re
import shlex
import sys
from collections.abc import Iterable

_PLAIN_ON_WINDOWS = re.compile(r"[\w.:=/\\+-]+", re.ASCII)
# PowerShell takes curly quotes for straight ones.
_LIVE_IN_DOUBLE_QUOTES = re.compile(r'["\u201c-\u201e%!$`\n]|\\$')
_SINGLE_QUOTE = re.compile(r"['\u2018-\u201b]")


def command_line(words: Iterable[str]) -> str:
    return " ".join(map(quoted, words))


def quoted(word: str, platform: str = sys.platform) -> str:
    """On Windows, for both cmd and PowerShell; where no form suits both, for PowerShell."""
    if platform != "win32":
        return shlex.quote(word)
    if _PLAIN_ON_WINDOWS.fullmatch(word):
        return word
    if not _LIVE_IN_DOUBLE_QUOTES.search(word):
        return f'"{word}"'
    return "'" + _SINGLE_QUOTE.sub(r"\g<0>\g<0>", word) + "'"
