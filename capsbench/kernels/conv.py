"""The primary convolution (9x9, stride 2), which is 95% of a CapsNet's arithmetic.

Its even and odd taps form stride-1 filters of 5 and 4 taps. All the fast forms build on that.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from capsbench.kernels.backends import is_native, needs_plain_operators
from capsbench.kernels.fusions import fold
from capsbench.kernels.guard import has_bf16
from capsbench.kernels.winograd import winograd_conv
from capsbench.kernels.winograd_native import native_winograd_conv

FEW_IMAGES = 4  # are classified before Winograd has transformed its filters


def primary_conv(
    x: Tensor, weight: Tensor, border: int = 0, bias: Tensor | None = None, stem_weight: Tensor | None = None
) -> Tensor:
    """`F.conv2d(x, weight, stride=2, padding=border)` in the form that suits the device.

    Given the `bias` of the layer before, it first takes `relu(x + bias)`. Given that layer's 9x9 `stem_weight` too,
    it first takes `relu(F.conv2d(x, stem_weight, bias))`. Each form does as much of that in passing as it can.
    """
    is_plain = needs_plain_operators() or not x.numel()
    is_plain = is_plain or (x.is_cpu and not torch.is_grad_enabled() and x.shape[0] < FEW_IMAGES)
    if stem_weight is not None and bias is not None:
        if is_native(x, weight, stem_weight) and not (is_plain or border or x.requires_grad):
            return native_winograd_conv(x, weight, (stem_weight, bias))
        if not x.is_cuda:
            return primary_conv(F.conv2d(x, stem_weight, bias).relu_(), weight, border)
        x = F.conv2d(x, stem_weight)
    if has_bf16(x.device) and not is_plain:  # older cards have no tensor cores to pay for 100 taps in place of 81
        return space_to_depth_conv(x, weight, border, bias)
    if bias is not None:
        x = F.relu(x + bias[:, None, None])
    if border:
        x = F.pad(x, (border,) * 4)
    if is_native(x, weight) and not is_plain:
        return native_winograd_conv(x, weight)
    if x.is_cpu and x.dtype.itemsize >= 4 and not is_plain:  # Winograd's rounding is too coarse in bf16
        return winograd_conv(x, weight)
    return F.conv2d(x, weight, stride=2)


def space_to_depth_conv(x: Tensor, weight: Tensor, border: int = 0, bias: Tensor | None = None) -> Tensor:
    """A 5x5 stride-1 convolution over 2x2 blocks folded into channels, which cuDNN runs faster."""
    return F.conv2d(fold(x, x.dtype, border, bias), fold(weight, x.dtype))
