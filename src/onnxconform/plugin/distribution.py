"""A run over xdist's workers: handing out its tests by case, and bringing back their bundles."""

from __future__ import annotations

import base64
import re
import shutil
from pathlib import Path
from typing import Any

from xdist.scheduler import LoadScopeScheduling

from onnxconform.bundles.writing import new_bundle
from onnxconform.core.shell import quoted
from onnxconform.testdata.folders import META_FILE, REPORT_FILE, files_in, read_meta, write_meta

# In a target's label: the opset, the style, then the backend and the provider after an @ each.
_AFTER_THE_EXPORTER = re.compile(r"-opset\d+(?:-inputs)?(?:@[\w.:/]+)*")


class ByCase(LoadScopeScheduling):  # type: ignore[misc]
    def _split_scope(self, nodeid: str) -> str:
        return _AFTER_THE_EXPORTER.sub("", nodeid)


def packed(bundle: Path) -> dict[str, Any]:
    """As plain data for a test's report. The folder is removed."""
    files = {
        name: base64.b64encode((bundle / name).read_bytes()).decode() for name in files_in(bundle)
    }
    sent = {"folder": str(bundle), "meta": read_meta(bundle), "files": files}
    shutil.rmtree(bundle)
    return sent


def unpack(sent: dict[str, Any], parent: Path) -> Path:
    with new_bundle(parent, sent["meta"]["title"], replace=True) as (folder, draft):
        for name, encoded in sent["files"].items():
            file, content = (draft / name).resolve(), base64.b64decode(encoded)
            if not file.is_relative_to(draft.resolve()):
                raise OSError(f"the worker sent a file from outside its bundle: {name}")
            if name == REPORT_FILE:
                there, here = (quoted(str(path)).encode() for path in (sent["folder"], folder))
                content = content.replace(there, here)
            if name != META_FILE:
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(content)
        write_meta(draft, sent["meta"])
    return folder
