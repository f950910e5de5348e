"""How much of a sample's result PyTorch specifies, and so how much an exporter can be held to."""

from __future__ import annotations

import dataclasses
import warnings
from enum import Enum, auto

import torch

from onnxconform.core.errors import UsageError, describe, headline
from onnxconform.pytorch.calls.outputs import flat_outputs, to_numpy
from onnxconform.pytorch.calls.tree import tensors_in, with_tensors
from onnxconform.pytorch.modes.undefined import Irregularities, Irregularity, IrregularityKind
from onnxconform.suite.sweep.opinfo import Sample

# Their factors are unique only up to sign, order or pivoting.
_DECOMPOSITIONS = {
    *("svd", "qr", "geqrf", "lu", "linalg.svd", "linalg.qr", "linalg.eig", "linalg.eigvals"),
    *("linalg.eigh", "linalg.lu", "linalg.lu_factor", "linalg.lu_factor_ex"),
    *("linalg.ldl_factor", "linalg.ldl_factor_ex"),
}
# What they add when they grow a tensor is uninitialised.
_RESIZING = {"resize_", "resize_as_"}
# They return values, then the index of any element that has each.
_ANY_OF_EQUALS = {"sort", "topk", "kthvalue", "median", "nanmedian", "mode", "cummax", "cummin"}
# Outside training, the statistics that they also return are empty on some devices only.
_BATCH_NORMS = {"native_batch_norm", "_native_batch_norm_legit"}


class Specified(Enum):
    EVERYTHING = auto()
    FIRST_OUTPUT_AND_SHAPES = auto()
    FIRST_OUTPUT = auto()
    SHAPES = auto()


class Inexpressible(Exception):
    """No ONNX model could stand for this sample."""


def with_plain_tensors(sample: Sample) -> Sample:
    """ONNX has no strides, no shared storage and no gradients."""
    tensors = tensors_in((sample.args, sample.kwargs))
    try:
        for tensor in tensors:
            to_numpy(tensor)
    except UsageError as error:
        raise Inexpressible(headline(str(error))) from error
    plain = (
        t.detach().resolve_conj().clone(memory_format=torch.contiguous_format) for t in tensors
    )
    args, kwargs = with_tensors((sample.args, sample.kwargs), plain)
    return dataclasses.replace(sample, args=args, kwargs=kwargs)


def what_is_specified(sample: Sample) -> Specified:
    """Found by a run on a copy."""
    copy, state = with_plain_tensors(sample), torch.get_rng_state()
    try:
        with warnings.catch_warnings(action="ignore"), Irregularities() as irregularities:
            outputs = flat_outputs(sample.function(*copy.args, **copy.kwargs), {})
    except UsageError as error:
        raise Inexpressible(headline(str(error))) from error
    except Exception as error:
        problem = headline(describe(error))
        raise Inexpressible(f"eager rejects it on contiguous tensors: {problem}") from error
    if (
        not torch.get_rng_state().equal(state)
        or sample.reads_uninitialised_memory
        or sample.operator in _DECOMPOSITIONS | _RESIZING
        or Irregularity(IrregularityKind.OUT_OF_DOMAIN, "to_copy") in irregularities.seen
        or (sample.operator == "unique" and sample.kwargs.get("sorted") is False)
    ):
        return Specified.SHAPES
    if sample.operator in _BATCH_NORMS and not outputs[-1].value.size:
        return Specified.FIRST_OUTPUT
    if _has_ties(sample):
        if sample.operator in _ANY_OF_EQUALS:
            return Specified.FIRST_OUTPUT_AND_SHAPES
        if sample.operator == "argsort":
            return Specified.SHAPES
    return Specified.EVERYTHING


def _has_ties(sample: Sample) -> bool:
    first = sample.args[0]
    if sample.kwargs.get("stable") or not torch.is_tensor(first) or first.is_complex():
        return False
    return bool(first.double().nan_to_num().unique().numel() < first.numel())
