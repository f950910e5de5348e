"""Turns an example of docs/silent-errors.md into a model. CONTRIBUTING.md lists the forms."""

import ast
import builtins
import itertools
import linecache
import math
import re
import textwrap
from dataclasses import dataclass
from decimal import Decimal

import numpy as np
import pytest
import torch
import torch.ao.quantization.fx._decomposed  # Registers the operators of quantized_decomposed.
from torch import nn

import onnxconform

FORM = re.compile(
    r"(?:The (?P<aspect>dtype|shape) of )?`(?P<expression>[^`]+)`"
    r"(?: for (?P<bindings>`[^`]+`(?:(?:, | and )`[^`]+`)*))?"
    r"(?:, after `(?P<statements>[^`]+)`)?"
    r"(?P<scripted>, scripted)?"
    r"(?:, exported with `(?P<exported_with>[^`]+)`)?,?"
)
# Of two with the same name, the later one counts.
_MODULES = (torch.special, torch.linalg, torch, nn, nn.utils.rnn, nn.functional, builtins)
_NAMES = {name: value for module in _MODULES for name, value in vars(module).items()}
_NAMES = {name: value for name, value in _NAMES.items() if not name.startswith("_")} | {
    "math": math,
    "constant": torch.tensor,
    "parameter": lambda values, **options: nn.Parameter(
        torch.as_tensor(values, **options), requires_grad=False
    ),
    "quantized_decomposed": torch.ops.quantized_decomposed,
}
_INPUT_MAKERS = ("tensor", "ones", "zeros", "arange")
_file_numbers = itertools.count()


@dataclass
class Program:
    model: nn.Module
    inputs: dict[str, torch.Tensor]
    exported_with: tuple[torch.Tensor, ...]
    aspect: str | None
    """Which of "dtype" and "shape" the example is about, if not about the values."""

    def checked(self, **options):
        """On its inputs alone, with a dynamic axis wherever it is exported with another size."""
        pairs = dict(
            zip(
                self.inputs, zip(self.inputs.values(), self.exported_with, strict=True), strict=True
            )
        )
        axes = {
            name: {n: f"{name}_{n}" for n in range(x.ndim) if x.shape[n] != y.shape[n]}
            for name, (x, y) in pairs.items()
        }
        is_other = any(x is not y for x, y in pairs.values())
        return onnxconform.check(
            self.model,
            self.exported_with,
            input_names=list(self.inputs),
            dynamic_axes={name: own for name, own in axes.items() if own} or None,
            training=any(module.training for module in self.model.modules()),
            test_with_inputs=[tuple(self.inputs.values())] if is_other else [],
            probe=False,
            **options,
        )


def program(example):
    """A new one each time, since a run may change a model or its inputs."""
    form = FORM.fullmatch(example)
    if form is None:
        raise ValueError(f"{example} has none of the forms in CONTRIBUTING.md")
    given = {}
    for binding in re.findall("`(.+?)`", form["bindings"] or ""):
        name, _, value = binding.partition(" = ")
        given[name] = _evaluate(value, given)
    named = [name for name, value in given.items() if _is_input(value)]
    others = ()
    if form["exported_with"]:
        others = _evaluate(form["exported_with"], given)
        others = others if isinstance(others, tuple) else (others,)

    # Writing to an input is another matter than writing to a tensor of the model's own.
    lines = [f"{name} = {name}.clone()" for name in named if form["statements"]]
    lines += [form["statements"] or "", f"return {form['expression']}"]
    body = _Hoisting(given).visit(ast.parse("\n".join(lines)))
    inputs = {name: value for name, value in given.items() if _is_input(value)}
    model = _model(body, inputs, {name: given[name] for name in given if name not in inputs})
    if form["scripted"]:
        if not hasattr(torch.jit, "script"):
            pytest.skip("this torch cannot script")
        model = torch.jit.script(model)
    return Program(model, inputs, (*others, *[*inputs.values()][len(others) :]), form["aspect"])


def reads_as(result, written, aspect):
    """Whether an array is what the page says, to as many digits as the page gives."""
    if aspect == "dtype":
        return result.dtype.name == written
    if aspect == "shape":
        return result.shape == tuple(ast.literal_eval(written))
    words = np.array(ast.literal_eval(re.sub(r"[^][,\s]+", r"'\g<0>'", written)), dtype=str)
    return words.shape == result.shape and all(
        map(_rounds_to, result.ravel().tolist(), words.ravel().tolist())
    )


def _rounds_to(value, word):
    if isinstance(value, bool) or word in ("True", "False", "nan", "inf", "-inf"):
        return str(value) == word
    number = Decimal(word)
    if isinstance(value, int):
        return value == number
    if not math.isfinite(value):
        return False
    last_place = number.as_tuple().exponent
    # A whole number is not a rounded one: 0 is not 1e-8, and 2 is not 2.127.
    allowed = abs(number) / 10**5 if last_place == 0 else Decimal(10) ** last_place / 2
    return abs(Decimal(value) - number) <= allowed


def _is_input(value):
    return isinstance(value, torch.Tensor) and not isinstance(value, nn.Parameter)


def _evaluate(text, given):
    value = eval(text, _NAMES | given)
    if isinstance(value, tuple):
        return tuple(torch.tensor(item) if isinstance(item, list) else item for item in value)
    return torch.tensor(value) if isinstance(value, list) else value


class _Hoisting(ast.NodeTransformer):
    """Gives each tensor that is written out a name in `given`, or an exporter would fold it."""

    def __init__(self, given):
        self.given = given

    def visit_List(self, node):
        return self._named(node) if self._is_written_out(node) else self.generic_visit(node)

    def visit_Call(self, node):
        maker = getattr(node.func, "id", None)
        if maker == "constant":
            return node
        if maker in (*_INPUT_MAKERS, "parameter") and self._is_written_out(node):
            return self._named(node)
        return self.generic_visit(node)

    def _is_written_out(self, node):
        names = {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}
        return names <= _NAMES.keys() and names.isdisjoint(self.given)

    def _named(self, node):
        name = f"given_{len(self.given)}"
        self.given[name] = _evaluate(ast.unparse(node), {})
        return ast.Name(name)


def _model(body, inputs, attributes):
    # One statement a line, since TorchScript pairs a write with the indexing on the same line.
    lines = [*(f"{name} = self.{name}" for name in attributes), ast.unparse(body)]
    source = f"def forward({', '.join(['self', *inputs])}):\n"
    source += textwrap.indent("\n".join(lines), "    ") + "\n"
    # Scripting reads a function's source.
    file = f"<example {next(_file_numbers)}>"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    scope = _NAMES | {"__name__": __name__}
    exec(compile(source, file, "exec"), scope)
    model = type("Example", (nn.Module,), {"forward": scope["forward"]})().eval()
    for name, value in attributes.items():
        setattr(model, name, value)
    return model
