"""Following the blocks of `annotate` through torch's exporters, by way of their private hooks.

No node is added to the trace, so a block changes nothing about how a model is optimized.
TorchScript carries a block as a scope, which ends up in the names of its nodes. Dynamo carries it
in the metadata of the FX nodes.
"""

from __future__ import annotations

import contextlib
import importlib
import itertools
import re
from collections.abc import Iterator
from typing import Any
from unittest import mock

import onnx
import torch
from torch.fx import traceback as fx_traceback

from onnxconform.graph.labels import AnnotatedBlock, apply_blocks, as_labels
from onnxconform.graph.reading import nodes
from onnxconform.pytorch.annotations import listening_for_blocks

_KEY = "onnxconform.block"
_SCOPE = re.compile(r"/onnxconform_block_(\d+)(?:_\d+)?(?=/)")
_MADE_FROM_FX = "pkg.torch.onnx.fx_node"


class AnnotationHooks(contextlib.ExitStack):
    """A context for an export, after which `apply_to` puts the blocks into the model."""

    def __init__(self) -> None:
        super().__init__()
        self.blocks: list[AnnotatedBlock] = []
        self._innermost: AnnotatedBlock | None = None
        self._follows_fx = False
        self._values: list[tuple[Any, int]] = []

    def __enter__(self) -> AnnotationHooks:
        super().__enter__()
        self.enter_context(listening_for_blocks(self._block))
        return self

    def apply_to(self, model: onnx.ModelProto) -> bool:
        """Returns whether any node was made in a block."""
        numbers = self._numbers_by_value(model)

        def block_of(node: onnx.NodeProto) -> AnnotatedBlock | None:
            number = numbers.get(_first_output(node))
            return None if number is None else self.blocks[number]

        _remove_marks(model)
        apply_blocks(model, block_of)
        return bool(numbers)

    @contextlib.contextmanager
    def _block(self, given: dict[str, Any], anchored: bool) -> Iterator[None]:
        labels = as_labels({name: _on_the_example(value) for name, value in given.items()})
        block = AnnotatedBlock(len(self.blocks), labels, anchored, self._innermost)
        self.blocks.append(block)
        self._innermost = block
        trace = torch._C._get_tracing_state()
        try:
            with _in_scope(block, trace) if trace else self._in_fx_metadata(block):
                yield
        finally:
            self._innermost = block.parent

    @contextlib.contextmanager
    def _in_fx_metadata(self, block: AnnotatedBlock) -> Iterator[None]:
        if not self._follows_fx:
            self._follows_fx = True
            self.enter_context(self._copying_fx_metadata())
        with fx_traceback.preserve_node_meta():
            meta = fx_traceback.get_current_meta()
            with mock.patch.dict(meta, custom={**meta.get("custom", {}), _KEY: block.number}):
                yield

    def _copying_fx_metadata(self) -> contextlib.AbstractContextManager[Any]:
        core = importlib.import_module("torch.onnx._internal.exporter._core")
        real = core._set_node_metadata

        def set_node_metadata(fx_node: torch.fx.Node, ir_node: Any) -> None:
            real(fx_node, ir_node)
            if (number := fx_node.meta.get("custom", {}).get(_KEY)) is not None:
                ir_node.metadata_props[_KEY] = str(number)
                self._values += [(value, number) for value in ir_node.outputs]

        return mock.patch.object(core, "_set_node_metadata", set_node_metadata)

    def _numbers_by_value(self, model: onnx.ModelProto) -> dict[str, int]:
        """The number of the innermost block of each node, by the name of its first output."""
        numbers: dict[str, int] = {}
        # Dynamo's optimizer drops the metadata of some nodes that it replaces, but keeps the
        # names of their outputs; the rest of a replacement is found by what it feeds.
        inherited = {value.name: number for value, number in self._values}
        for node in reversed(list(nodes(model))):
            metadata = {entry.key: entry.value for entry in node.metadata_props}
            marks = [metadata[_KEY]] if _KEY in metadata else _SCOPE.findall(node.name)
            if marks:
                numbers[_first_output(node)] = int(marks[-1])
            elif _MADE_FROM_FX not in metadata and inherited.keys() & set(node.output):
                number = next(inherited[name] for name in node.output if name in inherited)
                numbers[_first_output(node)] = number
                inherited = dict.fromkeys(filter(None, node.input), number) | inherited
        return numbers


@contextlib.contextmanager
def _in_scope(block: AnnotatedBlock, trace: Any) -> Iterator[None]:
    trace.push_scope(f"onnxconform.Block::onnxconform_block_{block.number}")
    try:
        yield
    finally:
        trace.pop_scope()


def _on_the_example(label: Any) -> Any:
    """What is a size in eager is a tensor or a symbol during an export."""
    if isinstance(label, list | tuple):
        return list(map(_on_the_example, label))
    if isinstance(label, torch.SymInt | torch.SymFloat | torch.SymBool):
        return label.node.hint
    return label.item() if isinstance(label, torch.Tensor) else label


def _first_output(node: onnx.NodeProto) -> str:
    return next(filter(None, node.output), "")


def _remove_marks(model: onnx.ModelProto) -> None:
    """A node's name is read as the path of its module, of which a block is no part."""
    taken = {node.name for node in nodes(model)}
    for node in nodes(model):
        kept = [entry for entry in node.metadata_props if entry.key != _KEY]
        del node.metadata_props[:]
        node.metadata_props.extend(kept)
        if (plain := _SCOPE.sub("", node.name)) != node.name:
            names = itertools.chain([plain], (f"{plain}_{n}" for n in itertools.count(1)))
            node.name = next(name for name in names if name not in taken)
            taken.add(node.name)
