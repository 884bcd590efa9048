"""The parts of the CapsNet on either side of its router."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from capsbench.kernels import matmul
from capsbench.kernels.backends import is_native
from capsbench.kernels.conv import primary_conv
from capsbench.kernels.fusions import squash, tuned
from capsbench.settings.definition import DECODER_WIDTHS, POSE_DIM

IN_DIM, OUT_DIM = 8, POSE_DIM


class Standardise(nn.Module):
    """Pixels in [0, 1] as the encoder sees them. The statistics are saved with the weights."""

    mean: Tensor
    std: Tensor

    def __init__(self, channels: int, mode: str) -> None:
        super().__init__()
        self.mode = mode
        self.register_buffer("mean", torch.zeros(channels, 1, 1))
        self.register_buffer("std", torch.ones(channels, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        if self.mode == "image":
            std, mean = torch.std_mean(images, dim=(1, 2, 3), correction=0, keepdim=True)
            return (images - mean) / std.clamp(min=math.prod(images.shape[1:]) ** -0.5)
        return (images - self.mean) / self.std if self.mode == "dataset" else images


class PrimaryConv(nn.Conv2d):
    """The convolution above a backbone. It gives maps [B, H, W, channels]."""

    def __init__(
        self, channels: int, types: int, kernel: int, padding: int, divisor: float, tuned: bool, stride: int = 2
    ) -> None:
        super().__init__(channels, types * IN_DIM, kernel, stride)
        self.border, self.divisor, self.tuned = padding, divisor, tuned
        self.fast = tuned and (kernel, stride) == (9, 2)

    def above(self, backbone: nn.Module, images: Tensor) -> Tensor:
        """`self(backbone(images))`. The fast form takes a backbone of one convolution and its ReLU in passing."""
        if self.tuned and (images.is_cuda or is_native(images)):
            images = channels_last(images)
        layers: list[Any] = list(backbone) if isinstance(backbone, nn.Sequential) else []
        if not self.fast or list(map(type, layers)) != [nn.Conv2d, nn.ReLU] or is_hooked(backbone, self):
            return self(backbone(images))
        stem = layers[0]
        if stem.bias is not None and _is_plain_9x9(stem):
            return self(images, stem.bias, stem.weight)
        if stem.bias is not None and images.is_cuda:
            return self(stem._conv_forward(images, stem.weight, None), stem.bias)
        return self(stem(images).relu_())

    def forward(self, features: Tensor, *stem: Tensor) -> Tensor:
        """`stem` is the bias, and perhaps the weight, that the features still lack: see `primary_conv`."""
        if self.fast:
            maps = primary_conv(features, self.weight, self.border, *stem)
        else:
            maps = F.conv2d(
                F.pad(features, (self.border,) * 4) if self.border else features, self.weight, None, self.stride
            )
        assert self.bias is not None
        return torch.add(self.bias, maps.permute(0, 2, 3, 1), alpha=1 / self.divisor)


class PrimaryCapsules(PrimaryConv):
    """The same, read as capsules [B, H W types, 8]: each is 8 channels of one position."""

    def forward(self, features: Tensor, *stem: Tensor) -> Tensor:
        s = super().forward(features, *stem)
        with tuned(self.tuned):
            return squash(s.flatten(1).unflatten(1, (-1, IN_DIM)))


class TunedLinear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        if matmul.gains(x, self.weight):
            return matmul.rows_times(x, self.weight.T) + self.bias
        return super().forward(x)


class Decoder(nn.Module):
    def __init__(self, classes: int, image: tuple[int, int, int], masked: bool, tuned: bool = False) -> None:
        super().__init__()
        linear, (first, second) = TunedLinear if tuned else nn.Linear, DECODER_WIDTHS
        self.image, self.masked = image, masked
        self.layers = nn.Sequential(
            linear(classes * OUT_DIM, first),
            nn.ReLU(),
            linear(first, second),
            nn.ReLU(),
            linear(second, math.prod(image)),
        )

    def forward(self, pose: Tensor, labels: Tensor) -> Tensor:
        """One image for each label: [B, J, D] and [B, objects] give [B, objects, C, H, W]."""
        poses = pose[:, None]
        if self.masked:
            poses = poses * (labels[..., None] == torch.arange(pose.shape[1], device=pose.device))[..., None]
        return self.layers(poses.flatten(2)).to(pose.dtype).sigmoid().unflatten(2, self.image)


def channels_last(images: Tensor) -> Tensor:
    """`contiguous` keeps one channel's strides, which the convolutions go by, and `vmap` refuses `channels_last`."""
    return images.movedim(1, 3).clone(memory_format=torch.contiguous_format).movedim(3, 1)


def is_hooked(*parts: nn.Module) -> bool:
    """A hook must see what its layer computes, so such a layer is neither fused with the next nor overwritten."""
    layers = (layer for part in parts for layer in part.modules())
    return torch.nn.modules.module._has_any_global_hook() or any(
        m._forward_pre_hooks or m._forward_hooks or m._backward_pre_hooks or m._backward_hooks for m in layers
    )


def _is_plain_9x9(conv: nn.Conv2d) -> bool:
    form = conv.kernel_size, conv.stride, conv.dilation, conv.padding, conv.groups
    return form == ((9, 9), (1, 1), (1, 1), (0, 0), 1)
