"""Holding float32 to all of its 23 bits: no TF32, which cuDNN uses by default, and no bfloat16.

The public switches raise once torch's own test utilities are imported, so this sets what lies
behind them.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from unittest import mock

import torch

# One that is "none" reads as its parent does, so parents are cleared first and restored last.
_SWITCHES = [
    ("generic", "all"),
    *(("cuda", op) for op in ("all", "matmul")),
    *(("mkldnn", op) for op in ("all", "matmul", "conv", "rnn")),
]


@contextlib.contextmanager
def full_float32() -> Iterator[None]:
    """torch has old switches and new ones, and cannot export while they disagree."""
    read, write = torch._C._get_fp32_precision_getter, torch._C._set_fp32_precision_setter
    with contextlib.ExitStack() as stack:

        def change(backend: str, op: str) -> None:
            stack.callback(write, backend, op, read(backend, op))
            write(backend, op, "none")

        for switch in _SWITCHES:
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
