"""Small models that both exporters get right, for timing."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

_FUNCTIONS: list[Callable[[Tensor], Tensor]] = [
    torch.abs,
    torch.cos,
    torch.erf,
    torch.exp,
    torch.floor,
    torch.neg,
    lambda x: x * 2 + 1,
    lambda x: x / (x.abs() + 1),
    lambda x: x.clamp(-0.5, 0.5),
    lambda x: torch.where(x > 0, x, x * x),
    lambda x: x.sum(1),
    lambda x: x.mean((2, 3), keepdim=True),
    lambda x: x.amax(-1),
    lambda x: x.argmax(1),
    lambda x: x.std(2),
    lambda x: x.cumsum(3),
    lambda x: x.topk(2).values,
    lambda x: x.permute(0, 2, 3, 1),
    lambda x: x.reshape(8, -1),
    lambda x: x[:, 1:3, ::2],
    lambda x: torch.cat((x, x * 2), 1),
    lambda x: torch.stack((x, -x)),
    lambda x: x.flip(2),
    lambda x: x.tril(),
    lambda x: x @ x.transpose(2, 3),
    lambda x: torch.einsum("bchw,bcvw->bhv", x, x),
]
_MODULES: list[Callable[[], nn.Module]] = [
    nn.ELU,
    nn.Flatten,
    nn.GELU,
    nn.Hardswish,
    nn.LeakyReLU,
    nn.PReLU,
    nn.ReLU,
    nn.SiLU,
    nn.Sigmoid,
    nn.Softplus,
    lambda: nn.Softmax(1),
    lambda: nn.LogSoftmax(-1),
    lambda: nn.Linear(6, 3),
    lambda: nn.Conv2d(4, 3, 3, padding=1),
    lambda: nn.ConvTranspose2d(4, 2, 2, stride=2),
    lambda: nn.MaxPool2d(2),
    lambda: nn.AvgPool2d(3),
    lambda: nn.AdaptiveAvgPool2d(1),
    lambda: nn.BatchNorm2d(4),
    lambda: nn.LayerNorm(6),
    lambda: nn.GroupNorm(2, 4),
    lambda: nn.Upsample(scale_factor=2),
    lambda: nn.PixelShuffle(2),
    lambda: nn.ReflectionPad2d(1),
    lambda: nn.Sequential(nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)),
    lambda: nn.Sequential(nn.Linear(6, 8), nn.GELU(), nn.Linear(8, 6), nn.LayerNorm(6)),
]


class _Function(nn.Module):
    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x)


def small_models() -> Iterator[tuple[nn.Module, Tensor]]:
    torch.manual_seed(0)
    for model in (*map(_Function, _FUNCTIONS), *(build() for build in _MODULES)):
        yield model.eval(), torch.randn(2, 4, 6, 6)
