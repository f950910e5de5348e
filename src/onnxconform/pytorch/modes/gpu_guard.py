"""Keeping from a GPU the arguments that its kernels answer with a device-side assert.

On the CPU an index that is out of range raises, and the probe is dropped. On CUDA it ends the
process's use of the device. So each operator that could assert is first tried on the CPU.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only

from onnxconform.pytorch.modes.watcher import OperatorWatcher, operands

# These assert on floats or masks. Any other does so on its integers, if at all.
_ASSERTING = {"assert_async", "bernoulli", "binary_cross_entropy", "masked_scatter", "multinomial"}


def uses_a_gpu() -> bool:
    return bool(torch.cuda.is_initialized())


def is_on_a_gpu(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda


class GpuGuard(OperatorWatcher):
    def call(self, name: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        tensors = operands([*args, *kwargs.values()])
        if any(map(is_on_a_gpu, tensors)) and _may_assert(name, func, tensors):
            with _disable_current_modes(), torch.random.fork_rng(devices=()):
                own, keywords = tree_map_only(torch.Tensor, _copy_on_the_cpu, (args, kwargs))
                try:
                    func(*own, **keywords)
                except RuntimeError as error:  # A kernel that only the GPU has tells nothing.
                    if not (
                        isinstance(error, NotImplementedError) or "not implemented" in str(error)
                    ):
                        raise
        return func(*args, **kwargs)


def _may_assert(name: str, func: Any, tensors: Sequence[torch.Tensor]) -> bool:
    has_integers = any(x.dtype in (torch.int64, torch.int32) for x in tensors)
    is_harmless = func.is_view or torch.Tag.pointwise in func.tags or name in ("to_copy", "copy")
    return func.namespace == "aten" and (name in _ASSERTING or (has_integers and not is_harmless))


def _copy_on_the_cpu(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to("cpu", copy=True)
