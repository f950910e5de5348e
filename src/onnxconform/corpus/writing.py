"""Adding cases to a corpus. Each appears whole, and no file of anyone else's is touched."""

from __future__ import annotations

import contextlib
import json
import re
import shutil
import tempfile
import time
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from onnxconform.core.errors import UsageError, headline
from onnxconform.core.files import FORMAT, replace_text, taking_turns
from onnxconform.core.target import Target
from onnxconform.core.verdicts import DEATHS
from onnxconform.corpus.reading import INDEX_FILE, MARK, read_index
from onnxconform.results.records import Record
from onnxconform.testdata.folders import (
    META_FILE,
    StoredCase,
    foreign_file,
    put_in_place,
    read_meta,
    write_meta,
)

_DRAFT = ".onnxconform-draft-"
_LONGEST_NAME = 80


def _require_writable(root: Path) -> None:
    try:
        root.mkdir(parents=True, exist_ok=True)
        with new_draft(root):
            pass
    except OSError as error:
        raise UsageError(f"cannot write a corpus to {root}: {error.strerror}") from error
    if (root / INDEX_FILE).exists() and not read_index(root):
        raise UsageError(f"{root / INDEX_FILE} is not the index of a corpus; it was left as it is")


def folder_for(root: Path, case: str, target: Target) -> Path:
    """As ONNX's runner wants it. The checksum keeps apart ids that differ only in case or signs."""
    kind = re.sub(r"[^\w.+-]+", "_", str(target.at_home), flags=re.ASCII).strip(".")
    words = re.findall(r"[A-Za-z\d]+", re.sub(r"(?<![^:])(Test|test_)", "", case))
    name = "_".join(words)[:_LONGEST_NAME]
    checksum = zlib.crc32(f"{case} {target.at_home}".encode(errors="replace"))
    return root / kind[-_LONGEST_NAME:] / f"test_{name}_{checksum:08x}"


@contextlib.contextmanager
def new_draft(root: Path) -> Iterator[Path]:
    """Not beside the cases, where ONNX's runner would take it for one."""
    with tempfile.TemporaryDirectory(dir=root, prefix=_DRAFT, ignore_cleanup_errors=True) as home:
        (draft := Path(home, "new")).mkdir()
        yield draft


def add(draft: Path, case: StoredCase) -> None:
    meta = read_meta(draft)
    (draft / META_FILE).unlink()
    sizes = {name: (draft / name).stat().st_size for name in meta["files"]}
    write_meta(draft, meta | {"corpus": case.to_json(), "sizes": sizes})
    with taking_turns(case.folder.parents[1] / INDEX_FILE):
        _require_ours(case.folder)
        case.folder.parent.mkdir(exist_ok=True)
        put_in_place(draft, case.folder)


def write_index(root: Path, left_out: Mapping[str, Mapping[str, str]], started: float) -> int:
    """Of all the cases that are there now, whose number it returns. `left_out` is by folder."""
    for draft in root.glob(f"{_DRAFT}*"):
        with contextlib.suppress(OSError):  # Another run has just finished with it.
            if draft.stat().st_mtime < started:
                shutil.rmtree(draft)
    with taking_turns(root / INDEX_FILE):
        return _write_index(root, left_out)


def _write_index(root: Path, left_out: Mapping[str, Mapping[str, str]]) -> int:
    metas = {file.parent: read_meta(file.parent) for file in sorted(root.glob(f"*/*/{META_FILE}"))}
    cases = [
        {"folder": folder.relative_to(root).as_posix(), **meta["corpus"]}
        for folder, meta in metas.items()
        if "corpus" in meta and not folder.parent.name.startswith(_DRAFT)
    ]
    absent = {**read_index(root).get("left_out", {}), **left_out}
    for case in cases:
        absent.pop(case["folder"], None)
    index: dict[str, Any] = {"format": FORMAT, "kind": MARK, "cases": cases}
    replace_text(root / INDEX_FILE, json.dumps(index | {"left_out": dict(sorted(absent.items()))}))
    return len(cases)


def _require_ours(folder: Path) -> None:
    if folder.is_symlink() or folder.is_file():
        raise UsageError(f"{folder} is not a case of this corpus, and was left as it is")
    name = foreign_file(folder, verdict="pass")
    if name or (any(folder.glob("*")) and "corpus" not in read_meta(folder)):
        raise UsageError(
            f"{folder / (name or META_FILE)} is not as onnxconform wrote it, so its case was left "
            "as it is; to have that written again, remove the folder"
        )


class HarvestLog:
    def __init__(self, root: Path) -> None:
        _require_writable(root)
        self.problems: list[str] = []
        self._root = root
        self._started = time.time()
        self._written = self._kept = 0
        self._left_out: dict[str, dict[str, str]] = {}

    def add(self, record: Record, left_out: str = "skipped", problem: str = "") -> None:
        """`left_out` says why the case was not written, and is empty if it was."""
        folder = folder_for(self._root, record.case, record.target)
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
            total = write_index(self._root, self._left_out, self._started)
            lines.insert(0, f"\nwrote {self._written:,} cases to {self._root}, which has {total:,}")
        except (UsageError, OSError) as error:
            self.problems.append(f"cannot write the index of {self._root}: {error}")
        return [*lines, *self.problems]
