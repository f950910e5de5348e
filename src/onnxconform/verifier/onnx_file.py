"""Opening an ONNX model that the caller already has, in any of its file formats."""

from __future__ import annotations

import os
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from onnxconform.backends.request import CPU
from onnxconform.core.errors import NO_SPACE, UsageError, describe, headline, shortened
from onnxconform.core.sample import NamedValues, Sample
from onnxconform.graph.reading import nodes, opset_of, subgraphs
from onnxconform.graph.storage import ModelSource, StoredModel, data_files_of, is_plain_file_in
from onnxconform.verifier.axes import DynamicAxis
from onnxconform.verifier.contract import Interface

_LFS_POINTER = b"version https://git-lfs"
_IR_VERSION = b"\x08"
"""The first field of a binary model."""
_LONGEST_PROBLEM = 300
_FATAL_ONLY = 4


def open_model(source: object, role: str, scratch: Path) -> StoredModel:
    """`role` names it in errors. Nothing is written beside a file; one with links is copied."""
    if isinstance(source, str | os.PathLike):
        return _open_file(Path(source), scratch)
    if isinstance(source, bytes):
        source = _parsed(source, role, scratch)
    if not isinstance(source, onnx.ModelProto):
        raise UsageError(
            f"{role} must be the path of an ONNX file, its bytes or a ModelProto, "
            f"not a {type(source).__name__}"
        )
    _require_graph(source, role)
    if missing := data_files_of(source):
        raise UsageError(f"{role} lacks its external data, {missing[0]}; pass the model's path")
    return StoredModel.of(source, scratch)


def file_name_of(source: ModelSource) -> str:
    return Path(source).name if isinstance(source, str | os.PathLike) else ""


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


def _open_file(path: Path, scratch: Path) -> StoredModel:
    if path.is_dir():
        raise UsageError(f"{path} is a folder; name an .onnx file, or use verify_generation")
    try:
        content = path.read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}; name an .onnx file") from error
    text_format = onnx.serialization.registry.get_format_from_file_extension(path.suffix.lower())
    is_text = text_format not in (None, "protobuf") and not content.startswith(_IR_VERSION)
    is_as_onnx_reads_it = not is_text and not _is_ort_format(content)
    proto = _parsed(content, str(path), scratch, text_format if is_text else None)
    del content
    _require_graph(proto, str(path))
    for name in data_files_of(proto):
        _require_data_file(path, name)
        is_as_onnx_reads_it &= is_plain_file_in(path.parent, name)
    try:
        stored = StoredModel(proto, path.absolute())
        stored = stored if is_as_onnx_reads_it else stored.within(scratch)
        return StoredModel.opened(proto, stored.path, scratch)
    except Exception as error:
        if isinstance(error, OSError) and error.errno in NO_SPACE:
            raise
        problem = headline(describe(error))
        raise UsageError(
            f"cannot read the external data of {path} ({problem}); "
            "put a whole copy of it beside the model"
        ) from error


def _require_data_file(model: Path, name: str) -> None:
    """As onnxruntime does: it may be a link, if it lies beside the model or the model's target."""
    file, homes = model.parent / name, (model.parent.resolve(), model.resolve().parent)
    climbs = Path(name).anchor or Path(os.path.normpath(name)).parts[:1] == ("..",)
    if climbs or not any(map(file.resolve().is_relative_to, homes)):
        raise UsageError(
            f"cannot read the external data of {model}: {name} leads outside the model's folder; "
            "put a whole copy of it beside the model"
        )
    if not file.exists():
        raise UsageError(
            f"{model} keeps its weights as external data in {name}, which is missing; "
            "put that file beside the model"
        )


def _parsed(
    content: bytes, name: str, scratch: Path, text_format: str | None = None
) -> onnx.ModelProto:
    if content.startswith(_LFS_POINTER):
        raise UsageError(f"{name} is not an ONNX model but a Git LFS pointer; run git lfs pull")
    try:
        if _is_ort_format(content):
            return _from_ort_format(content, scratch)
        if text_format is None:
            return onnx.load_model_from_string(content)
        with warnings.catch_warnings(action="ignore"):  # That ONNX's own syntax is experimental.
            return onnx.load_model_from_string(content.decode("utf-8-sig"), text_format)
    except DecodeError as error:
        raise UsageError(
            f"{name} is not an ONNX model, or is cut short; name a whole .onnx file"
        ) from error
    except Exception as error:
        problem = shortened(" ".join(describe(error).split()), _LONGEST_PROBLEM)
        raise UsageError(
            f"cannot read {name} as {text_format or 'an .ort file'}: {problem}"
        ) from error


def _require_graph(proto: onnx.ModelProto, name: str) -> None:
    if not proto.graph.output:
        raise UsageError(
            f"{name} is not an ONNX model: it has no graph with outputs; name a whole .onnx file"
        )


def _is_ort_format(content: bytes) -> bool:
    """By its FlatBuffers identifier."""
    return content[4:8] == b"ORTM"


def _from_ort_format(content: bytes, scratch: Path) -> onnx.ModelProto:
    """The graph as the file has it, with no further optimization."""
    import onnxruntime as ort

    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        options = ort.SessionOptions()
        options.log_severity_level = _FATAL_ONLY
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.optimized_model_filepath = str(path := Path(folder, "model.onnx"))
        ort.InferenceSession(content, options, providers=[CPU])
        model = onnx.load(path)
    _name_graphs(model)
    return model


def _name_graphs(model: onnx.ModelProto) -> None:
    """The format keeps no name for a graph, and the checker wants one."""
    for graph in (model.graph, *(inner for node in nodes(model) for inner in subgraphs(node))):
        graph.name = graph.name or "graph"
