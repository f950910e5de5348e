"""The arguments of one call to a model, as a structure and as a flat list of tensors."""

from __future__ import annotations

import inspect
import itertools
import keyword
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from onnxconform.core.errors import UsageError
from onnxconform.core.limits import MOST_ARGUMENTS
from onnxconform.core.naming import require_own_names
from onnxconform.core.tolerance import Array
from onnxconform.pytorch.calls.outputs import to_numpy
from onnxconform.pytorch.calls.tree import TreeLeaf, TreeStep, leaves, tensors_in, with_tensors

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


@dataclass(frozen=True)
class Call:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    names: tuple[str, ...]
    """The parameter that each of `args`, then each of `kwargs`, is passed for."""
    omitted: tuple[str, ...] = ()
    """The parameters that are left to their defaults."""
    offsets: Array | None = None
    """Of its draws, if it is to take them from the tables."""

    @classmethod
    def of(cls, model: Any, args: Any, kwargs: Any = None, order: Sequence[str] = ()) -> Call:
        """Keyword arguments are put in `order` if it names them all, else in the signature's."""
        if not isinstance(kwargs, Mapping | None):
            raise UsageError(f"kwargs must be a dict, not a {type(kwargs).__name__}")
        kwargs = dict(kwargs or {})
        args = tuple(args) if type(args) in (tuple, list) else (args,)
        parameters = parameters_of(model)
        if scripted := is_scripted(model):
            # Exporters read defaults off the Python signature, which no copy of a script has.
            kwargs = _defaults(parameters[len(args) :]) | kwargs
        if scripted or not set(order) >= kwargs.keys():
            order = [parameter.name for parameter in parameters]
        kwargs = {name: kwargs[name] for name in (*order, *kwargs) if name in kwargs}
        named = [parameter.name for parameter in parameters if parameter.kind in _POSITIONAL]
        unnamed = (f"input_{position}" for position in range(len(named), len(args)))
        omitted = tuple(name for name in named[len(args) :] if name not in kwargs)
        return cls(args, kwargs, (*named[: len(args)], *unnamed, *kwargs), omitted)

    @property
    def by_name(self) -> dict[str, Any]:
        return dict(zip(self.names, (*self.args, *self.kwargs.values()), strict=True))

    @property
    def leaves(self) -> list[TreeLeaf]:
        arguments = zip(self.names, (*self.args, *self.kwargs.values()), strict=True)
        return [
            leaf
            for position, (name, value) in enumerate(arguments)
            for leaf in leaves(value, (TreeStep(position, name, name),))
        ]

    @property
    def tensor_leaves(self) -> list[TreeLeaf]:
        return [leaf for leaf in self.leaves if isinstance(leaf.value, torch.Tensor)]

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [leaf.value for leaf in self.tensor_leaves]

    def with_tensors(self, tensors: Iterable[torch.Tensor]) -> Call:
        supply = iter(tensors)
        args = tuple(with_tensors(arg, supply) for arg in self.args)
        kwargs = {name: with_tensors(value, supply) for name, value in self.kwargs.items()}
        return Call(args, kwargs, self.names, offsets=self.offsets)

    def input_names(self, given: Sequence[str], taken: Collection[str]) -> list[str]:
        """A name for each tensor: those `given`, then ones made from the arguments' own."""
        paths = [leaf.path for leaf in self.tensor_leaves]
        if len(given) > len(paths):
            raise UsageError(f"{len(given)} input_names were given for {len(paths)} input tensors")
        require_own_names("input_names", given, paths, [*identifiers(paths), *self.omitted])
        return [*given, *identifiers(paths[len(given) :], {*given, *taken})]

    def traced_inputs(self, model: Any) -> dict[str, Any]:
        """What tracing makes graph inputs of, by path: tensors, but also numbers and defaults."""
        defaults = _defaults(p for p in parameters_of(model) if p.name not in self.names)
        complete = Call.of(model, self.args, defaults | self.kwargs)
        kinds = torch.Tensor | bool | int | float
        return {leaf.path: leaf.value for leaf in complete.leaves if isinstance(leaf.value, kinds)}

    def traced_extras(self, model: Any) -> dict[str, Any]:
        """Those of `traced_inputs` that are not among `tensors`, as numbers and arrays."""
        own = {leaf.path for leaf in self.tensor_leaves}
        return {
            path: to_numpy(value) if torch.is_tensor(value) else value
            for path, value in self.traced_inputs(model).items()
            if path not in own
        }

    def by_position(self) -> Call:
        """For a call that leaves out no parameter, as that of a scripted model does not."""
        return Call((*self.args, *self.kwargs.values()), {}, self.names)


def is_scripted(model: object) -> bool:
    return type(model).__name__ == "ScriptFunction" or isinstance(model, torch.jit.ScriptModule)


def parameters_of(model: Any) -> list[inspect.Parameter]:
    function = getattr(model, "forward", model)
    if is_scripted(model):
        arguments = function.schema.arguments[isinstance(model, torch.nn.Module) :]
        return list(map(_parameter, arguments))
    try:
        return list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):  # Built-in functions, such as torch.relu, have no signature.
        return []


def _parameter(argument: Any) -> inspect.Parameter:
    default = argument.default_value if argument.has_default_value() else inspect.Parameter.empty
    return inspect.Parameter(argument.name, _POSITIONAL[1], default=default)


def _defaults(parameters: Iterable[inspect.Parameter]) -> dict[str, Any]:
    return {each.name: each.default for each in parameters if each.default is not each.empty}


def identifiers(texts: Iterable[str], taken: Collection[str] = ()) -> list[str]:
    """A distinct Python identifier for each text, as near to it as can be."""
    chosen: list[str] = []
    for text in texts:
        name = re.sub(r"[^0-9A-Za-z_]+", "_", text).strip("_")
        if not name.isidentifier():
            name = f"input_{name}"
        while name in taken or name in chosen or keyword.iskeyword(name):
            name += "_"
        chosen.append(name)
    return chosen


def require_within_limits(*arguments: Any) -> None:
    """Before anything copies or pickles them, which would recurse as deep as they go."""
    values = itertools.chain.from_iterable(map(leaves, arguments))
    if list(itertools.islice(values, MOST_ARGUMENTS, MOST_ARGUMENTS + 1)):
        raise UsageError(f"the arguments hold more than {MOST_ARGUMENTS:,} values; use a tensor")


def tensors_like(
    example: Call, args: Any, label: str, *, are_by_name: bool = False
) -> list[torch.Tensor]:
    """The tensors of further arguments, which must be fit for the example's graph."""
    require_within_limits(args)
    if are_by_name or (isinstance(args, Mapping) and not _is_the_one_argument(example, args)):
        # A batch seldom repeats options such as `use_cache=False`.
        fixed = {name: x for name, x in example.by_name.items() if not tensors_in(x)}
        by_name = fixed | dict(args)
        call = Call((), by_name, tuple(map(str, by_name)))
    else:
        positional = tuple(args) if type(args) in (tuple, list) else (args,)
        if len(positional) != len(example.args):
            raise UsageError(
                f"{label} has {len(positional)} arguments, and the example {len(example.args)}; "
                f"write it like args, or as a dict with the keys {', '.join(example.names)}"
            )
        call = Call(positional, example.kwargs, example.names)
    given = {leaf.path: leaf.value for leaf in call.leaves}
    wanted = {leaf.path: leaf.value for leaf in example.leaves}
    if given.keys() != wanted.keys():
        raise UsageError(f"{label} has {', '.join(given)}; the example has {', '.join(wanted)}")
    for path, value in wanted.items():
        if torch.is_tensor(value) and isinstance(given[path], np.ndarray):
            raise UsageError(f"{path} is a NumPy array in {label}, and a tensor in the example")
        if _fixed_part(given[path]) != _fixed_part(value):
            raise UsageError(
                f"{path} is {_fixed_part(given[path])} in {label}, but the export has it fixed "
                f"as {_fixed_part(value)}"
            )
    return [given[leaf.path] for leaf in example.tensor_leaves]


def _is_the_one_argument(example: Call, given: Mapping[Any, Any]) -> bool:
    """Rather than all the arguments, by name."""
    sole = example.args[0] if len(example.args) == 1 else None
    if not isinstance(sole, Mapping):
        return False
    return given.keys() == sole.keys() or given.keys() != set(example.names)


def _fixed_part(value: Any) -> str:
    return f"a {value.ndim}-d {value.dtype} tensor" if torch.is_tensor(value) else repr(value)
