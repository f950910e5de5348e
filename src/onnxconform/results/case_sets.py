"""Case ids as a baseline writes them, in which `*` stands for any text."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable


class CaseSet:
    """It tells whether it has a case in about the same time, however many ids it is made of."""

    def __init__(self, written: Iterable[str]) -> None:
        self._exact: set[str] = set()
        self._patterns: defaultdict[str, list[str]] = defaultdict(list)
        """By what comes before their first star."""
        for each in dict.fromkeys(written):
            start, star, _ = each.partition("*")
            if star:
                self._patterns[start].append(each)
            else:
                self._exact.add(each)
        self._lengths = sorted(set(map(len, self._patterns)))

    def __contains__(self, case: str) -> bool:
        return bool(self.matching(case))

    def matching(self, case: str) -> list[str]:
        """Those of the written ids that stand for it."""
        starts = (case[:length] for length in self._lengths if length <= len(case))
        patterns = (each for start in starts for each in self._patterns.get(start, ()))
        return [case] * (case in self._exact) + [p for p in patterns if _matches(p, case)]


def _matches(pattern: str, case: str) -> bool:
    """Brackets are not special, since case ids are full of them."""
    return bool(re.fullmatch(".*".join(map(re.escape, pattern.split("*"))), case))
