"""The code of a fix: a script that makes the same graph with torch, onnx and onnxruntime alone."""

from __future__ import annotations

import ast
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from onnxconform.bundles.scripts import import_reference, rendered
from onnxconform.exporters.export import TorchExport, in_both_forms
from onnxconform.exporters.interface import ExportRequest
from onnxconform.options.parsed import Options
from onnxconform.pytorch.calls.arguments import is_scripted, parameters_of
from onnxconform.pytorch.calls.outputs import output_leaves
from onnxconform.pytorch.calls.tree import TreeLeaf, TreeStep
from onnxconform.pytorch.reachability import owned_state
from onnxconform.pytorch.state.copies import returned_by
from onnxconform.pytorch.wrappers import FunctionModule, parameter_names

# Those that the script uses where the model's parameters are in scope.
_TAKEN = {"args", "kwargs", "model", "copy", "torch", "out"}


class PassCall(NamedTuple):
    function: str
    keywords: dict[str, Any]
    is_on_files: bool = False


class FixScript:
    """Remedies add to its parts. Each is Python source, in which a user's text went by `repr`."""

    def __init__(self, source: TorchExport, options: Options) -> None:
        """`source` has the remedies in its settings, and `options` are the caller's."""
        self._source, self.options, self.call = source, options, source.eager.example
        self.tensors = [self._argument(leaf.steps) for leaf in self.call.tensor_leaves]
        """An expression for each of the caller's."""
        self.example = list(self.tensors)
        self.preparations: list[str] = []
        self.contexts: list[str] = [] if torch.is_grad_enabled() else ["torch.no_grad()"]
        """Around the export. They may use `exported`, the module that the exporter is given."""
        self.passes = [
            PassCall(
                import_reference(spec, x.function) or f"passes[{n}]", {}, x.goes_from_file_to_file
            )
            for n, (spec, x) in enumerate(
                zip(options.passes, options.resolved_passes(), strict=True)
            )
        ]
        self.session: dict[str, str] = {}
        """As `OnnxRuntime.session_options`."""
        self._definitions: dict[str, str] = {}

    def include(self, function: Callable[..., Any]) -> str:
        """Copy it into the script, with those of ours that it calls. Returns its expression."""
        if isinstance(function, functools.partial):
            parts = (self.include(x) if callable(x) else repr(x) for x in function.args)
            return f"functools.partial({self.include(function.func)}, {', '.join(parts)})"
        if (name := function.__name__) not in self._definitions:
            self._definitions[name] = source = inspect.getsource(function)
            home = inspect.unwrap(function).__globals__
            used = (node.id for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Name))
            for each in filter(inspect.isfunction, map(home.get, used)):
                self.include(each)
        return name

    def code(self) -> str:
        source, model = self._source, self._source.eager.copies.model
        is_function = isinstance(model, FunctionModule)
        request = source.bare_request
        keywords = source.keywords_for(request)
        own = {name: f"export_options[{name!r}]" for name in self.options.export_options}
        return rendered(
            "fix",
            definitions=[_without_directives(each) for each in self._definitions.values()],
            preparations=self.preparations,
            is_a_module=isinstance(model, torch.nn.Module) and not is_function,
            is_scripted=is_scripted(model),
            is_a_program=isinstance(model, torch.fx.GraphModule),
            holds_state=is_function and any(owned_state(model.forward)),
            loads_state=self.options.state_dict is not None,
            training=self.options.training,
            wrapper=self._wrapper(model) if source.flatten else None,
            arguments=None if source.flatten else self._arguments(self.example),
            example=self.example,
            contexts=self.contexts,
            is_built_in=keywords is not None,
            keywords={
                name: _literal(value) or own.get(name) or _NOT_LITERAL[name](self, value)
                for name, value in (keywords or _fields_of(in_both_forms(request))).items()
                if keywords is None or value not in (None, {})
            },
            passes=self.passes,
            session=self.session,
        )

    def _wrapper(self, model: torch.nn.Module) -> dict[str, Any] | None:
        """None if the model takes and returns nothing but tensors as it is."""
        eager = self._source.eager
        with eager.copies.fresh() as (copy, call):
            leaves = output_leaves(returned_by(copy, call)[0])
        declared = [
            each for each in parameters_of(model) if each.kind <= each.POSITIONAL_OR_KEYWORD
        ]
        takes_them = len(declared) == len(parameters_of(model)) == len(self.call.args)
        is_flat = not self.call.kwargs and all(map(torch.is_tensor, self.call.args))
        gives_them = all(_is_plain(leaf) for leaf in leaves)
        if takes_them and is_flat and gives_them and not isinstance(model, FunctionModule):
            return None
        names = [f"{x}_" if x in _TAKEN else x for x in parameter_names(eager.input_names)]
        positional, named = self._arguments(names)
        call_text = [*positional, *(_keyword(key, value) for key, value in named.items())]
        return {"parameters": names, "call": call_text, "outputs": list(map(_output, leaves))}

    def _arguments(self, tensors: Sequence[str]) -> tuple[list[str], dict[str, str]]:
        """The caller's, with these expressions in the places of their tensors."""
        found = list(zip(self.call.tensor_leaves, self.tensors, tensors, strict=True))
        written = []
        for position, name in enumerate(self.call.names):
            whole = self._argument([TreeStep(position, name, name)])
            swaps = {own: new for leaf, own, new in found if leaf.steps[0].position == position}
            memo = ", ".join(f"id({own}): {new}" for own, new in swaps.items() if own != new)
            written.append(
                swaps.get(whole) or (f"copy.deepcopy({whole}, {{{memo}}})" if memo else whole)
            )
        count = len(self.call.args)
        return written[:count], dict(zip(self.call.kwargs, written[count:], strict=True))

    def _argument(self, steps: Sequence[TreeStep]) -> str:
        first, *rest = steps
        is_positional = first.position < len(self.call.args)
        start = f"args[{first.position}]" if is_positional else f"kwargs[{first.key!r}]"
        return start + _accessor(rest)

    def _named_arguments(self, _: object) -> str:
        named = self._arguments(self.example)[1]
        return "{" + ", ".join(f"{key!r}: {value}" for key, value in named.items()) + "}"


def _fields_of(request: ExportRequest) -> dict[str, Any]:
    left_out = ("model", "args", "scratch", "_derived")
    return {name: value for name, value in vars(request).items() if name not in left_out}


def _without_directives(source: str) -> str:
    return "\n".join(line.partition("  # type:")[0] for line in source.splitlines())


def _is_plain(leaf: TreeLeaf) -> bool:
    """A tensor, alone or in a tuple or a list."""
    is_by_position = all(step.text == f"[{step.position}]" for step in leaf.steps)
    return torch.is_tensor(leaf.value) and len(leaf.steps) <= 1 and is_by_position


def _output(leaf: TreeLeaf) -> str:
    written = f"out{_accessor(leaf.steps)}"
    return written if torch.is_tensor(leaf.value) else f"torch.as_tensor({written})"


def _accessor(steps: Sequence[TreeStep]) -> str:
    return "".join(f"[{x.key!r}]" if x.text.startswith("[") else x.text for x in steps)


def _keyword(name: str, value: str) -> str:
    return f"{name}={value}" if name.isidentifier() else f"**{{{name!r}: {value}}}"


def _literal(value: Any) -> str | None:
    try:
        ast.literal_eval(text := repr(value))
    except (SyntaxError, ValueError):
        return None
    return text


def _dimensions(spec: Any) -> str:
    """`dynamic_shapes`, or a part of it."""
    if isinstance(spec, Mapping):
        return "{" + ", ".join(f"{key!r}: {_dimensions(x)}" for key, x in spec.items()) + "}"
    if isinstance(spec, list | tuple):
        items = "".join(f"{_dimensions(x)}, " for x in spec)
        return f"[{items}]" if isinstance(spec, list) else f"({items})"
    if root := getattr(spec, "root", None):
        factor, offset = spec.fn(1) - spec.fn(0), spec.fn(0)
        return f"{factor} * {_dimensions(root)} {'+-'[offset < 0]} {abs(offset)}"
    if isinstance(spec, torch.export.Dim):
        most = f", max={spec.max}" if isinstance(spec.max, int) else ""
        return f"torch.export.Dim({spec.__name__!r}, min={spec.min}{most})"
    return _literal(spec) or f"torch.export.Dim.{spec.type.name}(min={spec.min}, max={spec.max})"


_NOT_LITERAL: dict[str, Callable[[FixScript, Any], str]] = {
    "dynamic_shapes": lambda _, shapes: _dimensions(shapes),
    "export_options": lambda *_: "export_options",
    "kwargs": FixScript._named_arguments,
    "training": lambda *_: "torch.onnx.TrainingMode.TRAINING",
}
