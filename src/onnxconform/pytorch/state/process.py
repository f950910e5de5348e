"""The process-wide state that a check sets, and puts back: seeds, precision and fast paths.

The public switches raise once torch's own test utilities are imported, so this sets what lies
behind them.
"""

from __future__ import annotations

import contextlib
import random
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch

from onnxconform.core.machine import is_alone

# One that is "none" reads as its parent does, so parents are cleared first and restored last.
_FP32_SWITCHES = [
    ("generic", "all"),
    *(("cuda", op) for op in ("all", "matmul")),
    *(("mkldnn", op) for op in ("all", "matmul", "conv", "rnn")),
]
_checks: list[bool] = []
"""For each check that is running, whether it seeds the generators."""


@contextlib.contextmanager
def as_for_a_check() -> Iterator[None]:
    """The same seed and precision whatever the caller's are, which are put back.

    The grad mode stays, since it decides what the caller's own export would give.
    """
    state, has_gradients = RandomState.current(), torch.is_grad_enabled()
    _checks.append(is_alone())
    try:
        with torch.inference_mode(False), torch.set_grad_enabled(has_gradients), _full_float32():
            reseed("onnxconform")
            yield
    finally:
        if _checks.pop():
            state.restore()


@contextlib.contextmanager
def _full_float32() -> Iterator[None]:
    """torch has old switches and new ones, and cannot export while they disagree."""
    read, write = torch._C._get_fp32_precision_getter, torch._C._set_fp32_precision_setter
    with contextlib.ExitStack() as stack:

        def change(backend: str, op: str) -> None:
            stack.callback(write, backend, op, read(backend, op))
            write(backend, op, "none")

        for switch in _FP32_SWITCHES:
            change(*switch)
        stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("highest")
        # cuDNN's two start as "TF32 unless the parent says otherwise", which cannot be set again.
        write("cuda", "all", "ieee")
        for op in ("conv", "rnn"):
            if read("cuda", op) != "ieee":
                change("cuda", op)
        # The old switch would set those two, and `torch.export` uses it.
        old = vars(type(torch.backends.cudnn))["allow_tf32"]
        stack.enter_context(mock.patch.multiple(old, getter=_is_off, setter=_is_off))
        stack.enter_context(
            mock.patch.multiple(
                torch._C, _get_cudnn_allow_tf32=_is_off, _set_cudnn_allow_tf32=_is_off
            )
        )
        yield


def _is_off(*_: object) -> bool:
    return False


@contextlib.contextmanager
def fast_paths(are_on: bool) -> Iterator[None]:
    """With them, transformer layers switch to a kernel that gives zeros at padded places."""
    enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(are_on)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(enabled)


@contextlib.contextmanager
def default_dtype(dtype: torch.dtype) -> Iterator[None]:
    previous = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(previous)


class RandomState(NamedTuple):
    python: Any
    numpy: Any
    cpu: torch.Tensor
    gpus: list[torch.Tensor]

    @classmethod
    def current(cls) -> RandomState:
        gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
        return cls(random.getstate(), np.random.get_state(), torch.get_rng_state(), gpus)

    def restore(self) -> None:
        random.setstate(self.python)
        np.random.set_state(self.numpy)
        torch.set_rng_state(self.cpu)
        torch.cuda.set_rng_state_all(self.gpus)


@contextlib.contextmanager
def preserved_random_state() -> Iterator[None]:
    state = RandomState.current()
    try:
        yield
    finally:
        state.restore()


def seed_from(text: str) -> None:
    """Seed torch, NumPy and `random`, the same way on every machine."""
    seed = zlib.crc32(text.encode())
    random.seed(seed)
    np.random.seed(seed)
    # torch.manual_seed would also queue work for every accelerator, which takes milliseconds.
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)


def may_seed() -> bool:
    """All threads share the generators, so a seed would have the others repeat their draws."""
    return _checks[-1] if _checks else is_alone()


def insist_on_seeds() -> None:
    """For a model that draws, which can be compared only from a seed."""
    _checks[-1:] = [True] if _checks else []


def reseed(text: str) -> None:
    if may_seed():
        seed_from(text)
