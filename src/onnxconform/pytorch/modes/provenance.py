"""Which inputs each tensor is computed from, and what operators do with the inputs' integers."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from onnxconform.core.sample import IntegerUses
from onnxconform.pytorch.modes.watcher import argument, operands

# These take no more than the shape, dtype or device of their other tensors.
_READ_ONLY_THE_FIRST = frozenset({"to", "type_as", "expand_as", "view_as", "reshape_as"})
_KEEP_THE_VALUES = frozenset(
    {"to", "long", "int", "clone", "contiguous", "view", "reshape", "flatten", "squeeze"}
    | {"unsqueeze", "transpose", "t", "T", "permute", "expand", "detach", "__getitem__", "unbind"}
)
_SELECT_BY_VALUE = frozenset(
    {"nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount", "nms"}
)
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


class Origin(NamedTuple):
    sources: frozenset[str] = frozenset()
    """The inputs whose values it depends on."""
    data_dependent_sizes: frozenset[int] = frozenset()
    """Those of its sizes that depend on values, as the length of `x[x > 0]` does."""
    copy_of: str | None = None
    """The input whose values it holds, perhaps rearranged or cast."""


_CONSTANT = Origin()


class Provenance:
    def __init__(self) -> None:
        self._known: dict[int, tuple[weakref.ref[torch.Tensor], Origin]] = {}

    def add_input(self, name: str, tensor: torch.Tensor) -> None:
        self._set(tensor, Origin(frozenset([name]), copy_of=name))

    def of(self, tensor: torch.Tensor) -> Origin:
        """A view also has what was written into its base since it was taken."""
        own = self._get(tensor)
        if (base := tensor._base) is None or (written := self._get(base).sources) <= own.sources:
            return own
        return Origin(own.sources | written, own.data_dependent_sizes)

    def is_constant(self, tensor: torch.Tensor) -> bool:
        """Whether not even its shape is known to come from an input."""
        return self.of(tensor) is _CONSTANT

    def sources_of(self, tensors: Sequence[torch.Tensor]) -> frozenset[str]:
        return frozenset().union(*(self.of(tensor).sources for tensor in tensors))

    def follow(
        self, name: str, args: Sequence[Any], read: Sequence[torch.Tensor], result: Any
    ) -> bool:
        """Take in one call of an operator. Returns whether values decided the result's shape."""
        written = [args[0]] if name == "__setitem__" else operands([result])
        origins = list(map(self.of, read))
        if not written or not any(origin is not _CONSTANT for origin in origins):
            return False
        valued = origins[:1] if name in _READ_ONLY_THE_FIRST else origins
        if name.endswith("_like") or (name.startswith("new_") and name != "new_tensor"):
            valued = origins[1:]
        sources = frozenset().union(*(origin.sources for origin in valued))
        selected = self._selected_count(name, args, written[0]) if sources else None
        varying = {size for origin in origins for size in origin.data_dependent_sizes}
        is_copy = name in _KEEP_THE_VALUES and len(valued) == 1
        for tensor in written:
            if any(tensor is given for given in read):
                sizes = self._get(tensor).data_dependent_sizes
                if (base := tensor._base) is not None and sources - self._get(base).sources:
                    self._set(base, Origin(self._get(base).sources | sources))
            else:
                sizes = _sizes_from(varying, read, tensor) if varying else frozenset()
                sizes |= frozenset() if selected is None else {selected}
            has_values = bool(sizes or tensor.numel())
            copy_of = origins[0].copy_of if is_copy else None
            self._set(tensor, Origin(sources if has_values else frozenset(), sizes, copy_of))
        return selected is not None

    def _selected_count(self, name: str, args: Sequence[Any], result: torch.Tensor) -> int | None:
        if name in _SELECT_BY_VALUE or (name == "where" and len(args) == 1):
            return len(result) if result.ndim else None
        if name == "__getitem__" and not result.is_meta:
            masks = (x for x in operands(args[1:]) if x.dtype == torch.bool and self.of(x).sources)
            return next((int(mask.sum()) for mask in masks), None)
        return None

    def _get(self, tensor: torch.Tensor) -> Origin:
        reference, origin = self._known.get(id(tensor), (None, _CONSTANT))
        return origin if reference is not None and reference() is tensor else _CONSTANT

    def _set(self, tensor: torch.Tensor, origin: Origin) -> None:
        self._known[id(tensor)] = weakref.ref(tensor), origin


def _sizes_from(
    varying: set[int], read: Sequence[torch.Tensor], result: torch.Tensor
) -> frozenset[int]:
    """Those that it keeps, and new ones, which `cat` or `flatten` may have made of them."""
    given = {size for tensor in read for size in tensor.shape} | {1}
    if not varying.isdisjoint(result.shape):
        return frozenset(varying.intersection(result.shape))
    return frozenset(set(result.shape) - given)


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
