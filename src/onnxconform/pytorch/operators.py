"""The ATen operators that an eager run calls."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch

from onnxconform.core.errors import describe, headline
from onnxconform.core.operators import Operators, merged, torch_operator
from onnxconform.core.sample import NamedValues
from onnxconform.pytorch.dispatch import DispatchMode
from onnxconform.pytorch.running import Copies, returned_by
from onnxconform.pytorch.watching import operands


def operators_called(copies: Copies, inputs: NamedValues, notes: list[str]) -> Operators:
    """The dispatcher sees `linear` in inference mode, and otherwise the `addmm` that it becomes."""
    whole, parts = _Recorder(), _Recorder()
    try:
        for recorder, mode in ((parts, contextlib.nullcontext()), (whole, torch.inference_mode())):
            with copies.fresh(inputs) as (model, call):
                returned_by(model, call, watchers=[mode, recorder])
    except Exception as error:
        notes.append(f"some ATen operators may not be recorded: {headline(describe(error))}")
        return merged([whole.seen, parts.seen])
    return merged([whole.seen, dict.fromkeys(parts.seen, ())])


def is_operator(name: str) -> bool:
    namespace, _, own_name = name.partition(".")
    return hasattr(getattr(torch.ops, namespace), own_name)


class _Recorder(DispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.seen: defaultdict[str, list[str]] = defaultdict(list)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "overloadpacket", func).__name__
        # The first argument of these only steers them.
        tensors = operands([result] if name in ("where", "cond") else [args, result])
        if tensors:
            dtypes = self.seen[torch_operator(func.namespace, name)]
            if (dtype := str(tensors[0].dtype).removeprefix("torch.")) not in dtypes:
                dtypes.append(dtype)
        return result
