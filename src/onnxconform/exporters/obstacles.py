"""What in a model stops PyTorch's exporters, seen through their private hooks.

They stop at the first operator that they cannot translate. Here each such operator gets a
placeholder, so that one export finds them all.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import re
import sys
import traceback
import types
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from onnxconform.core.errors import causes, describe, headline, shortened
from onnxconform.core.excerpts import excerpt
from onnxconform.core.operators import torch_operator
from onnxconform.core.places import Frozen, Place, Site, Submodule
from onnxconform.exporters.interface import is_refusal
from onnxconform.graph.origins import frames_in, joined_scopes
from onnxconform.pytorch.facade import without_facades
from onnxconform.pytorch.modes.operators import operator_name
from onnxconform.pytorch.modes.paths import ESCAPES, CutShort
from onnxconform.pytorch.modes.submodules import hookable_submodules
from onnxconform.pytorch.modes.watcher import TENSOR_METHODS, is_models_code

_TORCHSCRIPT = "torch.onnx._internal.torchscript_exporter.utils"
_DYNAMO = "torch.onnx._internal.exporter._core"
_SHAPES = "torch.fx.experimental.symbolic_shapes"
_SOURCE_RANGE = re.compile(r"^(?P<file>.+)\((?P<line>\d+)\): \S+$", re.MULTILINE)
_LONGEST_REASON = 120
# Frames of these lie between the model and its exporter.
_MACHINERY = ("<string>", "<eval_with_key>", contextlib.__file__)


class ObstacleFinder(contextlib.ExitStack):
    """A context for an export that is known to fail. It swallows the error."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.refused: list[Place] = []
        """The first call of each operator that has no translation, or whose translation raises."""
        self.fixed_sizes: dict[int, Place] = {}
        """By its size in the example, where dynamo first had to make a dynamic axis static."""
        self.raised: Place | None = None
        self._submodules = {
            id(module): submodule for submodule, module in hookable_submodules(model)
        }
        self._knows_the_shapes = True
        self._by_path = {submodule.path: submodule for submodule in self._submodules.values()}

    def __enter__(self) -> ObstacleFinder:
        super().__enter__()
        self.push(self._on_exit)
        shapes = getattr(sys.modules.get(_SHAPES), "ShapeEnv", None)
        self._wrap(shapes, "_set_replacement", self._replace_size)
        self._wrap(
            sys.modules.get(_DYNAMO), "_handle_call_function_node_with_lowering", self._lower
        )
        self._wrap(sys.modules.get(_DYNAMO), "_exported_program_to_onnx_program", self._translate)
        self._wrap(sys.modules.get(_TORCHSCRIPT), "_run_symbolic_function", self._run_symbolic)
        # By default, a node records only the frames of functions that are called `forward`.
        self._wrap(torch.fx.proxy.TracerBase, "_filter_traceback_frames", _from_the_model_on)
        self._wrap(torch._C, "_jit_pass_onnx", self._translate)
        return self

    def _wrap(self, owner: Any, name: str, stand_in: Callable[..., Any]) -> None:
        """An exporter that was never imported is not the one in use."""
        if real := getattr(owner, name, None):
            self.enter_context(
                mock.patch.object(owner, name, lambda *a, **k: stand_in(real, *a, **k))
            )

    def _on_exit(self, _kind: object, error: BaseException | None, _traceback: object) -> bool:
        if isinstance(error, Exception | SystemExit):
            stacks = (traceback.walk_tb(cause.__traceback__) for cause in causes(error))
            found = (self._innermost(reversed(list(stack))) for stack in stacks)
            *_, self.raised = None, *filter(None, found)
        return isinstance(error, Exception | SystemExit | CutShort)

    def _translate(self, real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        translated = real(*args, **kwargs)
        if self.refused:  # No later step is meant for a graph with placeholders.
            raise CutShort
        return translated

    def _lower(
        self, real: Callable[..., Any], model: Any, node: Any, values: Any, **kw: Any
    ) -> None:
        try:
            real(model, node, values, **kw)
        except Exception as error:
            self._refuse(node, error)
            values[node.name] = _placeholder(node.meta.get("val"))

    def _run_symbolic(self, real: Callable[..., Any], graph: Any, *args: Any, **kwargs: Any) -> Any:
        block, node, *_ = args
        try:
            return real(graph, *args, **kwargs)
        except Exception as error:
            self._refuse(node, error)
        self._knows_the_shapes &= all(value.isCompleteTensor() for value in node.outputs())
        stand_in = block.addNode("onnxconform::Refused", [])
        outputs = [
            stand_in.output(),
            *(stand_in.addOutput() for _ in range(node.outputsSize() - 1)),
        ]
        return [new.setType(old.type()) for new, old in zip(outputs, node.outputs(), strict=False)]

    def _refuse(self, node: Any, error: Exception) -> None:
        place = self._of_node(node)
        is_a_check = self.refused and place.what.endswith("_check_errors")  # Of the one before.
        if is_a_check or any(place.what == earlier.what for earlier in self.refused):
            return
        if is_refusal(error):
            remark = "the exporter has no translation for it"
        elif not self.refused:
            remark = ""  # The message tells of the first.
        elif self._knows_the_shapes:
            cause = headline(excerpt(describe(error), of_an_exporter=True)).partition(": ")[2]
            remark = shortened(cause, _LONGEST_REASON)
        else:  # It may have raised only because of a placeholder.
            return
        self.refused.append(dataclasses.replace(place, remark=remark))

    def _replace_size(
        self, real: Callable[..., Any], shapes: Any, *args: Any, **kwargs: Any
    ) -> Any:
        (symbol, size), stack = args[:2], traceback.walk_stack(sys._getframe())
        is_new = symbol not in shapes.replacements and not shapes.is_unbacked_symint(symbol)
        if is_new and size.is_Integer and (place := self._innermost(stack)):
            frozen = {"": Frozen.SIZE, "aten.unbind": Frozen.LOOP}.get(place.what)
            remark = f"it fixes a dynamic size as {size}"
            fixing = dataclasses.replace(place, remark=remark, frozen=frozen)
            self.fixed_sizes.setdefault(int(size), fixing)
        return real(shapes, *args, **kwargs)

    def _innermost(self, stack: Iterable[tuple[types.FrameType, int]]) -> Place | None:
        """From the model's own frames, or else from the node that the exporter was working on."""
        function, site, submodule, is_direct = None, None, None, False
        for frame, line in stack:
            variables, file = frame.f_locals, frame.f_code.co_filename
            if submodule is None and _is_a_call(node := variables.get("node")):
                return self._of_node(node)
            if site is None and frame.f_code.co_name == "__torch_function__":
                function, is_direct = variables.get("func"), True
            elif site is None and _is_in_the_model(file):
                site = Site(file, line)
            elif site is None:
                is_direct &= file in TENSOR_METHODS
            if (own := self._submodules.get(id(variables.get("self")))) is not None:
                submodule = submodule or own
                if site or not own.path:
                    break
        if submodule is None:  # These are the frames of the exporter and its caller.
            return None
        if (name := getattr(function, "__name__", "")) not in ESCAPES:
            return Place(operator_name(name, function), site, submodule)
        if not is_direct:
            return Place("code of torch's own that reads a tensor's values", site, submodule)
        frozen = Frozen.BRANCH if name == "__bool__" else Frozen.NUMBER
        return Place("", site, submodule, frozen=frozen)

    def _of_node(self, node: Any) -> Place:
        if isinstance(node, torch.fx.Node):
            target = node.args[1] if str(node.target) == "with_effects" else node.target
            name = str(getattr(target, "overloadpacket", getattr(target, "__name__", target)))
            sites = frames_in(node.meta.get("stack_trace") or "")[::-1]
            path, _ = next(reversed((node.meta.get("nn_module_stack") or {}).values()), ("", ""))
        else:
            name, text = node.kind().replace("::", "."), node.sourceRange()
            name = f"aten.{node.s('name')}" if name == "onnx.Placeholder" else name
            sites = [Site(m["file"], int(m["line"])) for m in _SOURCE_RANGE.finditer(text)]
            sites = sites or frames_in(text)[::-1]  # Those of a script.
            path = joined_scopes(scope.partition("::")[2] for scope in node.scopeName().split("/"))
        ends = (n for n, site in enumerate(sites) if "torch/jit" in Path(site.file).as_posix())
        site = next((s for s in sites[: next(ends, None)] if _is_in_the_model(s.file)), None)
        name = torch_operator(*name.split(".", 1)) if "." in name else name
        path = without_facades(f"{path}.").removesuffix(".")
        return Place(name, site, self._by_path.get(path, Submodule(path)))


def _from_the_model_on(_real: Any, _tracer: Any, frames: traceback.StackSummary) -> Any:
    inside = list(itertools.dropwhile(lambda frame: frame.name != "_call_impl", frames))
    return traceback.StackSummary.from_list([f for f in inside if _is_in_the_model(f.filename)])


def _is_a_call(node: Any) -> bool:
    is_fx = isinstance(node, torch.fx.Node)
    return bool(node.op == "call_function") if is_fx else isinstance(node, torch._C.Node)


def _is_in_the_model(file: str) -> bool:
    return is_models_code(file) and not file.startswith(_MACHINERY)


def _placeholder(example: Any) -> Any:
    import onnx_ir as ir

    if isinstance(example, list | tuple):
        return list(map(_placeholder, example))
    value = ir.Value(name="refused")
    with contextlib.suppress(KeyError):  # ONNX has no type for it, as the error has said.
        sys.modules[_DYNAMO]._set_shape_type(value, example, complex_to_float=True)
    return value
