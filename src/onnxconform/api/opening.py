"""Taking in an ONNX model that the caller already has."""

from __future__ import annotations

import copy
import os
from collections.abc import Sequence
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from onnxconform.core.errors import UsageError, describe, headline
from onnxconform.core.sample import NamedValues, Sample
from onnxconform.graph.reading import opset_of
from onnxconform.graph.storage import ModelSource, StoredModel, data_files_of, is_too_large
from onnxconform.verifier.axes import DynamicAxis
from onnxconform.verifier.contract import Interface

_LFS_POINTER = b"version https://git-lfs"


def open_model(source: object, role: str, scratch: Path) -> StoredModel:
    """`role` names it in errors. A file is run where it lies, and nothing is written beside it."""
    if isinstance(source, str | os.PathLike):
        return _open_file(Path(source))
    if isinstance(source, bytes):
        source = _parsed(source, role)
    if not isinstance(source, onnx.ModelProto):
        raise UsageError(
            f"{role} must be the path of an ONNX file, its bytes or a ModelProto, "
            f"not a {type(source).__name__}"
        )
    _require_graph(source, role)
    if missing := data_files_of(source):
        raise UsageError(f"{role} lacks its external data, {missing[0]}; pass the model's path")
    # Saving a model with external data takes the weights out of the proto.
    return StoredModel.of(copy.deepcopy(source) if is_too_large(source) else source, scratch)


def name_for(source: ModelSource) -> str:
    return Path(source).stem if isinstance(source, str | os.PathLike) else "model"


def interface_of(
    model: onnx.ModelProto,
    example: Sample,
    axes: Sequence[DynamicAxis],
    narrowed: Sequence[str],
    fixed_inputs: NamedValues | None = None,
) -> Interface:
    """What the model declares, to which any passes are then held."""
    leaves_some_out = not all(output.is_compared for output in example.expected)
    return Interface(
        opset=opset_of(model),
        example=example,
        fixed_inputs=fixed_inputs or {},
        dynamic_axes=axes,
        narrowed=narrowed,
        may_be_unsorted=True,
        all_outputs=[value.name for value in model.graph.output if leaves_some_out],
        remedy_for_misfit="give inputs of the declared shape",
    )


def _open_file(path: Path) -> StoredModel:
    try:
        proto = _parsed(path.read_bytes(), str(path))
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}; name an .onnx file") from error
    _require_graph(proto, str(path))
    for name in data_files_of(proto):
        if not (path.parent / name).exists():
            raise UsageError(
                f"{path} keeps its weights as external data in {name}, which is missing; "
                "put that file beside the model"
            )
    try:
        return StoredModel.with_weights(proto, path.absolute())
    except Exception as error:
        problem = headline(describe(error))
        raise UsageError(
            f"cannot read the external data of {path} ({problem}); "
            "put a whole copy of it beside the model"
        ) from error


def _parsed(content: bytes, name: str) -> onnx.ModelProto:
    if content.startswith(_LFS_POINTER):
        raise UsageError(f"{name} is not an ONNX model but a Git LFS pointer; run git lfs pull")
    try:
        return onnx.load_model_from_string(content)
    except DecodeError as error:
        raise UsageError(
            f"{name} is not an ONNX model, or is cut short; name a whole .onnx file"
        ) from error


def _require_graph(proto: onnx.ModelProto, name: str) -> None:
    if not proto.graph.output:
        raise UsageError(
            f"{name} is not an ONNX model: it has no graph with outputs; name a whole .onnx file"
        )
