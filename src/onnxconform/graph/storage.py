"""A model on disk and in memory at once, whatever its size."""

from __future__ import annotations

import contextlib
import copy
import filecmp
import functools
import itertools
import os
import shutil
import tempfile
import uuid
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
from onnx.external_data_helper import ExternalDataInfo

from onnxconform.core.errors import UsageError
from onnxconform.core.limits import MIB
from onnxconform.core.tolerance import Array
from onnxconform.graph import weights
from onnxconform.graph.weights import external_tensors, weight_bytes

# Protobuf's limit is 2 GiB a message; the rest is room for the graph itself.
LARGEST_INLINE_BYTES = 1_900_000_000
# A check copies a proto many times, so it keeps more weights than this out of it.
LARGEST_LIGHT_BYTES = 64 * MIB
ModelSource = onnx.ModelProto | bytes | str | os.PathLike[str]
# Windows maps a file only from a multiple of this.
_ALIGNMENT = 1 << 16


@dataclass(frozen=True)
class StoredModel:
    """`proto` holds its weights unless they are heavy: then they lie beside `path`.

    That is our own affair. Anyone outside gets one proto and one file, as far as those can hold it.
    """

    proto: onnx.ModelProto
    path: Path

    @classmethod
    def of(cls, source: ModelSource, scratch: Path) -> StoredModel:
        """Take in a model in any form that an exporter may return it."""
        if isinstance(source, str | os.PathLike):
            proto = onnx.load(source, format="protobuf", load_external_data=False)
            if is_heavy(weight_bytes(proto)) and data_files_of(proto):
                stored = cls.opened(proto, Path(source), scratch)
                return stored if is_too_large(proto) else stored.variant(stored.proto, scratch)
            onnx.load_external_data_for_model(proto, str(Path(source).parent))
        elif isinstance(source, bytes):
            proto = onnx.load_model_from_string(source)
        elif isinstance(source, onnx.ModelProto):
            proto = source
        else:
            kind = "None" if source is None else f"a {type(source).__name__}"
            raise TypeError(f"it returned {kind}, not a ModelProto, bytes or a path")
        if is_heavy(weight_bytes(proto)):
            return cls._light(copy.deepcopy(proto) if proto is source else proto, _new_in(scratch))
        onnx.save(proto, path := scratch / _new_name())
        return cls(proto, path)

    @classmethod
    def opened(cls, proto: onnx.ModelProto, path: Path, scratch: Path) -> StoredModel:
        """`proto` is the content of `path`, and is used up.

        Up to 2 GB the model no longer depends on those files, which their owner may change.
        """
        if not is_heavy(weight_bytes(proto)):
            return cls.with_weights(proto, path)
        if not data_files_of(proto):
            return cls._light(proto, _new_in(scratch))
        _require_readable(proto, path.parent)
        stored = cls(proto, path) if is_too_large(proto) else cls(proto, path).within(scratch)
        constants = itertools.filterfalse(weights.is_weight, external_tensors(proto))
        weights.read_in(constants, path.parent)
        return stored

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

    @classmethod
    def _light(cls, proto: onnx.ModelProto, path: Path) -> StoredModel:
        """It uses `proto` up."""
        weights.move_out(proto, path.with_suffix(".data"))
        path.write_bytes(content := proto.SerializeToString())
        return cls(onnx.load_model_from_string(content), path)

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
        weights.read_in(external_tensors(proto), self.path.parent)
        return proto

    def in_one_piece(self) -> StoredModel:
        """With a whole proto; and with one file, unless it is too large for that."""
        whole, path = self.whole, self.path
        if whole is not self.proto and not is_too_large(whole):
            path = path.with_suffix(".whole.onnx")
            if not path.exists():
                onnx.save(whole, path)
        return StoredModel(whole, path)

    def variant(self, edited: onnx.ModelProto, scratch: Path) -> StoredModel:
        """`edited` was made from a copy of `proto`, and goes on using the same weights' files."""
        if not data_files_of(edited):
            return self.of(edited, scratch)
        return self._light(edited, self.within(scratch).path.with_name(_new_name()))

    def values_of(self, tensor: onnx.TensorProto) -> Array:
        return weights.values_of([tensor], self.path.parent)[tensor.name]

    def is_same_as(self, other: StoredModel) -> bool:
        return self.proto == other.proto and all(
            filecmp.cmp(self.path.parent / name, other.path.parent / name, shallow=False)
            for name in self.data_files
        )

    def within(self, scratch: Path) -> StoredModel:
        """Itself, or a copy if it lies among the user's files, where nothing may be written."""
        if self.path.is_relative_to(scratch):
            return self
        self._copy_as_it_is(path := _new_in(scratch))
        return StoredModel(self.proto, path)

    def copy_to(self, path: Path) -> None:
        """As one file, unless it is too large for that."""
        if is_too_large(self.proto):
            self._copy_as_it_is(path)
        else:
            onnx.save(self.whole, path)

    def _copy_as_it_is(self, path: Path) -> None:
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
        self._owns_its_folder = False

    def __getstate__(self) -> dict[str, Any]:
        """A copy may outlast the folder, so it takes the weights with it if they fit."""
        if not self._owns_its_folder or is_too_large(self._stored.proto):
            return vars(self)
        return vars(TestedModel(StoredModel(self.whole, self._stored.path)))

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
            try:
                (self._stored.path.parent / name).rename(folder / name)
            except OSError:  # It is on another drive, or Windows has it mapped still.
                shutil.copyfile(self._stored.path.parent / name, folder / name)
        self._owns_its_folder = True
        self._stored = StoredModel(self._stored.proto, folder / self._stored.path.name)
        self._stamps = self._current_stamps()

    def save(self, path: Path) -> None:
        """What is there already stays until the new files are whole."""
        self._require_unchanged()
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=path.parent, prefix=".draft-") as drafts:
                draft, data = Path(drafts, path.name), Path(drafts, f"{path.name}.data")
                is_in_two = self._stamps and is_too_large(self._stored.proto)
                onnx.save(self._with_weights_in(data) if is_in_two else self.whole, draft)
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
        for tensor in external_tensors(proto):
            old = ExternalDataInfo(tensor)
            offset, (size, _) = old.offset or 0, self._stamps[old.location]
            length = size - offset if old.length is None else old.length
            weights.point_to(tensor, data.name, starts[old.location] + offset, length)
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
    return sorted({ExternalDataInfo(tensor).location for tensor in external_tensors(model)})


def _require_readable(model: onnx.ModelProto, folder: Path) -> None:
    """Raises where reading its external data would, without reading any."""
    for name in data_files_of(model):
        if not is_plain_file_in(folder, name):
            raise ValueError(f"its external data, {name}, is a link or is outside its folder")
    for place in map(ExternalDataInfo, external_tensors(model)):
        if (place.offset or 0) + (place.length or 0) > (folder / place.location).stat().st_size:
            raise ValueError(f"{place.location} is cut short")


def is_plain_file_in(folder: Path, name: str) -> bool:
    """onnx reads no other: no link of either kind, and nothing outside the folder."""
    file = (folder / name).resolve()
    is_inside = file.is_relative_to(home := folder.resolve())
    return is_inside and file == Path(os.path.normpath(home / name)) and file.stat().st_nlink == 1


def is_heavy(size: int) -> bool:
    """Whether so many bytes of weights are kept in files."""
    return size > min(LARGEST_LIGHT_BYTES, LARGEST_INLINE_BYTES)


def is_too_large(model: onnx.ModelProto) -> bool:
    """Whether the weights would not fit in one protobuf message."""
    return weight_bytes(model) > LARGEST_INLINE_BYTES


def load_if_small(path: Path) -> onnx.ModelProto | Path:
    proto = StoredModel.read(path).proto
    return path if is_too_large(proto) else proto


def _new_name() -> str:
    return f"{uuid.uuid4().hex}.onnx"


def _new_in(scratch: Path) -> Path:
    """In a folder of its own, so that equal models have equal names for their weights."""
    return Path(tempfile.mkdtemp(dir=scratch), "model.onnx")
