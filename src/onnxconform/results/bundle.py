"""A failure as a folder: ONNX test data, `meta.json`, and a report to paste into a bug tracker."""

from __future__ import annotations

import itertools
import json
import platform
import re
import shlex
import shutil
import tempfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxconform.core.compare import Output
from onnxconform.core.errors import UsageError, headline
from onnxconform.core.result import Result
from onnxconform.core.tolerance import Array, Tolerance
from onnxconform.core.versions import STACK, installed
from onnxconform.graph.storage import StoredModel
from onnxconform.graph.testdata import DataSet, write_test_data
from onnxconform.results.formats import FORMAT, require_readable_format

META_FILE = "meta.json"
_REPORT_FILE = "report.md"
_OWN_FILES = re.compile(r"meta\.json|report\.md|model\.onnx|.*\.data|test_data_set_\d+")
_LONGEST_NAME = 100


@dataclass(frozen=True)
class Exhibit:
    """A model, one input for it, and what should come out."""

    model: StoredModel | None
    inputs: dict[str, Array]
    expected: Sequence[Output]
    tolerance: Tolerance
    target: dict[str, Any]


def write_bundle(
    parent: Path,
    title: str,
    result: Result,
    exhibit: Exhibit | None,
    *,
    command: str,
    replace: bool,
) -> Path:
    """Write a folder under `parent`, whole or not at all. With `replace`, over an earlier run's."""
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=parent, prefix=".draft-") as drafts:
        draft = Path(drafts, "bundle")
        draft.mkdir()
        folder = _free_folder(parent, title, replace)
        runnable = exhibit is not None and exhibit.model is not None
        if exhibit and exhibit.model:
            outputs = [output.value for output in exhibit.expected]
            write_test_data(draft, exhibit.model, [DataSet(exhibit.inputs, outputs)])
        replay = shlex.join(["onnxconform", "replay", str(folder)]) if runnable else ""
        meta = _meta(title, result, exhibit, command or replay)
        (draft / META_FILE).write_text(json.dumps(meta, indent=2) + "\n", encoding="utf-8")
        (draft / _REPORT_FILE).write_text(_report(meta, result, replay), encoding="utf-8")
        shutil.rmtree(folder, ignore_errors=True)
        draft.rename(folder)
    return folder


def read_meta(folder: Path) -> dict[str, Any]:
    """Empty for test data that is not a bundle."""
    file = folder / META_FILE
    if not file.exists():
        return {}
    try:
        meta = json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read {file}: {error}") from error
    if not isinstance(meta, dict) or "verdict" not in meta:
        return {}
    require_readable_format(meta.get("format"), file)
    return meta


def _free_folder(parent: Path, title: str, replace: bool) -> Path:
    name = re.sub(r"[^\w.+@-]+", "_", title, flags=re.ASCII).strip("._-") or "model"
    if len(name) > _LONGEST_NAME:
        name = f"{name[:_LONGEST_NAME]}-{zlib.crc32(title.encode()):08x}"
    folders = (parent / (name if n == 1 else f"{name}-{n}") for n in itertools.count(1))
    return next(f for f in folders if not f.exists() or (replace and _is_bundle_of(f, title)))


def _is_bundle_of(folder: Path, title: str) -> bool:
    """Whether all that is there came from an earlier run of the same check."""
    try:
        same = read_meta(folder).get("title") == title
    except UsageError:
        return False
    return same and all(_OWN_FILES.fullmatch(path.name) for path in folder.iterdir())


def _meta(title: str, result: Result, exhibit: Exhibit | None, command: str) -> dict[str, Any]:
    meta: dict[str, Any] = {
        "format": FORMAT,
        "title": title,
        "verdict": result.verdict,
        "blame": result.blame,
        "message": result.message,
        "command": command,
        "versions": installed("onnxconform", *STACK) | {"python": platform.python_version()},
        "platform": platform.platform(),
    }
    if exhibit:
        meta["target"] = exhibit.target
        meta["tolerance"] = {"rtol": exhibit.tolerance.rtol, "atol": exhibit.tolerance.atol}
        meta["outputs"] = [
            {"path": out.path, "is_number": out.is_number, "usual_magnitude": out.usual_magnitude}
            for out in exhibit.expected
        ]
    return meta


def _report(meta: dict[str, Any], result: Result, replay: str) -> str:
    facts = meta.get("target", {}) | meta["versions"] | {"platform": meta["platform"]}
    sections = [
        f"# {result.verdict} (blame: {result.blame})",
        _code_block(f"{headline(meta['title'])}\n\n{result.details}"),
        "## Environment",
        _code_block("\n".join(f"{name}: {value}" for name, value in facts.items())),
    ]
    if commands := dict.fromkeys(filter(None, (meta["command"], replay))):
        sections += ["## To repeat it", _code_block("\n".join(commands))]
    if replay:
        sections.append(
            "`model.onnx` is the exported model. `test_data_set_0` holds its inputs, and the "
            "outputs that eager PyTorch gives for them."
        )
    return "\n\n".join(sections) + "\n"


def _code_block(text: str) -> str:
    """Fenced with more backticks than the text has in a row, so that it stays text."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}text\n{text}\n{fence}"
