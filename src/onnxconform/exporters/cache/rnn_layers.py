"""Working out the shapes of a recurrent layer once in an export.

The graph keeps an RNN as one operator. To learn the shapes of its results, torch runs each step of
each layer and direction on fake tensors, in up to four phases, and compiles a loop for each.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Hashable, Iterator
from typing import Any
from unittest import mock

import torch
from torch._subclasses import FakeTensor
from torch.utils import _pytree as pytree

_USERS = ("torch._decomp.decompositions", "torch.export._patches")


def remembering_layers() -> Iterator[contextlib.AbstractContextManager[Any]]:
    """Patches for one export. Its first layer of each form runs, and so leaves its guards."""
    seen: dict[Hashable, tuple[Any, list[Any]]] = {}

    def layer(real: Any, x: Any, state: Any, weights: Any, *args: Any, **kwargs: Any) -> Any:
        from torch.fx.experimental.proxy_tensor import get_proxy_mode

        tensors = pytree.tree_leaves((x, state, weights))
        is_traced = get_proxy_mode() is not None
        if is_traced or any(type(each) is not FakeTensor for each in tensors):
            return real(x, state, weights, *args, **kwargs)
        # Neither the direction nor the input's width bears on the results.
        forms = [_form(each) for each in pytree.tree_leaves(state)]
        needs_grad = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
        modes = x.fake_mode, needs_grad, torch.is_autocast_enabled(x.device.type)
        key = (getattr(real, "func", real), *modes, _form(x)[:-1], *forms)
        shapes = x.fake_mode.shape_env
        if key not in seen:
            before = len(_unknown_sizes(shapes))
            results = real(x, state, weights, *args, **kwargs)
            seen[key] = results, _unknown_sizes(shapes)[before:]
            return results
        results, ranges = seen[key]
        # A loop leaves a symbol behind. Without it, later sizes would get other names.
        for bounds in ranges:
            with shapes.ignore_fresh_unbacked_symbols():
                shapes.var_to_range[shapes.create_unbacked_symint().node.expr] = bounds
        return pytree.tree_map(torch.clone, results)

    def helper(real: Callable[..., Any], *args: Any) -> Any:
        return real(*args[:-1], functools.partial(layer, args[-1]))

    for module in filter(None, map(sys.modules.get, _USERS)):
        if real := getattr(module, "_rnn_helper", None):
            yield mock.patch.object(module, "_rnn_helper", functools.partial(helper, real))


def _unknown_sizes(shapes: Any) -> list[Any]:
    """The range of each size that depends on data, from the oldest."""
    known = shapes.var_to_range if shapes else {}
    return [bounds for symbol, bounds in known.items() if shapes.is_unbacked_symint(symbol)]


def _form(tensor: torch.Tensor) -> tuple[Hashable, ...]:
    return tensor.dtype, tensor.device, *map(str, tensor.shape)
