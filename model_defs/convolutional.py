"""Models of images, which take (batch, 3, height, width) tensors of any size."""

from __future__ import annotations

from torch import Tensor, cat, nn
from torch.nn import functional


def _normalised_conv(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


class _ResidualBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            _normalised_conv(inputs, outputs, 3, stride),
            nn.ReLU(inplace=True),
            _normalised_conv(outputs, outputs, 3),
        )
        keeps_shape = inputs == outputs and stride == 1
        self.skip = nn.Identity() if keeps_shape else _normalised_conv(inputs, outputs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.branch(x)
        y += self.skip(x)
        return y.relu_()


class ResidualCnn(nn.Module):
    """A classifier with one block that keeps its shape and one that halves the image."""

    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.features = nn.Sequential(
            _normalised_conv(3, width, 5),
            nn.ReLU(inplace=True),
            nn.MaxPool2d(3, stride=2, padding=1),
            _ResidualBlock(width, width, stride=1),
            _ResidualBlock(width, 2 * width, stride=2),
            nn.AdaptiveAvgPool2d(1),
        )
        self.classifier = nn.Linear(2 * width, classes)

    def forward(self, images: Tensor) -> Tensor:
        scores: Tensor = self.classifier(self.features(images).flatten(1))
        return scores


class UpsamplingNetwork(nn.Module):
    """Doubles the height and width of an image, by adding detail to a plain enlargement."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.fine = nn.Sequential(nn.Conv2d(3, width, 3, padding=1), nn.PReLU(width))
        self.coarse = nn.Sequential(nn.Conv2d(width, width, 3, 2, padding=1), nn.LeakyReLU(0.2))
        self.detail = nn.Sequential(nn.Conv2d(2 * width, 12, 3, padding=1), nn.PixelShuffle(2))

    def forward(self, images: Tensor) -> Tensor:
        fine = self.fine(images)
        coarse = functional.interpolate(self.coarse(fine), fine.shape[2:], mode="bilinear")
        detail: Tensor = self.detail(cat((fine, coarse), dim=1))
        return detail + functional.interpolate(images, scale_factor=2.0)
