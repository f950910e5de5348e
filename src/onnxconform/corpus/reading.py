"""A corpus: folders of ONNX test data, each a case, with an index if onnxconform wrote them."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxconform.core.errors import UsageError
from onnxconform.core.files import read_json, require_readable_format
from onnxconform.core.limits import LARGEST_INDEX
from onnxconform.core.packages import combined
from onnxconform.core.target import Target
from onnxconform.graph.inventory import operators_in
from onnxconform.graph.reading import opset_of
from onnxconform.results.sources import digest_of_files
from onnxconform.testdata.folders import META_FILE, StoredCase, read_meta, reading_meta
from onnxconform.testdata.layout import MODEL_FILE, read_model, read_tolerance, require_whole

INDEX_FILE = "index.json"
MARK = "onnxconform corpus"
"""The `kind` of an index, which tells it from anyone else's file of that name."""
_FOREIGN_EXPORTER = "file"


@dataclass(frozen=True)
class Corpus:
    root: Path
    cases: tuple[StoredCase, ...]

    @classmethod
    def read(cls, root: Path) -> Corpus:
        if not root.is_dir():
            raise UsageError(f"{root} is not a folder, so it is no corpus")
        index = read_index(root)
        cases = tuple(_indexed(root, index) if index else _found(root))
        if not cases:
            raise UsageError(f"{root} holds no case: a folder with {MODEL_FILE} and its test data")
        return cls(root, cases)

    @functools.cached_property
    def versions(self) -> dict[str, str]:
        return combined(case.versions for case in self.cases)


def require_sound(case: StoredCase) -> None:
    """Raise a `UsageError` that names the first file of the case which is missing or damaged."""
    folder = case.folder
    if not case.versions:
        require_whole(folder)
        read_tolerance(folder)
    elif meta := read_meta(folder):
        with reading_meta(folder):
            _require_sizes(folder, meta["sizes"])
    else:
        raise UsageError(f"{folder / META_FILE} is missing or damaged")


def _require_sizes(folder: Path, sizes: Mapping[str, int]) -> None:
    """Protobuf reads many a cut file without complaint, and nothing would miss a data set."""
    for name, size in sizes.items():
        file = f"{folder}{os.sep}{name}"  # There are 100,000, and a Path takes longer than a stat.
        try:
            found = os.stat(file).st_size  # noqa: PTH116
        except OSError as error:
            raise UsageError(f"{file} is missing ({error.strerror})") from error
        if found != size:
            raise UsageError(f"{file} is cut short or changed: it has {found} of {size} bytes")


def read_index(root: Path) -> dict[str, Any]:
    """Empty if there is none of ours."""
    file = root / INDEX_FILE
    index = read_json(file, LARGEST_INDEX) if file.exists() else None
    if not isinstance(index, dict) or index.get("kind") != MARK:
        return {}
    require_readable_format(index.get("format"), file)
    return index


def _indexed(root: Path, index: Mapping[str, Any]) -> Iterator[StoredCase]:
    try:
        for entry in index["cases"]:
            folder = Path(entry["folder"])
            if folder.is_absolute() or ".." in folder.parts:
                raise ValueError(f"{folder} is outside the corpus")
            yield StoredCase.from_json(entry, root / folder)
    except (KeyError, TypeError, ValueError) as error:
        raise UsageError(f"{root / INDEX_FILE} is damaged: {error!r}") from error


def _found(root: Path) -> Iterator[StoredCase]:
    """Anyone else's cases go by their paths. Those of a corpus of ours keep their ids."""
    for place, subfolders, files in os.walk(root, onerror=_refuse, followlinks=True):
        folder = Path(place)
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        if MODEL_FILE not in files and not any(n.startswith("test_data_set_") for n in subfolders):
            continue
        subfolders.clear()
        if entry := read_meta(folder).get("corpus"):
            if folder.parent.parent == root:  # Without it, nobody could tell what else is missing.
                raise UsageError(f"{root / INDEX_FILE} is missing or damaged")
            with reading_meta(folder):
                yield StoredCase.from_json(entry, folder)
        else:
            model = read_model(folder).proto
            name = folder.relative_to(root).as_posix() if folder != root else root.resolve().name
            target = Target(_FOREIGN_EXPORTER, opset_of(model) or 0)
            yield StoredCase(name, target, folder, operators_in(model))


def _refuse(error: OSError) -> None:
    raise UsageError(f"cannot read {error.filename}: {error.strerror}") from error


def corpus_digest(folders: Iterable[Path]) -> str:
    """A `meta.json` has the digests of its case's other files."""
    files = (
        [meta] if (meta := folder / META_FILE).exists() else sorted(folder.rglob("*.*"))
        for folder in folders
    )
    return digest_of_files(file for own in files for file in own)
