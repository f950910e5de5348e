"""The operators that a case uses, each with its dtypes."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

Operators = Mapping[str, Sequence[str]]
"""PyTorch's are named as `aten.where`, and ONNX's as `Where` or `com.microsoft::Gelu`.

One of PyTorch's has no dtypes if the model reaches it only through another's decomposition, and
one of ONNX's if the exporter's optimizer has removed it.
"""
_OF_TORCH = re.compile(r"(?:torch\.ops\.)?(aten|prims|quantized)(?:\.|::)(\w+)(?:\.\w+)?")


def is_torch_operator(name: str) -> bool:
    return "." in name and "::" not in name


def torch_operator(namespace: str, name: str) -> str:
    """Exporters translate `add_` as `add`, so the two count as one."""
    is_in_place = name.endswith("_") and not name.endswith("__")
    return f"{namespace}.{name[:-1] if is_in_place else name}"


def operator_named(written: str) -> str:
    """Also for `aten::where` and `aten.where.self`, as error messages have them."""
    parts = _OF_TORCH.fullmatch(written)
    return torch_operator(*parts.groups()) if parts else written


def torch_operators_in(text: str) -> list[str]:
    return [torch_operator(*parts) for parts in _OF_TORCH.findall(text)]


def merged(parts: Iterable[Operators]) -> Operators:
    dtypes: defaultdict[str, set[str]] = defaultdict(set)
    for operators in parts:
        for name, own in operators.items():
            dtypes[name].update(own)
    return {name: sorted(dtypes[name]) for name in sorted(dtypes)}
