"""The networks of the whole-model benchmark, in plain torch. Every convolution is 3x3."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from torch_naive_ops.training.autoencoder import IMAGE_SIDE, autoencoder

CLASSES = 100


def conv(inputs: int, outputs: int, bias: bool = True) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, padding=1, bias=bias)


def double_conv(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(conv(inputs, outputs), nn.ReLU(), conv(outputs, outputs), nn.ReLU())


def up_conv(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Upsample(scale_factor=2), conv(inputs, outputs), nn.ReLU())


def classifier_head(channels: int) -> nn.Sequential:
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, CLASSES))


class UNet(nn.Module):
    """Image to image over three scales, with each skip connection joined by `cat`."""

    def __init__(self) -> None:
        super().__init__()
        self.full = double_conv(3, 32)
        self.half_size = nn.Sequential(nn.MaxPool2d(2), double_conv(32, 64))
        self.bottom = nn.Sequential(nn.MaxPool2d(2), double_conv(64, 128), up_conv(128, 64))
        self.rise = nn.Sequential(conv(128, 64), nn.ReLU(), up_conv(64, 32))
        self.finish = nn.Sequential(conv(64, 32), nn.ReLU(), conv(32, 3))

    def forward(self, image: Tensor) -> Tensor:
        full = self.full(image)
        half = self.half_size(full)
        risen = self.rise(torch.cat([half, self.bottom(half)], dim=1))
        return self.finish(torch.cat([full, risen], dim=1))


def vgg() -> nn.Sequential:
    stages = [(3, 64), (64, 128), (128, 256)]
    features = (nn.Sequential(double_conv(*stage), nn.MaxPool2d(2)) for stage in stages)
    return nn.Sequential(*features, classifier_head(256))


class SuperResolution(nn.Module):
    """Residual blocks at the input's size, then an upsample to twice that."""

    def __init__(self, width: int = 64, depth: int = 3) -> None:
        super().__init__()
        self.head = conv(3, width)
        self.blocks = nn.ModuleList(
            nn.Sequential(conv(width, width), nn.ReLU(), conv(width, width)) for _ in range(depth)
        )
        self.tail = nn.Sequential(up_conv(width, width), conv(width, 3))

    def forward(self, image: Tensor) -> Tensor:
        features = self.head(image)
        for block in self.blocks:
            features = features + block(features)
        return self.tail(features)


def batchnorm_net() -> nn.Sequential:
    """Nothing here can be fused, so it shows whether converting ever costs time."""
    layers: list[nn.Module] = []
    for inputs, outputs in [(3, 64), (64, 128), (128, 128), (128, 256)]:
        layers += [conv(inputs, outputs, bias=False), nn.BatchNorm2d(outputs), nn.ReLU(True)]
        layers += [nn.MaxPool2d(2)] if inputs != outputs else []
    return nn.Sequential(*layers, classifier_head(256))


class FoldedUpConv(nn.Module):
    """An upsample and a 3x3 convolution as one 4x4 transposed convolution: 4/9 of the work."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.weight, self.bias = layer.get_parameter("weight"), layer.get_parameter("bias")

    def forward(self, input: Tensor) -> Tensor:
        kernel = functional.pad(self.weight.flip(2, 3).transpose(0, 1), (1, 1, 1, 1))
        kernel = kernel[:, :, 1:] + kernel[:, :, :-1]
        kernel = kernel[..., 1:] + kernel[..., :-1]
        return functional.conv_transpose2d(input, kernel, self.bias, stride=2, padding=1)


def fold_upsamples(model: nn.Sequential) -> nn.Sequential:
    layers = iter(model)
    return nn.Sequential(
        *(FoldedUpConv(next(layers)) if type(layer) is nn.Upsample else layer for layer in layers)
    )


def labels(images: Tensor) -> Tensor:
    return torch.randint(CLASSES, (len(images),), device=images.device)


def doubled(images: Tensor) -> Tensor:
    return functional.interpolate(images, scale_factor=2, mode="bilinear")


class Network(NamedTuple):
    build: Callable[[], nn.Module]
    side: int
    batches: tuple[int, ...]
    target: Callable[[Tensor], Tensor]  # Labels get cross-entropy, and images get MSE.


NETWORKS = {
    "autoencoder": Network(autoencoder, IMAGE_SIDE, (64, 512), torch.detach),
    "unet": Network(UNet, 128, (16,), torch.detach),
    "vgg": Network(vgg, 64, (128,), labels),
    "superres": Network(SuperResolution, 64, (16,), doubled),
    "batchnorm": Network(batchnorm_net, 64, (64,), labels),
}
