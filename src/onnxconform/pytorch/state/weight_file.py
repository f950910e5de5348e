"""A large model's parameters in one temporary file, which all its copies map.

The mappings are copy-on-write. So a copy is made at once, takes memory only for what a call reads,
and may write to its parameters as any copy may.
"""

from __future__ import annotations

import mmap
import os
import sys
import tempfile
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from onnxconform.pytorch.reachability import reachable

_LEAST_BYTES = 1 << 16
_ALIGNMENT = 64
_ELEMENTS_AT_ONCE = 1 << 20


@dataclass(frozen=True)
class Clones:
    by_id: Mapping[int, torch.nn.Parameter] = field(default_factory=dict)
    """By that of the original."""
    mapping: mmap.mmap | None = None

    def release(self) -> None:
        """Give back their memory until they are read again. What was written to them is lost."""
        if self.mapping is not None and sys.platform == "linux":
            self.mapping.madvise(mmap.MADV_DONTNEED)


class WeightFile:
    def __init__(self, model: object, dtype: torch.dtype | None = None) -> None:
        """With a `dtype`, it holds the floating-point ones in that."""
        weights = [value for value in reachable(model) if _is_worth_mapping(value)]
        self.size = sum(weight.nbytes for weight in weights)
        """Of the originals."""
        self._places: list[tuple[torch.nn.Parameter, torch.dtype, int]] = []
        if not weights:
            return
        self._file = file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, file.close)
        for weight in weights:
            own = dtype if dtype and weight.is_floating_point() else weight.dtype
            self._places.append((weight, own, file.seek(-file.tell() % _ALIGNMENT, os.SEEK_CUR)))
            file.writelines(bytes_in(weight, own))
        file.flush()

    def clones(self) -> Clones:
        if not self._places:
            return Clones()
        mapping, clones = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_COPY), {}
        for x, dtype, offset in self._places:
            own = torch.frombuffer(mapping, dtype=dtype, count=x.numel(), offset=offset)
            clones[id(x)] = torch.nn.Parameter(own.view(x.shape), x.requires_grad)
        return Clones(clones, mapping)


def bytes_in(tensor: torch.Tensor, dtype: torch.dtype) -> Iterator[Any]:
    """In C order, a part at a time. Each is a copy, since NumPy would lock the tensor's storage."""
    rows = tensor.detach().view(-1) if tensor.is_contiguous() else tensor.detach()
    for part in rows.split(max(_ELEMENTS_AT_ONCE * len(rows) // rows.numel(), 1)):
        own = part.to("cpu", dtype, copy=True, memory_format=torch.contiguous_format)
        yield own.flatten().view(torch.uint8).numpy()


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether its bytes, dtype and shape are all that there is to it."""
    is_special = tensor.is_nested or tensor.is_meta or tensor.is_quantized or tensor.is_complex()
    return tensor.layout == torch.strided and not is_special


def _is_worth_mapping(value: Any) -> bool:
    if type(value) is not torch.nn.Parameter or not is_dense(value):
        return False
    is_plain = value.is_cpu and value.is_leaf and value.is_contiguous()
    return is_plain and value.nbytes >= _LEAST_BYTES
