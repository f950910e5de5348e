"""A model's weights, and keeping them in files so that its proto stays small."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.external_data_helper import (
    ExternalDataInfo,
    load_external_data_for_tensor,
    uses_external_data,
)

from onnxconform.core.tolerance import Array
from onnxconform.graph.reading import nodes, stored_tensors, subgraphs

_LEAST_BYTES = 1 << 10
_ALIGNMENT = 64


def weight_bytes(model: onnx.ModelProto) -> int:
    """Reads none of them."""
    return sum(map(_bytes_of, stored_tensors(model)))


def external_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    return filter(uses_external_data, stored_tensors(model))


def is_weight(tensor: onnx.TensorProto) -> bool:
    """As opposed to what may be a shape or a scale, which inference reads only from the proto."""
    may_be_sizes = tensor.data_type == onnx.TensorProto.INT64 and len(tensor.dims) < 2
    return _bytes_of(tensor) >= _LEAST_BYTES and not may_be_sizes


def move_out(model: onnx.ModelProto, file: Path) -> None:
    """Of the weights among its initializers. Protobuf frees nothing while `model` lives."""
    for graph in (model.graph, *(body for node in nodes(model) for body in subgraphs(node))):
        for tensor in filter(is_weight, graph.initializer):
            if tensor.HasField("raw_data") and not uses_external_data(tensor):
                point_to(tensor, file.name, *appended(file, [tensor.raw_data]))


def appended(file: Path, parts: Iterable[Any]) -> tuple[int, int]:
    """Write one tensor's bytes at the end of the file. Returns their offset and length."""
    with file.open("ab") as stream:
        offset = stream.tell() + stream.write(bytes(-stream.tell() % _ALIGNMENT))
        return offset, sum(map(stream.write, parts))


def point_to(tensor: onnx.TensorProto, location: str, offset: int, length: int) -> None:
    tensor.ClearField("raw_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    del tensor.external_data[:]
    for key, value in {"location": location, "offset": offset, "length": length}.items():
        tensor.external_data.add(key=key, value=str(value))


def read_in(tensors: Iterable[onnx.TensorProto], folder: Path) -> None:
    for tensor in tensors:
        load_external_data_for_tensor(tensor, str(folder))
        tensor.ClearField("data_location")


def values_of(tensors: Iterable[onnx.TensorProto], folder: Path) -> dict[str, Array]:
    """By name. Those in files are mapped, and take memory only as far as they are read."""
    mapped = functools.cache(lambda name: np.memmap(folder / name, mode="r"))

    def values(tensor: onnx.TensorProto) -> Array:
        if not uses_external_data(tensor):
            return numpy_helper.to_array(tensor)
        dtype, place = helper.tensor_dtype_to_np_dtype(tensor.data_type), ExternalDataInfo(tensor)
        if not _bytes_of(tensor) or _is_packed(dtype):
            return numpy_helper.to_array(copy.deepcopy(tensor), str(folder))
        return np.ndarray(tuple(tensor.dims), dtype, mapped(place.location), place.offset or 0)

    return {tensor.name: values(tensor) for tensor in tensors}


def _is_packed(dtype: np.dtype[Any]) -> bool:
    """Types of fewer than eight bits share a byte in a file, and not in an array."""
    return dtype.itemsize == 1 and dtype.kind != "b" and "8" not in dtype.name.partition("_")[0]


def _bytes_of(tensor: onnx.TensorProto) -> int:
    if tensor.data_type == onnx.TensorProto.UNDEFINED:
        return 0
    return int(math.prod(tensor.dims) * helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize)
