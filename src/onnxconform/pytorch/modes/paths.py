"""Recording the path of an eager run: each operator, and each value that leaves a tensor."""

from __future__ import annotations

import contextlib
import copy
import functools
import math
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from onnxconform.core.places import Site
from onnxconform.core.sample import Decision, Observation, PathStep
from onnxconform.pytorch.modes.numbers import plain_arguments, rounded, watched
from onnxconform.pytorch.modes.orders import WITH_OPEN_ORDERS
from onnxconform.pytorch.modes.provenance import Provenance, note_uses
from onnxconform.pytorch.modes.rounding import is_requantized
from onnxconform.pytorch.modes.watcher import (
    Watcher,
    calling_frame,
    following_lines,
    operands,
    site_of,
)

_PROPERTIES = frozenset({"dtype", "device", "ndim", "dim", "is_floating_point", "requires_grad"})
SIZE_READS = frozenset({"shape", "size", "numel", "nelement", "__len__"})
SPLITS = frozenset({"split", "chunk", "unbind", "__iter__", "split_with_sizes", "tensor_split"})
ESCAPES = frozenset(
    {"__bool__", "is_nonzero", "equal", "allclose", "__contains__", "item", "tolist", "numpy"}
    | {"__int__", "__index__", "__float__", "__complex__", "__array__"}
)
_COMPARISONS = frozenset(
    {"gt", "ge", "lt", "le", "eq", "ne", "greater", "greater_equal", "less", "less_equal"}
    | {"not_equal", "isin", "isclose", "equal", "allclose", "contains", "threshold"}
    | {"hardshrink", "bucketize", "searchsorted"}
)
_POSITIONS, _EXTREMES = frozenset({"argmax", "argmin"}), frozenset({"max", "min"})
_ATTENTION = frozenset({"scaled_dot_product_attention", "multi_head_attention_forward"})
_TAKE_SIZES = frozenset(
    {"zeros", "ones", "empty", "full", "rand", "randn", "arange", "eye", "repeat", "interpolate"}
)
_JOINING = frozenset({"cat", "concat", "concatenate"})
_BROADCASTING = frozenset({"add", "radd", "sub", "rsub", "mul", "rmul", "div", "truediv"})
_LARGEST_MADE = 1 << 28
_HEADS = 8
# Calling an operator takes about as long as touching this many elements.
_WORK_OF_A_CALL = 10_000
_MOST_NUMBERS = 8
# Numbers up to this one mostly name axes.
_RANKS = 4
Forced = Mapping[Site, Iterable[Callable[[Any], Any]]]
"""For each visit of a site in turn, a function from the value that Python is about to get."""


class CutShort(BaseException):
    """Ends a run early. It is no `Exception`, so that the model's own handlers let it through."""


class PathRecorder(Watcher):
    def __init__(self, most_steps: float, forced: Forced, through: Sequence[Watcher]) -> None:
        """The decisions at each site of `forced` get those outcomes, to see where they lead.

        Each operator is run `through` the other watchers. As modes of their own, they would also
        see all that the recorder asks of a tensor, which takes several times as long.
        """
        super().__init__()
        self.seen = Observation()
        self._provenance = Provenance()
        self.operator_error: BaseException | None = None
        self._most_steps = most_steps
        self._forced = {site: iter(outcomes) for site, outcomes in forced.items()}
        self._through = through

    def begin(self, inputs: Mapping[str, torch.Tensor]) -> None:
        self.seen.input_shapes = [tuple(tensor.shape) for tensor in inputs.values()]
        for name, tensor in inputs.items():
            self._provenance.add_input(name, tensor)

    def end(self, outputs: Sequence[torch.Tensor]) -> None:
        deciding = (decision.sources for decision in self.seen.decisions)
        self.seen.inputs_read = self._provenance.sources_of(outputs).union(*deciding)

    def call(self, name: str, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        for watcher in self._through:
            func = functools.partial(watcher.call, name, func)
        if name in _PROPERTIES:
            return func(*args, **kwargs)
        if len(self.seen.path) > self._most_steps:  # An input may make a loop endless.
            raise CutShort
        if self.seen.escapes:
            if self._asks_for_too_much(name, [*args, kwargs.get("size")]):
                raise CutShort
            self.seen.arguments += plain_arguments([*args, *kwargs.values()])
        frame, is_direct = calling_frame()
        site = site_of(frame)
        self.seen.path.append(PathStep(site, name))
        read = operands([*args, *kwargs.values()])
        if name.strip("_") in _COMPARISONS:
            self._note_comparison(read, (*args, *kwargs.values()))
        try:
            result = func(*args, **kwargs)
        except Exception as error:
            self.operator_error = error
            raise
        if name in SIZE_READS:
            return self._sizes(name, read[0], result, frame) if frame and is_direct else result
        if name in ESCAPES:
            # Exporters know the decisions in torch's own layers.
            return self._escaped(name, read, result, frame) if frame and is_direct else result
        if name in SPLITS and is_direct:
            self.seen.reads_sizes = True
        note_uses(name, args, kwargs, self._provenance, self.seen.uses)
        self.seen.has_data_dependent_shapes |= self._provenance.follow(name, args, read, result)
        self._note_sizes(name, site, args, read, result)
        self._count_work(name, read, operands([result]))
        return result

    def following_lines(self) -> contextlib.AbstractContextManager[None]:
        """A test of a size calls no operator, so only the lines that run can show where it is."""
        return following_lines(lambda site: self.seen.path.append(PathStep(site, "line")))

    def _asks_for_too_much(self, name: str, arguments: Sequence[Any]) -> bool:
        """A number that has left a tensor may be used as a size, and a probe may have scaled it."""
        if name.removeprefix("new_") not in _TAKE_SIZES or math.isinf(self._most_steps):
            return False
        given = next((x for x in arguments if isinstance(x, list | tuple)), arguments)
        sizes = [n.real for n in given if isinstance(n, int)]
        return (max(sizes, default=0) if name == "arange" else math.prod(sizes)) > _LARGEST_MADE

    def _escaped(
        self, name: str, read: Sequence[torch.Tensor], value: Any, frame: types.FrameType
    ) -> Any:
        sources, site = self._provenance.sources_of(read), site_of(frame)
        if isinstance(value, bool):
            return self._decide(site, value, sources)
        if not sources:
            return value
        nearby = [n for n in frame.f_code.co_consts if type(n) in (int, float)]
        self.seen.escapes.setdefault(site, nearby[:_MOST_NUMBERS])
        value = self._as_forced(site, value)
        self._decide(site, rounded(value), sources, value)
        if name == "item":
            return watched(value, functools.partial(self._on_number, sources))
        # Python unwraps what `int` and `float` return, so any number nearby may be the one.
        self._note_numbers(sources, nearby)
        return value

    def _sizes(self, name: str, tensor: torch.Tensor, result: Any, frame: types.FrameType) -> Any:
        self.seen.reads_sizes = True
        written = frame.f_code.co_consts
        self.seen.numbers_beside_sizes.update(n for n in written if type(n) is int and n > _RANKS)
        sources, varying, _ = self._provenance.of(tensor)
        if name == "__len__":  # Python unwraps this too. Its usual test is for being empty.
            if result in varying:
                self._decide(site_of(frame), "some" if result else "none", sources)
            return result

        def watch(size: int) -> Any:
            if size in varying or (varying and name in ("numel", "nelement")):
                return watched(size, functools.partial(self._on_number, sources))
            return watched(size, self._on_size)

        return torch.Size(map(watch, result)) if isinstance(result, torch.Size) else watch(result)

    def _on_size(self, size: int, limit: float, outcome: bool) -> bool:
        frame, is_direct = calling_frame()
        if is_direct and math.isfinite(limit):
            self.seen.size_limits.setdefault((size, int(limit)), site_of(frame))
        return outcome

    def _on_number(self, sources: frozenset[str], _: float, other: float, outcome: bool) -> bool:
        frame, is_direct = calling_frame()
        if not is_direct:
            return outcome
        self._note_numbers(sources, [other])
        return bool(self._decide(site_of(frame), outcome, sources))

    def _decide(self, site: Site, outcome: Any, sources: frozenset[str], value: Any = None) -> Any:
        if isinstance(outcome, bool):
            value = outcome = bool(self._as_forced(site, outcome)) if sources else outcome
            self.seen.path.append(PathStep(site, "branch", outcome))
        if sources:
            kept = copy.deepcopy(value) if math.isinf(self._most_steps) else None
            self.seen.decisions.append(Decision(site, outcome, sources, len(self.seen.path), kept))
        return outcome

    def _as_forced(self, site: Site, value: Any) -> Any:
        replacement = next(self._forced[site], None) if site in self._forced else None
        return replacement(value) if replacement else value

    def _note_sizes(
        self, name: str, site: Site, args: Sequence[Any], read: Sequence[torch.Tensor], result: Any
    ) -> None:
        if not isinstance(result, torch.Tensor) or not read or result.is_nested:
            return
        seen, is_constant = self.seen, self._provenance.is_constant
        if name in _JOINING:
            seen.joined_sizes.update(result.shape if len(read) > 1 else ())
        elif name == "embedding" and not self._provenance.of(read[0]).copy_of:
            seen.tables.update((size, len(read[1])) for size in read[0].shape)
        elif name == "__getitem__" and result.ndim == args[0].ndim and is_constant(args[0]):
            seen.tables.update(
                (a, b) for a, b in zip(result.shape, args[0].shape, strict=True) if a < b
            )
        elif name.strip("_") in _BROADCASTING and len(read) == 2 and read[0].shape != read[1].shape:
            data, weight = read if is_constant(read[1]) else read[::-1]
            if is_constant(weight) and not is_constant(data):
                sizes = enumerate(zip(data.shape[::-1], weight.shape[::-1], strict=False))
                seen.broadcasts.update((site, axis) for axis, (a, b) in sizes if a == 1 < b)

    def _note_comparison(self, read: Sequence[torch.Tensor], arguments: Sequence[Any]) -> None:
        if not (sources := self._provenance.sources_of(read)):
            return
        fixed = [x for x in read if not self._provenance.of(x).sources]
        few = (x for x in fixed if not x.is_meta and (x.ndim < 2 or x.numel() <= _MOST_NUMBERS))
        held = (n for x in few for n in x.reshape(-1)[:_MOST_NUMBERS].tolist())
        self._note_numbers(sources, [*arguments, *held])
        if not fixed and sum(x.is_floating_point() for x in read) > 1:
            self._note_numbers(sources, [1.0])  # Any number makes two tie, if it is put in both.

    def _note_numbers(self, sources: Iterable[str], values: Iterable[Any]) -> None:
        numbers = [x.real for x in values if isinstance(x, int | float) and not isinstance(x, bool)]
        for source in sources:
            known = self.seen.numbers.setdefault(source, {})
            known |= dict.fromkeys(filter(math.isfinite, numbers[: _MOST_NUMBERS - len(known)]))

    def _count_work(
        self, name: str, read: Sequence[torch.Tensor], written: Sequence[torch.Tensor]
    ) -> None:
        sizes = [tensor.numel() for tensor in written]
        if name in _ATTENTION and read[0].numel():  # Its scores are never seen from outside.
            queries = read[0].numel() // read[0].shape[-1]
            is_split = name == "scaled_dot_product_attention"
            sizes.append(queries * (read[1].shape[-2] if is_split else _HEADS * len(read[1])))
        self.seen.work += _WORK_OF_A_CALL + sum(sizes) + sum(tensor.numel() for tensor in read)
        self.seen.largest = max([self.seen.largest, *sizes])
        self.seen.is_quantized |= "quantize" in name
        self.seen.quantization_steps.update(x.q_scale() for x in written if is_requantized(name, x))
        self.seen.orders_values |= name in WITH_OPEN_ORDERS
        self.seen.finds_positions |= name in _POSITIONS or (name in _EXTREMES and len(written) > 1)
