"""What became of each case while a corpus was written. It lives where results arrive."""

from __future__ import annotations

import time
from collections import Counter
from pathlib import Path

from onnxconform.core.errors import UsageError, headline
from onnxconform.core.verdicts import DEATHS
from onnxconform.results import corpus_writing
from onnxconform.results.records import Record


class HarvestLog:
    def __init__(self, root: Path) -> None:
        corpus_writing.require_writable(root)
        self.problems: list[str] = []
        self._root = root
        self._started = time.time()
        self._written = self._kept = 0
        self._left_out: dict[str, dict[str, str]] = {}

    def add(self, record: Record, left_out: str = "skipped", problem: str = "") -> None:
        """`left_out` says why the case was not written, and is empty if it was."""
        folder = corpus_writing.folder_for(self._root, record.case, record.target)
        if problem:
            self.problems.append(problem)
        elif not left_out:
            self._written += 1
        else:
            about = {"case": record.case, "target": str(record.target), "reason": left_out}
            self._left_out[folder.relative_to(self._root).as_posix()] = about
            self._kept += folder.exists()
            if record.verdict in DEATHS and not record.known:
                how = headline(record.message)
                self.problems.append(f"{record.case} on {record.target} was not written: {how}")

    def finish(self) -> list[str]:
        """Write the index, and return the lines that end the run."""
        reasons = Counter(about["reason"] for about in self._left_out.values())
        lines = [f"{count:6} left out: {reason}" for reason, count in reasons.most_common()]
        if self._kept:
            lines.append(f"{self._kept:6} of those keep the case that an earlier run wrote")
        if not self._written:
            self.problems.append("no case was written")
        try:
            total = corpus_writing.write_index(self._root, self._left_out, self._started)
            lines.insert(0, f"\nwrote {self._written:,} cases to {self._root}, which has {total:,}")
        except (UsageError, OSError) as error:
            self.problems.append(f"cannot write the index of {self._root}: {error}")
        return [*lines, *self.problems]
