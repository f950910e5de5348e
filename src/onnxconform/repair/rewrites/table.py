"""The rewrite of each function of torch's, by its `__name__`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from onnxconform.repair.rewrites import elementwise, indexing, layers, reductions


def swapped(function: Callable[[Any, Any], Any], right: Any, left: Any) -> Any:
    return function(left, right)


def in_place(rewrite: Callable[..., Any], input: Tensor, *args: Any, **kwargs: Any) -> Any:
    result = rewrite(input, *args, **kwargs)
    return result if result is NotImplemented else input.copy_(result.to(input.dtype))


_BY_NAMES: dict[str, Callable[..., Any]] = {
    "add": elementwise.add,
    "addcmul": elementwise.addcmul,
    "atan2 arctan2": elementwise.atan2,
    "bitwise_left_shift __lshift__": elementwise.left_shift,
    "bitwise_right_shift __rshift__": elementwise.right_shift,
    "copysign": elementwise.copysign,
    "div divide": elementwise.div,
    "expm1 special_expm1": elementwise.expm1,
    "fake_quantize_per_channel_affine": elementwise.fake_quantize_per_channel,
    "fake_quantize_per_tensor_affine": elementwise.fake_quantize,
    "floor_divide __floordiv__": elementwise.floor_divide,
    "__rfloordiv__": partial(swapped, elementwise.floor_divide),
    "fmax": elementwise.fmax,
    "fmin": elementwise.fmin,
    "hardshrink": elementwise.hardshrink,
    "log1p special_log1p": elementwise.log1p,
    "log_sigmoid": elementwise.log_sigmoid,
    "logaddexp": elementwise.logaddexp,
    "logit special_logit": elementwise.logit,
    "quantize_per_tensor quantize_per_tensor.default": elementwise.quantize,
    "quantize_per_tensor.tensor": elementwise.quantize,
    "remainder": elementwise.remainder,
    "round floor ceil": elementwise.rounded,
    "sign": elementwise.sign,
    "signbit": elementwise.signbit,
    "softplus": elementwise.softplus,
    "softshrink": elementwise.softshrink,
    "square": elementwise.square,
    "trunc": elementwise.trunc,
    "xlogy special_xlogy": elementwise.xlogy,
    "__getitem__": indexing.getitem,
    "__setitem__": indexing.setitem,
    "copy_": indexing.copy_into,
    "diag": indexing.diag,
    "diag_embed": indexing.diag_embed,
    "diagonal": indexing.diagonal,
    "index_add": indexing.index_add,
    "index_put": indexing.index_put,
    "one_hot": indexing.one_hot,
    "roll": indexing.roll,
    "scatter_reduce": indexing.scatter_reduce,
    "take": indexing.take,
    "_pad_packed_sequence": layers.pad_packed,
    "binary_cross_entropy_with_logits": layers.binary_cross_entropy_with_logits,
    "cross_entropy": layers.cross_entropy,
    "layer_norm": layers.layer_norm,
    "rms_norm": layers.rms_norm,
    "scaled_dot_product_attention": layers.attention,
    "all": reductions.all_of,
    "any": reductions.any_of,
    "baddbmm": reductions.baddbmm,
    "cdist": reductions.cdist,
    "cosine_similarity": reductions.cosine_similarity,
    "cumprod": reductions.cumprod,
    "cumsum": reductions.cumsum,
    "einsum": reductions.einsum,
    "inverse linalg_inv": reductions.inverse,
    "kthvalue": reductions.kthvalue,
    "linalg_vector_norm": reductions.vector_norm,
    "logcumsumexp": reductions.logcumsumexp,
    "median": reductions.median,
    "pairwise_distance": reductions.pairwise_distance,
    "renorm": reductions.renorm,
    "sort": reductions.sort,
    "var": reductions.var,
}
REWRITES = {name: rewrite for names, rewrite in _BY_NAMES.items() for name in names.split()}
for _name in ("log_softmax", "mean", "softmax"):
    REWRITES[_name] = partial(reductions.cast_first, _name)
for _name in ("conv2d", "conv3d", "conv_transpose2d", "conv_transpose3d"):
    REWRITES[_name] = partial(layers.convolution, _name)
for _rank in (1, 2, 3):
    REWRITES[f"adaptive_avg_pool{_rank}d"] = partial(layers.adaptive_pool, "avg", _rank)
    REWRITES[f"adaptive_max_pool{_rank}d"] = partial(layers.adaptive_pool, "max", _rank)
    REWRITES[f"avg_pool{_rank}d"] = partial(layers.avg_pool, _rank)
    REWRITES[f"max_pool{_rank}d"] = partial(layers.pool, "max", _rank)
IN_PLACE = {f"{name}_": name for name in REWRITES if hasattr(Tensor, f"{name}_")}
IN_PLACE |= {"__ilshift__": "__lshift__", "__irshift__": "__rshift__"}
REWRITES |= {own: partial(in_place, REWRITES[name]) for own, name in IN_PLACE.items()}
