"""The ONNX test-data layout: `model.onnx` and `test_data_set_N/{input,output}_I.pb`."""

from __future__ import annotations

import json
import os
import re
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from onnxconform.core.compare import Output, in_graph_form
from onnxconform.core.errors import UsageError, describe, headline
from onnxconform.core.files import read_json
from onnxconform.core.tolerance import Array, Tolerance
from onnxconform.graph.reading import fed_inputs
from onnxconform.graph.storage import StoredModel, is_plain_file_in
from onnxconform.graph.values import Value

MODEL_FILE, TOLERANCE_FILE = "model.onnx", "data.json"
_DATA_SET = r"test_data_set_(\d+)"


@dataclass(frozen=True)
class DataSet:
    inputs: dict[str, Any]
    outputs: Sequence[Value]
    name: str = ""
    """That of the folder that it was read from."""


def write_test_data(folder: Path, model: StoredModel, data_sets: Sequence[DataSet]) -> None:
    """The model comes last, so that a folder which has one is whole."""
    declared = dict(enumerate(model.proto.graph.output))
    taken = {value.name: value for value in model.proto.graph.input}
    for number, data in enumerate(data_sets):
        subfolder = folder / f"test_data_set_{number}"
        subfolder.mkdir()
        for index, (name, value) in enumerate(data.inputs.items()):
            about = taken.get(name, onnx.ValueInfoProto(name=name))
            _write(subfolder / f"input_{index}.pb", value, about)
        for index, value in enumerate(data.outputs):
            about = declared.get(index, onnx.ValueInfoProto())
            _write(subfolder / f"output_{index}.pb", value, about)
    model.copy_to(folder / MODEL_FILE)


def write_tolerance(folder: Path, bounds: Iterable[tuple[float, float]]) -> None:
    """ONNX's runner has one rtol and one atol for a case, so it gets the widest of these."""
    rtol, atol = map(max, zip((0.0, 0.0), *bounds, strict=True))
    (folder / TOLERANCE_FILE).write_text(json.dumps({"rtol": rtol, "atol": atol}), "utf-8")


def read_tolerance(folder: Path) -> Tolerance:
    file = folder / TOLERANCE_FILE
    stated = read_json(file) if file.exists() else {}
    try:
        return Tolerance(stated.get("rtol"), stated.get("atol"))
    except (ValueError, AttributeError) as error:
        raise UsageError(f"cannot read {file}: {error}") from error


def write_arrays(file: Path, arrays: Mapping[str, Array]) -> None:
    """As one ONNX sequence of named tensors, which unlike an .npz file keeps bfloat16."""
    tensors = [numpy_helper.from_array(array, name) for name, array in arrays.items()]
    sequence = onnx.SequenceProto(elem_type=onnx.SequenceProto.TENSOR, tensor_values=tensors)
    file.write_bytes(sequence.SerializeToString())


def read_arrays(file: Path) -> dict[str, Array]:
    try:
        tensors = onnx.SequenceProto.FromString(file.read_bytes()).tensor_values
        return {tensor.name: numpy_helper.to_array(tensor) for tensor in tensors}
    except Exception as error:
        raise _unreadable(file, error) from error


def read_test_data(folder: Path) -> tuple[StoredModel, list[DataSet]]:
    model = read_model(folder)
    return model, read_data_sets(folder, model.proto)


def require_whole(folder: Path) -> None:
    """Raise a `UsageError` that names a file which is missing or cannot be read."""
    model = read_model(folder)
    if not model.proto.HasField("graph") or not model.proto.opset_import:
        raise UsageError(f"{model.path} is cut short, or is no ONNX model")
    if not (subfolders := _numbered(folder, _DATA_SET)):
        raise UsageError(f"{folder} has no test_data_set_0")
    counts = {"input": len(fed_inputs(model.proto)), "output": len(model.proto.graph.output)}
    for subfolder in subfolders:
        files = (subfolder / f"{kind}_{n}.pb" for kind in counts for n in range(counts[kind]))
        if missing := next((file for file in files if not file.is_file()), None):
            raise UsageError(f"{missing} is missing")
    read_data_sets(folder, model.proto)


def read_model(folder: Path) -> StoredModel:
    """It may have another name, as in the ONNX model zoo, if it is the only one."""
    files = [folder / MODEL_FILE] if (folder / MODEL_FILE).exists() else [*folder.glob("*.onnx")]
    if len(files) != 1:
        raise UsageError(f"{folder} has no {MODEL_FILE}")
    try:
        model = StoredModel.read(files[0])
        for name in model.data_files:  # onnx has seen to those that it has read in.
            if not is_plain_file_in(folder, name):
                raise ValueError(f"its external data, {name}, is a link or is outside its folder")
        return model
    except Exception as error:
        raise _unreadable(files[0], error) from error


def read_data_sets(
    folder: Path, model: onnx.ModelProto, aliases: Mapping[str, str] | None = None
) -> list[DataSet]:
    """Those in the folder, or the folder itself if it is one. Inputs may go by their `aliases`."""
    subfolders = _numbered(folder, _DATA_SET)
    if not subfolders and (folder / "input_0.pb").exists():
        subfolders = [folder]
    return [_read_data_set(subfolder, model, aliases or {}) for subfolder in subfolders]


def _write(file: Path, value: Value, declared: onnx.ValueInfoProto) -> None:
    proto: Any
    if value is None or declared.type.HasField("optional_type"):
        proto = numpy_helper.from_optional(value, declared.name)
    elif isinstance(value, list):
        proto = numpy_helper.from_list(value, declared.name)
    else:
        proto = numpy_helper.from_array(value, declared.name)
    file.write_bytes(proto.SerializeToString())


def _read_data_set(folder: Path, model: onnx.ModelProto, aliases: Mapping[str, str]) -> DataSet:
    """Inputs go by their names if those fit, and else by position."""
    taken = fed_inputs(model)
    names = os.listdir(folder)  # noqa: PTH208 (Making a Path of each takes as long as reading it.)
    if len(_numbered(folder, r"input_(\d+)\.pb", names)) > len(taken):
        taken = list(model.graph.input)  # Some have an initializer, whose place a file takes.
    inputs = _read_all(folder, names, "input", taken)
    by_name = dict(inputs)
    if aliases and by_name.keys() == set(aliases.values()) != aliases.keys():
        by_name = {name: by_name[alias] for name, alias in aliases.items()}
    needed = {value.name for value in fed_inputs(model)}
    known = {value.name for value in model.graph.input}
    # A value under a name that no input has may be left over, unless an input has a default.
    if not by_name.keys() >= needed or (known > needed and not by_name.keys() <= known):
        by_name = {value.name: read for value, (_, read) in zip(taken, inputs, strict=False)}
        if len(inputs) > len(taken) or not by_name.keys() >= needed:
            raise UsageError(f"{folder} has {len(inputs)} inputs; the model takes {len(needed)}")
    outputs = [read for _, read in _read_all(folder, names, "output", model.graph.output)]
    fed = {x.name: by_name[x.name] for x in model.graph.input if x.name in by_name}
    return DataSet(fed, outputs, folder.name)


def read_tensor(file: Path) -> tuple[str, Value]:
    return _read(file, None)


def _read_all(
    folder: Path, names: Sequence[str], kind: str, declared: Sequence[onnx.ValueInfoProto]
) -> list[tuple[str, Value]]:
    """A file does not say which message it holds; the model does, if the counts agree."""
    files = _numbered(folder, rf"{kind}_(\d+)\.pb", names)
    types = [value.type.WhichOneof("value") for value in declared]
    return list(map(_read, files, types if len(types) == len(files) else [None] * len(files)))


def _read(file: Path, kind: str | None) -> tuple[str, Value]:
    try:
        if kind == "sequence_type":
            sequence = onnx.SequenceProto.FromString(file.read_bytes())
            return sequence.name, numpy_helper.to_list(sequence)
        if kind == "optional_type":
            optional = onnx.OptionalProto.FromString(file.read_bytes())
            is_empty = {field.name for field, _ in optional.ListFields()} <= {"name", "elem_type"}
            return optional.name, None if is_empty else numpy_helper.to_optional(optional)
        tensor = onnx.TensorProto.FromString(file.read_bytes())
        beside = str(file.parent) if tensor.external_data else ""
        return tensor.name, numpy_helper.to_array(tensor, beside)
    except Exception as error:
        raise _unreadable(file, error) from error


def _numbered(folder: Path, pattern: str, names: Iterable[str] = ()) -> list[Path]:
    names = names or (path.name for path in folder.iterdir())
    matches = filter(None, map(re.compile(pattern).fullmatch, names))
    found = {int(match[1]): match[0] for match in matches}
    return [folder / found[number] for number in sorted(found)]


def _unreadable(file: Path, error: Exception) -> UsageError:
    return UsageError(f"cannot read {file}: {headline(describe(error))}")


def read_npz(path: Path) -> dict[str, Any]:
    advice = "write it with numpy.savez(file, name=array, ...)"
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            return dict(archive)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror or error}; {advice}") from error
    except MemoryError as error:
        raise UsageError(f"cannot read {path}: {headline(describe(error))}") from error
    except (zipfile.BadZipFile, ValueError, EOFError) as error:
        raise UsageError(f"{path} is not an .npz file of plain arrays; {advice}") from error


def as_the_graph_gives(expected: Output, actual: Array) -> Array:
    """Eager's values, but a complex number as a pair, and a Python number in the graph's dtype."""
    if not expected.is_compared:
        return actual
    return np.asarray(in_graph_form(expected.value, actual.dtype), actual.dtype)
