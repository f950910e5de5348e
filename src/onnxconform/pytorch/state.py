"""The process-wide state that a check touches, and puts back."""

from __future__ import annotations

import contextlib
import random
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from onnxconform.core.threads import is_alone
from onnxconform.pytorch.precision import full_float32


def seed_from(text: str) -> None:
    """Seed torch, NumPy and `random`, the same way on every machine."""
    seed = zlib.crc32(text.encode())
    random.seed(seed)
    np.random.seed(seed)
    # torch.manual_seed would also queue work for every accelerator, which takes milliseconds.
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)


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


_checks: list[bool] = []
"""For each check that is running, whether it seeds the generators."""


def may_seed() -> bool:
    """All threads share the generators, so a seed would have the others repeat their draws."""
    return _checks[-1] if _checks else is_alone()


def insist_on_seeds() -> None:
    """For a model that draws, which can be compared only from a seed."""
    _checks[-1:] = [True] if _checks else []


def reseed(text: str) -> None:
    if may_seed():
        seed_from(text)


@contextlib.contextmanager
def as_for_a_check() -> Iterator[None]:
    """The same seed and precision whatever the caller's are, which are put back.

    The grad mode stays, since it decides what the caller's own export would give.
    """
    state, has_gradients = RandomState.current(), torch.is_grad_enabled()
    _checks.append(is_alone())
    try:
        with torch.inference_mode(False), torch.set_grad_enabled(has_gradients), full_float32():
            reseed("onnxconform")
            yield
    finally:
        if _checks.pop():
            state.restore()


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
