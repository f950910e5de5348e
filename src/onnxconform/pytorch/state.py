"""The process-wide state that a check touches, and puts back."""

from __future__ import annotations

import contextlib
import random
import zlib
from collections.abc import Iterator

import numpy as np
import torch


def seed_from(text: str) -> None:
    """Seed torch, NumPy and `random`, the same way on every machine."""
    seed = zlib.crc32(text.encode())
    random.seed(seed)
    np.random.seed(seed)
    # torch.manual_seed would also queue work for every accelerator, which takes milliseconds.
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)


@contextlib.contextmanager
def preserved_random_state() -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    try:
        with torch.random.fork_rng(devices=gpus):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextlib.contextmanager
def as_for_a_check() -> Iterator[None]:
    """The same seed and grad mode whatever the caller's are, which are put back afterwards."""
    with preserved_random_state(), torch.inference_mode(False), torch.enable_grad():
        seed_from("onnxconform")
        yield


@contextlib.contextmanager
def without_fast_paths() -> Iterator[None]:
    """Transformer layers otherwise switch to a kernel that gives zeros at padded places."""
    enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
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
