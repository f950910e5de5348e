"""Folders of test data, written whole or not at all, and never over somebody's own files."""

from __future__ import annotations

import contextlib
import hashlib
import json
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from onnxconform.core.errors import UsageError
from onnxconform.core.files import FORMAT, read_json, require_readable_format
from onnxconform.core.operators import Operators
from onnxconform.core.target import Target
from onnxconform.results.records import operators_from, target_from, target_to_json

META_FILE = "meta.json"
REPORT_FILE, MASKS_FILE, LAYERS_FILE = "report.md", "masks.npz", "layers.csv"


@contextlib.contextmanager
def drafting(folder: Path) -> Iterator[Path]:
    """An empty folder to fill. It takes the place of `folder` if the block ends without error."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".draft-") as drafts:
        draft = Path(drafts, "new")
        draft.mkdir()
        yield draft
        put_in_place(draft, folder)


def put_in_place(draft: Path, folder: Path) -> None:
    """What it replaces is moved beside the draft, to go with the temporary folder around that."""
    replaced = draft.with_name("old")
    try:
        if folder.exists():
            folder.rename(replaced)
        draft.rename(folder)
    except BaseException:
        if replaced.exists() and not folder.exists():
            replaced.rename(folder)
        raise


def write_meta(folder: Path, meta: Mapping[str, Any]) -> None:
    """Last of all, since it lists the other files so that they can be told from the user's."""
    files = {name: _digest(folder / name) for name in files_in(folder)}
    text = json.dumps({"format": FORMAT, **meta, "files": files}, indent=2)
    (folder / META_FILE).write_text(text + "\n", encoding="utf-8")


def read_meta(folder: Path) -> dict[str, Any]:
    """Empty for test data that somebody else wrote."""
    file = folder / META_FILE
    if not file.exists():
        return {}
    meta = read_json(file)
    if not isinstance(meta, dict) or "verdict" not in meta:
        return {}
    require_readable_format(meta.get("format"), file)
    return meta


@contextlib.contextmanager
def reading_meta(folder: Path) -> Iterator[None]:
    """For a block that takes the fields of the folder's meta to be as they were written."""
    try:
        yield
    except UsageError:
        raise
    except (TypeError, AttributeError, LookupError, ValueError) as error:
        raise UsageError(f"{folder / META_FILE} is damaged: {error}") from error


def foreign_file(folder: Path, **identity: Any) -> str | None:
    """A file that is not, unchanged, from an earlier writing with these fields in its meta."""
    try:
        meta = read_meta(folder)
    except UsageError:
        return META_FILE
    own = meta.get("files")
    if not isinstance(own, dict) or not identity.items() <= meta.items():
        return next(files_in(folder), None)
    for name in files_in(folder):
        if name != META_FILE and (name not in own or own[name] != _digest(folder / name)):
            return name
    return None


def require_unchanged(folder: Path, meta: Mapping[str, Any]) -> None:
    for name, digest in meta["files"].items():
        if _digest(folder / name) != digest:
            raise UsageError(f"{folder / name} has been changed since it was written")


def files_in(folder: Path) -> Iterator[str]:
    found = (path for path in sorted(folder.rglob("*")) if path.is_symlink() or not path.is_dir())
    return (path.relative_to(folder).as_posix() for path in found)


def _digest(file: Path) -> str | None:
    if file.is_symlink() or not file.is_file():
        return None
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()


@dataclass(frozen=True)
class StoredCase:
    case: str
    target: Target
    """That of the export, with the passes that its model has been through."""
    folder: Path
    operators: Operators = field(default_factory=dict)
    family: str | None = None
    """The built-in exporter that its exporter is or extends."""
    versions: Mapping[str, str] = field(default_factory=dict)
    """Of the packages that made it. They are empty for anyone else's test data."""

    def to_json(self) -> dict[str, Any]:
        """Without its folder, so that it can be moved."""
        return {
            "case": self.case,
            **target_to_json(self.target),
            "family": self.family,
            "versions": self.versions,
            "operators": self.operators,
        }

    @classmethod
    def from_json(cls, entry: Mapping[str, Any], folder: Path) -> StoredCase:
        operators, versions = operators_from(entry["operators"]), dict(entry["versions"])
        target = target_from(entry)
        return cls(str(entry["case"]), target, folder, operators, entry["family"], versions)
