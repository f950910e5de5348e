"""The remedy of another example, on which a tracer takes the general path."""

from __future__ import annotations

import base64
import dataclasses
import zlib
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx
import torch

from onnxconform.core.draws import OFFSETS
from onnxconform.core.places import Frozen
from onnxconform.core.sample import NamedValues
from onnxconform.probes.dimensions import Dimensions
from onnxconform.pytorch.calls.arguments import Call
from onnxconform.repair.remedy import Attempt, Cost, Remedy
from onnxconform.repair.script import FixScript

Shapes = tuple[tuple[int, ...], ...]
_MOST_WRITTEN_OUT = 200
# Whichever example is traced, the graph is right for its number alone.
_BEYOND_AN_EXAMPLE = (Frozen.NUMBER, Frozen.ARRAY, Frozen.STATE)


def stretched(x: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """The same values in the same order, at another size."""
    if not x.numel():
        return x.new_ones(shape)
    for axis, size in enumerate(shape):
        x = x.index_select(
            axis, torch.arange(size, device=x.device) * x.shape[axis] // max(size, 1)
        )
    return x


def unpacked(x: torch.Tensor, shape: tuple[int, ...], packed: bytes) -> torch.Tensor:
    data = bytearray(zlib.decompress(base64.b64decode(packed)))
    return torch.frombuffer(data, dtype=x.dtype).view(shape).to(x.device)


@dataclass(frozen=True)
class OtherExample(Remedy):
    kind = "example"
    shapes: Shapes
    values: tuple[bytes | None, ...]
    """For each input, packed; or None for the example's own."""
    label: str = dataclasses.field(compare=False)

    @classmethod
    def proposed(cls, attempt: Attempt) -> Iterator[Remedy]:
        example, failing = attempt.findings.example, attempt.findings.failing
        frozen = next((place.frozen for place in attempt.result.places), None)
        has_been_tried = any(isinstance(each, cls) for each in attempt.plan)
        own = _shapes(example)
        if failing and OFFSETS not in failing.inputs and not has_been_tried:
            shapes = _shapes(failing.inputs)
            is_likely = frozen not in _BEYOND_AN_EXAMPLE and (frozen or shapes != own)
            cost = Cost.EXAMPLE if is_likely else Cost.LONG_SHOT
            if shapes != own:
                yield cls.at(example, shapes, cost)
            values = tuple(_packed(x, example[name]) for name, x in failing.inputs.items())
            if any(values):
                label = f"the input that failed ({failing.label})"
                yield cls(shapes, values, label, cost=cost if shapes == own else Cost.LONG_SHOT)
        if not has_been_tried and (larger := _doubled(attempt)) != own:
            has_a_one = any(axis.size_in(example) < 2 for axis in attempt.findings.axes)
            yield cls.at(example, larger, Cost.EXAMPLE if has_a_one else Cost.LONG_SHOT)

    @classmethod
    def at(cls, example: NamedValues, shapes: Shapes, cost: int) -> OtherExample:
        pairs = zip(example.items(), shapes, strict=True)
        sizes = [f"{name} of shape {list(shape)}" for (name, x), shape in pairs if x.shape != shape]
        return cls(shapes, (None,) * len(shapes), f"an example with {', '.join(sizes)}", cost=cost)

    @property
    def summary(self) -> str:
        return f"export on {self.label}"

    def example(self, call: Call) -> Call:
        return call.with_tensors(
            unpacked(x, shape, values) if values else stretched(x.detach(), shape)
            for x, shape, values in zip(call.tensors, self.shapes, self.values, strict=True)
        )

    def write(self, script: FixScript) -> None:
        for n, (shape, values) in enumerate(zip(self.shapes, self.values, strict=True)):
            own, like = script.tensors[n], script.call.tensors[n]
            if not values:
                is_resized = shape != like.shape
                written = f"{script.include(stretched)}({own}, {shape})" if is_resized else own
            elif (x := unpacked(like, shape, values)).numel() <= _MOST_WRITTEN_OUT and _is_plain(x):
                written = f"{own}.new_tensor({x.tolist()})"
            else:
                written = f"{script.include(unpacked)}({own}, {shape}, {values!r})"
            script.example[n] = written


def _shapes(inputs: NamedValues) -> Shapes:
    return tuple(x.shape for x in inputs.values())


def _packed(x: np.ndarray, own: np.ndarray) -> bytes | None:
    is_needless = not x.size or x.tobytes() == own.tobytes()
    return None if is_needless else base64.b64encode(zlib.compress(x.tobytes()))


def _is_plain(x: torch.Tensor) -> bool:
    """Whether its `tolist` is a literal."""
    return not x.is_complex() and bool(x.double().isfinite().all())


def _doubled(attempt: Attempt) -> Shapes:
    """That keeps equal sizes equal, and a multiple a multiple."""
    findings, allowed = attempt.findings, attempt.options.domain.sizes
    dimensions = Dimensions(findings.axes, onnx.ModelProto(), findings.example, [], allowed)
    larger = {
        name: int(min(dimensions.next_allowed(name, max(2, 2 * value)), dimensions.most(name)))
        for name, value in dimensions.values.items()
    }
    shapes = dimensions.shapes(larger)
    return tuple(shapes.values()) if shapes else _shapes(findings.example)
