"""A model on disk and in memory at once, whatever its size."""

from __future__ import annotations

import contextlib
import copy
import functools
import math
import os
import shutil
import tempfile
import uuid
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import onnx
from onnx.external_data_helper import ExternalDataInfo, uses_external_data

from onnxconform.core.errors import UsageError
from onnxconform.graph.reading import stored_tensors

# Protobuf's limit is 2 GiB a message; the rest is room for the graph itself.
LARGEST_INLINE_BYTES = 1_900_000_000
ModelSource = onnx.ModelProto | bytes | str | os.PathLike[str]
# Windows maps a file only from a multiple of this.
_ALIGNMENT = 1 << 16


@dataclass(frozen=True)
class StoredModel:
    """`proto` holds its weights unless they are too large: then they lie beside `path`."""

    proto: onnx.ModelProto
    path: Path

    @classmethod
    def of(cls, source: ModelSource, scratch: Path) -> StoredModel:
        """Take in a model in any form that an exporter may return it."""
        if isinstance(source, str | os.PathLike):
            stored = cls.read(Path(source))
            if stored.data_files:
                return stored
            source = stored.proto
        if isinstance(source, bytes):
            source = onnx.load_model_from_string(source)
        if not isinstance(source, onnx.ModelProto):
            kind = "None" if source is None else f"a {type(source).__name__}"
            raise TypeError(f"it returned {kind}, not a ModelProto, bytes or a path")
        path = scratch / f"{uuid.uuid4().hex}.onnx"
        data_file = path.with_suffix(".data").name
        onnx.save(source, path, save_as_external_data=is_too_large(source), location=data_file)
        return cls(source, path)

    @classmethod
    def read(cls, path: Path) -> StoredModel:
        return cls.with_weights(onnx.load(path, format="protobuf", load_external_data=False), path)

    @classmethod
    def with_weights(cls, proto: onnx.ModelProto, path: Path) -> StoredModel:
        """`proto` is the content of `path`. Its external data is read in, if it fits."""
        if not is_too_large(proto):
            onnx.load_external_data_for_model(proto, str(path.parent))
        return cls(proto, path)

    @classmethod
    @contextlib.contextmanager
    def temporary(cls, proto: onnx.ModelProto, scratch: Path) -> Iterator[StoredModel]:
        with tempfile.TemporaryDirectory(dir=scratch, ignore_cleanup_errors=True) as folder:
            yield cls.of(proto, Path(folder))

    @property
    def data_files(self) -> list[str]:
        """The files, relative to `path`'s folder, that hold weights which `proto` does not."""
        return data_files_of(self.proto)

    @property
    def whole(self) -> onnx.ModelProto:
        """With all its weights, for anyone outside. It is not to be changed."""
        return self.whole_copy() if self.data_files else self.proto

    def whole_copy(self) -> onnx.ModelProto:
        """A proto to change at will, with all its weights."""
        proto = copy.deepcopy(self.proto)
        onnx.load_external_data_for_model(proto, str(self.path.parent))
        return proto

    def within(self, scratch: Path) -> StoredModel:
        """Itself, or a copy if it lies among the user's files, where nothing may be written."""
        if self.path.is_relative_to(scratch):
            return self
        path = Path(tempfile.mkdtemp(dir=scratch), "model.onnx")
        self.copy_to(path)
        return StoredModel(self.proto, path)

    def copy_to(self, path: Path) -> None:
        onnx.save(self.proto, path)
        for name in self.data_files:
            (path.parent / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(self.path.parent / name, path.parent / name)


class TestedModel:
    """The model of a result. It raises if its weights on disk have changed since the check."""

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


def data_files_of(model: onnx.ModelProto) -> list[str]:
    tensors = filter(uses_external_data, stored_tensors(model))
    return sorted({ExternalDataInfo(tensor).location for tensor in tensors})


def is_plain_file_in(folder: Path, name: str) -> bool:
    """onnx reads no other: no link of either kind, and nothing outside the folder."""
    file = (folder / name).resolve()
    is_inside = file.is_relative_to(home := folder.resolve())
    return is_inside and file == Path(os.path.normpath(home / name)) and file.stat().st_nlink == 1


def is_too_large(model: onnx.ModelProto) -> bool:
    """Whether the weights would not fit in one protobuf message."""
    return weight_bytes(model) > LARGEST_INLINE_BYTES


def weight_bytes(model: onnx.ModelProto) -> int:
    """Reads none of them."""
    return sum(
        math.prod(tensor.dims) * onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
        for tensor in stored_tensors(model)
        if tensor.data_type != onnx.TensorProto.UNDEFINED
    )


def load_if_small(path: Path) -> onnx.ModelProto | Path:
    proto = StoredModel.read(path).proto
    return path if is_too_large(proto) else proto
