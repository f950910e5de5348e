"""What a model must be before it is run: valid, and with the interface that was asked for."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import onnx

from onnxconform.backends.request import Feeds
from onnxconform.core.compare import Output, in_graph_form
from onnxconform.core.errors import UsageError
from onnxconform.core.failure import Failure, Stage
from onnxconform.core.naming import some_of
from onnxconform.core.sample import NamedValues, Sample
from onnxconform.core.verdicts import Blame, Verdict
from onnxconform.graph.reading import (
    IR_WITH_PLAIN_INITIALIZERS,
    STANDARD_DOMAINS,
    declared_dtype,
    declared_shape,
    fed_inputs,
    fits_shape,
    nodes,
    opset_of,
)
from onnxconform.graph.storage import StoredModel
from onnxconform.graph.validity import checked, misdeclarations, onnxruntimes_own
from onnxconform.graph.values import Value, flat_arrays
from onnxconform.verifier.axes import DynamicAxis, fixed_sizes, formulas_of, unnamed_axis


@dataclass(frozen=True, kw_only=True)
class Contract:
    """The model is valid, and is fed by name."""

    fixed_inputs: NamedValues = field(default_factory=dict)
    """What the graph may take besides a sample's inputs: tracing makes inputs of numbers too."""
    dynamic_axes: Sequence[DynamicAxis] = ()
    narrowed: Sequence[str] = ()
    """The graph's inputs and outputs that may be float16 where the reference has float32."""
    may_be_unsorted: bool = False
    sequences: Sequence[bool] = ()
    """For each output, whether it is to be a sequence. Empty where either will do."""
    all_outputs: Sequence[str] = ()
    """Where only some are compared, the names of all, of which the model may lack the others."""
    _original: Contract | None = None

    @property
    def terms(self) -> dict[str, Any]:
        """What a bundle records about it."""
        allowed = {
            "narrowed": list(self.narrowed),
            "may_be_unsorted": self.may_be_unsorted,
            "sequences": list(self.sequences),
            "all_outputs": list(self.all_outputs),
        }
        return {name: value for name, value in allowed.items() if value}

    def after_passes(self, before: onnx.ModelProto, after: onnx.ModelProto) -> Self:
        """With the liberties that onnxruntime's own converter to float16 takes."""
        inputs = {value.name: value for value in fed_inputs(before)}
        pairs = [(inputs[value.name], value) for value in fed_inputs(after) if value.name in inputs]
        pairs += zip(before.graph.output, after.graph.output, strict=False)
        names = [new.name for old, new in pairs if is_narrowed(declared_dtype(old), new)]
        narrowed = [*self.narrowed, *names]
        # A pass does not excuse an exporter for writing what only onnxruntime knows.
        is_free = self.may_be_unsorted or not onnxruntimes_own(before)
        return dataclasses.replace(self, narrowed=narrowed, may_be_unsorted=is_free, _original=self)

    @property
    def before_passes(self) -> Contract:
        return self._original or self

    def enforced(
        self, model: StoredModel, notes: list[str]
    ) -> contextlib.AbstractContextManager[None]:
        """A context in which to run the model. It raises a `Failure` for a breach."""
        if self.narrowed:
            notes.append(f"the model has float16 in place of float32: {some_of(self.narrowed)}")
        return checked(model, notes, may_be_unsorted=self.may_be_unsorted)

    def require_fit(self, model: onnx.ModelProto, sample: Sample) -> None:
        """Raise a `UsageError` for a sample that the model was never meant to take."""

    def require_kinds(self, outputs: Sequence[Value], expected: Sequence[Output]) -> None:
        """A sequence of one tensor has that tensor's values, but no caller could take it for it."""
        start = 0
        for value, is_sequence in zip(outputs, self.sequences, strict=False):
            own, start = expected[start : start + 1], start + len(list(flat_arrays([value])))
            if own and own[0].is_compared and isinstance(value, list) != is_sequence:
                wanted, got = ("a sequence", "a tensor")[:: 1 if is_sequence else -1]
                message = f"{own[0].path}: dtype differs: got {got}, expected {wanted}"
                raise Failure(Verdict.MISMATCH, Stage.COMPARE, message, "dtype", own[0].path)

    def misdeclared(
        self,
        model: onnx.ModelProto,
        feeds: Feeds,
        outputs: Sequence[Value],
        expected: Sequence[Output],
    ) -> Failure | None:
        """For an output that is right, and yet does not have the shape that the model declares."""
        return None

    def completed(
        self, model: onnx.ModelProto, outputs: Sequence[Value], expected: Sequence[Output]
    ) -> Sequence[Value]:
        """With the reference's values for the outputs that the model lacks and need not have."""
        by_name = dict(zip((value.name for value in model.graph.output), outputs, strict=False))
        if not by_name.keys() < set(self.all_outputs):
            return outputs
        pairs = zip(self.all_outputs, expected, strict=False)
        return [by_name.get(name, None if out.is_compared else out.value) for name, out in pairs]

    def feeds(self, model: onnx.ModelProto, inputs: NamedValues) -> Feeds:
        """Values for those of the graph's inputs that have a name which is known."""
        feeds: Feeds = {}
        for value in model.graph.input:
            name, dtype = value.name, declared_dtype(value)
            if name in inputs:
                x = inputs[name]
                if name in self.narrowed and is_narrowed(x.dtype, value):
                    with np.errstate(over="ignore"):
                        x = x.astype(np.float16)
                feeds[name] = in_graph_form(x, dtype) if isinstance(x, np.ndarray) else x
            elif name in self.fixed_inputs:
                feeds[name] = np.array(self.fixed_inputs[name], dtype)
        return feeds

    def widened(self, model: onnx.ModelProto, outputs: Sequence[Value]) -> Sequence[Value]:
        """The outputs, with those that were narrowed in float32 again."""
        if not self.narrowed or len(outputs) != len(model.graph.output):
            return outputs
        return [
            x.astype(np.float32)
            if value.name in self.narrowed and isinstance(x, np.ndarray) and x.dtype == np.float16
            else x
            for value, x in zip(model.graph.output, outputs, strict=True)
        ]


@dataclass(frozen=True, kw_only=True)
class Interface(Contract):
    """The model also has this opset, takes the example, and keeps these names and axes."""

    opset: int | None
    example: Sample
    output_names: Mapping[int, str] = field(default_factory=dict)
    """By position, the names that the caller chose."""
    initializers_as_inputs: bool | None = None
    """None allows either."""
    remedy_for_misfit: str = "name that axis in dynamic_axes"
    remedy_for_frozen_axis: str = ""
    checks_declarations: bool = True
    named_by_caller: Collection[tuple[str, int]] = ()
    """The axes of outputs that have their names from `dynamic_axes`."""

    @property
    def terms(self) -> dict[str, Any]:
        interface = {
            "opset": self.opset,
            "output_names": {str(position): name for position, name in self.output_names.items()},
            "dynamic_axes": [[a.input_name, a.axis] for a in self.dynamic_axes if a.required],
            "initializers_as_inputs": self.initializers_as_inputs,
            "checks_declarations": self.checks_declarations,
        }
        return super().terms | {"interface": interface}

    def enforced(
        self, model: StoredModel, notes: list[str]
    ) -> contextlib.AbstractContextManager[None]:
        proto = model.proto
        if proto.HasField("graph"):  # Without one, the checker has better words.
            breaches = {
                "opset": [*self._other_opset(proto)],
                "inputs": [*self._other_inputs(proto), *self._misfits(proto, self.example)],
                "output names": [*self._other_output_names(proto)],
                "dynamic axes": [*self._frozen_axes(proto)],
                "initializers": [*self._other_initializer_style(proto)],
            }
            if clause := next((clause for clause, lines in breaches.items() if lines), None):
                message = "\n".join(line for lines in breaches.values() for line in lines)
                raise Failure(Verdict.IGNORED_REQUEST, Stage.CONTRACT, message, clause)
        return super().enforced(model, notes)

    def require_fit(self, model: onnx.ModelProto, sample: Sample) -> None:
        if misfit := next(self._misfits(model, sample), None):
            raise UsageError(f"{sample.label} does not fit: {misfit}; {self.remedy_for_misfit}")

    def misdeclared(
        self,
        model: onnx.ModelProto,
        feeds: Feeds,
        outputs: Sequence[Value],
        expected: Sequence[Output],
    ) -> Failure | None:
        if not self.checks_declarations:
            return None
        is_aligned = len(outputs) == len(expected)
        ignored = {n for n, out in enumerate(expected) if is_aligned and not out.is_compared}
        for wrong in misdeclarations(model, feeds, outputs):
            if wrong.position not in ignored:
                failure = Failure(Verdict.INVALID_MODEL, Stage.DECLARATION, wrong.message, "shape")
                if (wrong.name, wrong.axis) in self.named_by_caller:
                    failure.message += "\ndynamic_axes gives it that name; choose another"
                    failure.blame = Blame.MODEL
                return failure
        return None

    def _other_opset(self, model: onnx.ModelProto) -> Iterator[str]:
        delivered = opset_of(model)
        if delivered is None and all(node.domain not in STANDARD_DOMAINS for node in nodes(model)):
            return
        if self.opset not in (None, delivered):
            yield f"asked for opset {self.opset}, got opset {delivered}"

    def _other_inputs(self, model: onnx.ModelProto) -> Iterator[str]:
        feeds = self.feeds(model, self.example.inputs)
        for value in fed_inputs(model):
            declared = declared_dtype(value)
            if value.name not in feeds:
                asked = list(self.example.inputs)
                yield f"the graph has an input {value.name!r}; asked for {asked}"
            elif declared is not None and declared != (
                dtype := np.asarray(feeds[value.name]).dtype
            ):
                yield f"input {value.name!r} is declared {declared}, but is {dtype}"

    def _misfits(self, model: onnx.ModelProto, sample: Sample) -> Iterator[str]:
        feeds = self.feeds(model, sample.inputs)
        for value in fed_inputs(model):
            declared = declared_shape(value)
            if declared is None or value.name not in feeds:
                continue
            if not fits_shape(shape := list(np.shape(feeds[value.name])), declared):
                yield f"input {value.name!r} is declared with shape {declared}, but has {shape}"

    def _other_output_names(self, model: onnx.ModelProto) -> Iterator[str]:
        # A missing output is no matter of names: the comparison reports it.
        if len(model.graph.output) >= len(self.example.expected):
            for position, value in enumerate(model.graph.output):
                if (asked := self.output_names.get(position, value.name)) != value.name:
                    yield f"asked for an output named {asked!r}, got {value.name!r}"

    def _frozen_axes(self, model: onnx.ModelProto) -> Iterator[str]:
        fixed = fixed_sizes(model)
        for axis in self.dynamic_axes:
            size = fixed.get((axis.input_name, axis.axis))
            if axis.required and size is not None:
                yield f"axis {axis.axis} of {axis.input_name!r} is fixed at {size}, not dynamic"
                if self.remedy_for_frozen_axis and axis.formula.is_plain:
                    yield self.remedy_for_frozen_axis.format(sizes={axis.formula.text: [size]})

    def _other_initializer_style(self, model: onnx.ModelProto) -> Iterator[str]:
        """An old IR version leaves no choice, so no style is required of it."""
        as_inputs = self.initializers_as_inputs
        if as_inputs is None or model.ir_version < IR_WITH_PLAIN_INITIALIZERS:
            return
        inputs = {value.name for value in model.graph.input}
        if wrong := [t.name for t in model.graph.initializer if (t.name in inputs) != as_inputs]:
            should = "should" if as_inputs else "should not"
            yield f"initializers {should} be among the graph's inputs: {', '.join(wrong[:5])}"


def contract_from(terms: Mapping[str, Any], example: Sample) -> Contract:
    """The inverse of `terms`."""
    allowed: dict[str, Any] = {
        "narrowed": list(terms.get("narrowed", ())),
        "may_be_unsorted": bool(terms.get("may_be_unsorted")),
        "sequences": list(terms.get("sequences", ())),
        "all_outputs": list(terms.get("all_outputs", ())),
    }
    if not (stated := terms.get("interface")):
        return Contract(**allowed)
    places = [(name, axis) for name, axis in stated["dynamic_axes"] if name in example.inputs]
    formulas = formulas_of({place: unnamed_axis(*place) for place in places})
    return Interface(
        opset=stated["opset"],
        example=example,
        output_names={int(position): name for position, name in stated["output_names"].items()},
        dynamic_axes=[DynamicAxis(*place, formula) for place, formula in formulas.items()],
        initializers_as_inputs=stated["initializers_as_inputs"],
        checks_declarations=bool(stated.get("checks_declarations")),
        **allowed,
    )


def is_narrowed(dtype: np.dtype[Any] | None, declared: onnx.ValueInfoProto) -> bool:
    return dtype == np.float32 and declared_dtype(declared) == np.float16
