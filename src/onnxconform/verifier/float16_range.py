"""Values that do not fit float16, which a runtime hides if it computes them in float32."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from onnxconform.backends.interface import Backend
from onnxconform.backends.request import Feeds
from onnxconform.core.compare import Output
from onnxconform.core.failure import Failure, Stage
from onnxconform.core.tolerance import Array, is_inexact, widen
from onnxconform.core.verdicts import Verdict
from onnxconform.graph.editing import in_order, overflow_as_float16
from onnxconform.graph.origins import label_of
from onnxconform.graph.reading import has_float16
from onnxconform.graph.storage import StoredModel
from onnxconform.graph.values import flat_arrays
from onnxconform.verifier.check import Check
from onnxconform.verifier.source import OnnxFile

_LARGEST = float(np.finfo(np.float16).max)
# The two runs also round differently, but by far less than this share of a value and its peers.
_MOVED = 0.1
_HIDDEN = "this runtime hides that by computing in float32; keep that node in float32"


def hides_float16_range(check: Check, models: Sequence[StoredModel]) -> bool:
    """Whether a pass, or whoever wrote the file, has put a wider model into float16."""
    first, *converted = models
    is_converted = not has_float16(first.proto) if converted else isinstance(check.source, OnnxFile)
    if not (is_converted and check.comparator.compares_values and has_float16(models[-1].proto)):
        return False
    inputs = (x for name, x in check.example.inputs.items() if name not in check.contract.narrowed)
    arrays = [*flat_arrays(inputs), *(output.value for output in check.example.expected)]
    return not any(is_inexact(x) and x.itemsize < 4 for x in arrays)


class Float16Range:
    """The model once more, with each float16 value overflowing as it would on a GPU."""

    def __init__(self, model: StoredModel, backend: Backend, scratch: Path) -> None:
        model = in_order(model, scratch)
        proto = copy.deepcopy(model.proto)
        self._outputs = len(proto.graph.output)
        self._values = overflow_as_float16(proto)
        self._session = backend.unoptimized.load(model.variant(proto, scratch))

    def overflow(
        self, label: str, feeds: Feeds, expected: Sequence[Output], actual: Sequence[Array]
    ) -> Failure | None:
        """For the first output that an overflow changes. That of a mask changes none."""
        outputs = self._session.outputs(feeds)
        ends = np.array(outputs[self._outputs :], np.float64).reshape(-1, 2)
        # A mask overflows downwards, and what is infinite already is seldom the cause.
        suspects = sorted(
            (not np.isfinite(end), end < 0, number, end)
            for number, both in enumerate(ends)
            for end in both
            if abs(end) > _LARGEST
        )
        if not suspects:
            return None
        *_, number, end = suspects[0]
        name, node = self._values[number]
        # A cast overflows on every runtime, so only the reference shows what that does.
        is_plain = node.op_type == "Cast" and _LARGEST < end < np.inf
        strict = flat_arrays(outputs[: self._outputs])
        for output, got, real in zip(expected, actual, strict, strict=False):
            without_overflow = output.value if is_plain else got
            if output.is_compared and (count := _moved(output, without_overflow, real)):
                message = (
                    f"{output.path}: {count} of {got.size} values differ once float16 overflows\n"
                    f"  the value {name!r} of node {label_of(node)} reaches {end:.6g}, "
                    f"and float16 ends at {_LARGEST:.0f}\n"
                    f"  {'keep it in float32' if is_plain else _HIDDEN}\n"
                    f"the input was {label}"
                )
                return Failure(Verdict.MISMATCH, Stage.COMPARE, message, "range", output.path)
        return None


def _moved(output: Output, got: Array, real: Array) -> int:
    if got.shape != real.shape:
        return max(got.size, 1)
    got, real = output.counted(got), output.counted(real)
    if not is_inexact(got):
        wrong = np.count_nonzero(got != real)
        return int(wrong) if wrong > _MOVED * got.size else 0
    got, real = widen(got), widen(real)
    is_finite = np.isfinite(got)
    usual = np.abs(got[is_finite]).mean() if is_finite.any() else 0
    with np.errstate(invalid="ignore"):
        is_near = np.abs(real - got) <= _MOVED * (np.abs(got) + usual)
    # A logit that is masked stays so at -inf.
    return int(np.count_nonzero(is_finite & ~is_near & (np.abs(got) < _LARGEST)))
