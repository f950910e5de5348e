"""The ONNX test-data layout: `model.onnx` and `test_data_set_N/{input,output}_I.pb`."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx
from onnx import numpy_helper

from onnxconform.core.errors import UsageError, describe, headline
from onnxconform.core.tolerance import Array
from onnxconform.graph.reading import fed_inputs
from onnxconform.graph.storage import StoredModel

MODEL_FILE = "model.onnx"


@dataclass(frozen=True)
class DataSet:
    inputs: dict[str, Array]
    outputs: list[Array]


def write_test_data(folder: Path, model: StoredModel, data_sets: Sequence[DataSet]) -> None:
    model.copy_to(folder / MODEL_FILE)
    output_names = dict(enumerate(value.name for value in model.proto.graph.output))
    for number, data in enumerate(data_sets):
        subfolder = folder / f"test_data_set_{number}"
        subfolder.mkdir()
        for index, (name, value) in enumerate(data.inputs.items()):
            onnx.save_tensor(numpy_helper.from_array(value, name), subfolder / f"input_{index}.pb")
        for index, value in enumerate(data.outputs):
            tensor = numpy_helper.from_array(value, output_names.get(index))
            onnx.save_tensor(tensor, subfolder / f"output_{index}.pb")


def read_test_data(folder: Path) -> tuple[StoredModel, list[DataSet]]:
    if not (folder / MODEL_FILE).is_file():
        raise UsageError(f"{folder} has no {MODEL_FILE}")
    try:
        model = StoredModel.read(folder / MODEL_FILE)
    except Exception as error:
        raise _unreadable(folder / MODEL_FILE, error) from error
    names = [value.name for value in fed_inputs(model.proto)]
    return model, [_read_data_set(sub, names) for sub in _numbered(folder, r"test_data_set_(\d+)")]


def _read_data_set(folder: Path, input_names: Sequence[str]) -> DataSet:
    inputs = [_read_tensor(file) for file in _numbered(folder, r"input_(\d+)\.pb")]
    by_name = dict(inputs)
    if not by_name.keys() >= set(input_names):
        if len(inputs) != len(input_names):
            raise UsageError(
                f"{folder} has {len(inputs)} inputs; the model takes {len(input_names)}"
            )
        by_name = {name: value for name, (_, value) in zip(input_names, inputs, strict=True)}
    outputs = [_read_tensor(file)[1] for file in _numbered(folder, r"output_(\d+)\.pb")]
    return DataSet({name: by_name[name] for name in input_names}, outputs)


def _read_tensor(file: Path) -> tuple[str, Array]:
    try:
        tensor = onnx.load_tensor(file)
        return tensor.name, numpy_helper.to_array(tensor, str(file.parent))
    except Exception as error:
        raise _unreadable(file, error) from error


def _numbered(folder: Path, pattern: str) -> list[Path]:
    found = {
        int(m[1]): path for path in folder.iterdir() if (m := re.fullmatch(pattern, path.name))
    }
    return [found[number] for number in sorted(found)]


def _unreadable(file: Path, error: Exception) -> UsageError:
    return UsageError(f"cannot read {file}: {headline(describe(error))}")
