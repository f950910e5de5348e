"""What an operator does with the integers that come from a model's inputs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch

from onnxconform.core.observation import IntegerUses
from onnxconform.pytorch.provenance import Provenance
from onnxconform.pytorch.watching import argument, operands

_EMBEDDINGS = frozenset({"embedding", "embedding_bag"})
_ACCUMULATING = frozenset({"index_add", "index_reduce", "scatter_add", "scatter_reduce"})
_INDEXING = (
    _EMBEDDINGS
    | _ACCUMULATING
    | {"getitem", "setitem", "gather", "scatter", "take", "take_along_dim", "one_hot", "put"}
    | {"index_select", "index_put", "index_copy", "index_fill", "repeat_interleave", "bincount"}
)
_DIVIDING = frozenset(
    {"div", "floordiv", "floor_divide", "mod", "remainder", "fmod", "rshift", "irshift"}
    | {"bitwise_right_shift"}
)


def note_uses(
    name: str,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    provenance: Provenance,
    uses: defaultdict[str, IntegerUses],
) -> None:
    name = name.strip("_")
    if name in _DIVIDING:
        for source in provenance.sources_of(operands(args[:1])):
            uses[source].is_divided = True
        for source in provenance.sources_of(operands(args[1:2] if "shift" not in name else ())):
            uses[source].is_divisor = True
    if name not in _INDEXING:
        return
    takes_indices_first = name in (*_EMBEDDINGS, "one_hot", "bincount")
    given = operands([*args[0 if takes_indices_first else 1 :], *kwargs.values()])
    indices = [x for x in given if x.dtype in (torch.int64, torch.int32)]
    accumulates = name in _ACCUMULATING or any(map(kwargs.get, ("reduce", "accumulate")))
    for source in provenance.sources_of(indices):
        uses[source].is_index = True
        uses[source].names_groups |= accumulates
    table = _table(name, args, kwargs)
    is_fixed = table is not None and (name in _EMBEDDINGS or provenance.is_constant(table))
    if table is not None and is_fixed and indices and (ids := provenance.of(indices[0]).copy_of):
        uses[ids].rows_of_table = min(len(table), uses[ids].rows_of_table or len(table))


def _table(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> torch.Tensor | None:
    """The tensor whose rows the operator looks up."""
    if name in _EMBEDDINGS:
        weight: torch.Tensor = argument(args, kwargs, 1, "weight")
        return weight
    return args[0] if name == "getitem" and torch.is_tensor(args[1]) and args[0].ndim else None
