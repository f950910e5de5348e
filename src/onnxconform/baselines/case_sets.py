"""Case ids as a baseline writes them, with `*` for any text."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

_WILDCARD = re.compile(r"(?<!\\)\*")


def as_written(case: str) -> str:
    """So that it stands for itself alone."""
    return case.replace("*", r"\*")


def is_a_pattern(written: str) -> bool:
    return _WILDCARD.search(written) is not None


class CaseSet:
    """It finds a case among any number of ids at once, and tries only patterns that could fit."""

    def __init__(self, written: Iterable[str]) -> None:
        self._exact: defaultdict[str, list[str]] = defaultdict(list)
        self._patterns: defaultdict[str, list[tuple[str, str, list[str]]]] = defaultdict(list)
        """By what comes before their first star; each with its longest part, and all of them."""
        for each in dict.fromkeys(written):
            parts = [part.replace(r"\*", "*") for part in _WILDCARD.split(each)]
            if len(parts) > 1:
                self._patterns[parts[0]].append((each, max(parts, key=len), parts))
            else:
                for case in {each, parts[0]}:  # An id may have a backslash of its own there.
                    self._exact[case].append(each)
        self._lengths = sorted(set(map(len, self._patterns)))

    def __contains__(self, case: str) -> bool:
        return bool(self.matching(case))

    def matching(self, case: str) -> list[str]:
        """Those of the written ids that stand for it."""
        fitting = [
            written
            for length in self._lengths
            if length <= len(case)
            for written, longest, parts in self._patterns.get(case[:length], ())
            if longest in case and _fits(parts, case)
        ]
        return [*self._exact.get(case, ()), *fitting]


def _fits(parts: Sequence[str], case: str) -> bool:
    """The first place for each part is as good as any, so nothing has to be tried twice."""
    first, *middle, last = parts
    start, end = len(first), len(case) - len(last)
    for part in middle:
        if (found := case.find(part, start, end)) < 0:
            return False
        start = found + len(part)
    return start <= end and case.endswith(last)
