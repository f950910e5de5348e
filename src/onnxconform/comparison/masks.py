"""The `where` option: which positions of the outputs count."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

from onnxconform.core.compare import Output
from onnxconform.core.errors import UsageError, describe
from onnxconform.core.sample import NamedValues, Sample
from onnxconform.core.tolerance import Array

Masking = Callable[[Sample], Sequence[Output]]
"""Gives a sample's expected outputs their masks."""


class MaskError(UsageError):
    """There is no mask for a sample."""


def by_leading_axes(where: Callable[[NamedValues], Array]) -> Masking:
    def masked(sample: Sample) -> list[Output]:
        try:
            mask = where(sample.inputs)
        except Exception as error:
            raise MaskError(f"where raises on {sample.label}: {describe(error)}") from error
        if not mask.ndim or mask.dtype.kind in "OUS":
            raise MaskError(f"where gave {mask.tolist()!r:.60} for {sample.label}, and not a mask")
        outputs = [
            dataclasses.replace(output, mask=mask != 0)
            if output.value.shape[: mask.ndim] == mask.shape
            else output
            for output in sample.expected
        ]
        if all(output.mask is None for output in outputs):
            shapes = ", ".join(f"{output.path} {output.value.shape}" for output in outputs)
            raise MaskError(
                f"where gave a mask of shape {mask.shape} for {sample.label}, "
                f"and no output starts with those axes: {shapes}"
            )
        return outputs

    return masked
