"""The model that a result holds, whose weights must outlast the check's own files."""

from __future__ import annotations

import copy
import functools
import shutil
import tempfile
import weakref
from pathlib import Path

import onnx
from onnx.external_data_helper import ExternalDataInfo, uses_external_data

from onnxconform.core.errors import UsageError
from onnxconform.graph.reading import stored_tensors
from onnxconform.graph.storage import StoredModel

# Windows maps a file only from a multiple of this.
_ALIGNMENT = 1 << 16


class TestedModel:
    __test__ = False

    def __init__(self, stored: StoredModel) -> None:
        self._stored = stored
        self._stamps = self._current_stamps()

    @functools.cached_property
    def whole(self) -> onnx.ModelProto:
        self._require_unchanged()
        return self._stored.whole

    def move_out_of(self, scratch: Path) -> None:
        """Into a folder that lasts as long as this object does."""
        if not self._stamps or not self._stored.path.is_relative_to(scratch):
            return
        folder = Path(tempfile.mkdtemp(prefix="onnxconform-"))
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        for name in self._stamps:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(self._stored.path.parent / name, folder / name)
        self._stored = StoredModel(self._stored.proto, folder / self._stored.path.name)
        self._stamps = self._current_stamps()

    def save(self, path: Path) -> None:
        """What is there already stays until the new files are whole."""
        self._require_unchanged()
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=path.parent, prefix=".draft-") as drafts:
                draft, data = Path(drafts, path.name), Path(drafts, f"{path.name}.data")
                onnx.save(self._with_weights_in(data) if self._stamps else self.whole, draft)
                for file in filter(Path.exists, (data, draft)):
                    file.replace(path.with_name(file.name))
        except OSError as error:
            raise UsageError(f"cannot save the model as {path}: {error.strerror}") from error

    def _with_weights_in(self, data: Path) -> onnx.ModelProto:
        """Its files are joined into that one, and no weight passes through a proto."""
        proto, starts = copy.deepcopy(self._stored.proto), {}
        with data.open("wb") as joined:
            for name in self._stamps:
                starts[name] = joined.tell() + joined.write(bytes(-joined.tell() % _ALIGNMENT))
                with (self._stored.path.parent / name).open("rb") as part:
                    shutil.copyfileobj(part, joined)
        for tensor in filter(uses_external_data, stored_tensors(proto)):
            old = ExternalDataInfo(tensor)
            offset, (size, _) = old.offset or 0, self._stamps[old.location]
            length = size - offset if old.length is None else old.length
            new = {"location": data.name, "offset": starts[old.location] + offset, "length": length}
            del tensor.external_data[:]
            for key, value in new.items():
                tensor.external_data.add(key=key, value=str(value))
        return proto

    def _current_stamps(self) -> dict[str, tuple[int, int]]:
        files = {name: self._stored.path.parent / name for name in self._stored.data_files}
        stats = {name: file.stat() for name, file in files.items() if file.exists()}
        stamps = {name: (stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()}
        return dict.fromkeys(files, (-1, 0)) | stamps

    def _require_unchanged(self) -> None:
        for name, stamp in self._current_stamps().items() if self._stamps else ():
            if stamp != self._stamps[name] or stamp[0] < 0:
                file = self._stored.path.parent / name
                raise UsageError(f"the weights that were tested are no longer in {file}")
