"""The `inputs` of `compare`: arrays, a file of them or a folder of ONNX test data."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeGuard

import numpy as np
import onnx
from numpy.typing import ArrayLike

from onnxconform.core.errors import UsageError, describe, headline
from onnxconform.core.sample import NamedValues
from onnxconform.graph.reading import fed_inputs
from onnxconform.testdata.layout import read_data_sets, read_npz, read_tensor
from onnxconform.verifier.ports import Port, Side, match_inputs

_OneInput = Mapping[str, Any] | str | os.PathLike[str]
GivenInputs = _OneInput | ArrayLike | Iterable[_OneInput | ArrayLike]


@dataclass(frozen=True)
class InputReader:
    reference: onnx.ModelProto
    candidate_names: Mapping[str, str]
    """What the candidate calls each of the reference's inputs, which the caller may also do."""

    def labelled(self, given: object, label: str = "the inputs") -> dict[str, NamedValues]:
        """Each set of inputs by its label, with the reference's names."""
        if isinstance(given, str | os.PathLike):
            return self._from_disk(Path(given))
        if not isinstance(given, list | tuple) or not all(map(_is_a_whole_set, given)):
            return {label: self.named(given, label)}
        if not given:
            raise UsageError("inputs is empty; give at least one, or None to have them generated")
        parts = (self.labelled(each, f"inputs[{number}]") for number, each in enumerate(given))
        return {name: values for part in parts for name, values in part.items()}

    def named(self, given: object, label: str) -> NamedValues:
        """From a dict of arrays, a list of them in the graph's order, or the only one."""
        if not isinstance(given, Mapping):
            arrays = given if isinstance(given, list | tuple) else [given]
            given = {f"array {position}": x for position, x in enumerate(arrays)}
        declared = fed_inputs(self.reference)
        taken = {value.name for value in declared}
        with_defaults = {value.name for value in self.reference.graph.input} - taken
        optional = {name: _as_value(x, label) for name, x in given.items() if name in with_defaults}
        given = {name: x for name, x in given.items() if name not in optional}
        theirs = {theirs: own for own, theirs in self.candidate_names.items()}
        renames = {} if given.keys() <= taken else theirs
        names = [renames.get(name, name) for name in given]
        sequences = {value.name for value in declared if value.type.HasField("sequence_type")}
        values = [
            _as_value(x, label, is_sequence=name in sequences)
            for name, x in zip(names, given.values(), strict=True)
        ]
        graph = Side("the reference", list(map(Port.declared, declared)))
        side = Side(label, list(map(Port.holding, map(str, names), values)))
        remedy = "give one array for each input, under its name"
        if len(values) > len(declared):
            raise UsageError(f"cannot match the inputs: {graph}, but {side}; {remedy}")
        positions = match_inputs(graph, side, remedy)
        pairs = zip(declared, positions, strict=True)
        return {value.name: values[n] for value, n in pairs} | optional

    def _from_disk(self, path: Path) -> dict[str, NamedValues]:
        if path.suffix.lower() in (".npy", ".pb") and not path.is_dir():
            return {str(path): self.named(_read_one(path), str(path))}
        if not path.is_dir():
            return {str(path): self.named(read_npz(path), str(path))}
        data_sets = read_data_sets(path, self.reference, self.candidate_names)
        if not data_sets:
            raise UsageError(f"{path} has no test_data_set_0; name a folder of ONNX test data")
        labels = (str(path if data.name == path.name else path / data.name) for data in data_sets)
        pairs = zip(labels, data_sets, strict=True)
        return {label: self.named(data.inputs, label) for label, data in pairs}


def is_a_data_set(given: object) -> TypeGuard[Iterable[Any]]:
    """An iterable of inputs, other than a list, which is read as it goes."""
    is_whole = _is_a_whole_set(given) or isinstance(given, list | tuple | bytes)
    return isinstance(given, Iterable) and not is_whole and not hasattr(given, "__array__")


def _is_a_whole_set(given: object) -> bool:
    return isinstance(given, Mapping | str | os.PathLike)


def _as_value(given: Any, label: str, *, is_sequence: bool = False) -> Any:
    if given is None:  # An empty optional.
        return None
    if is_sequence and isinstance(given, Iterable):
        return [_as_value(item, label) for item in given]
    try:
        array = np.asarray(given)
    except (TypeError, ValueError, RuntimeError) as error:
        problem = headline(describe(error))
        raise UsageError(f"cannot make arrays of {label} ({problem}); pass NumPy arrays") from error
    if array.dtype.kind == "U":
        return array.astype(object)
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def _read_one(path: Path) -> object:
    if path.suffix.lower() == ".pb":
        name, value = read_tensor(path)
        return {name: value} if name else value
    try:
        with path.open("rb") as file:
            return np.lib.format.read_array(file)
    except (OSError, ValueError, MemoryError) as error:
        raise UsageError(f"cannot read {path}: {headline(describe(error))}") from error
