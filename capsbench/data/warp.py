"""Affine transforms of images."""

import torch
import torch.nn.functional as F
from torch import Tensor


def rotation(degrees: Tensor) -> Tensor:
    """[N] to [N, 2, 2]."""
    cos, sin = degrees.deg2rad().cos(), degrees.deg2rad().sin()
    return torch.stack([cos, -sin, sin, cos], dim=1).view(-1, 2, 2)


def warp(images: Tensor, matrix: Tensor, shift: Tensor, size: tuple[int, int]) -> Tensor:
    """Move the point p of uint8 [N, H, W, C], as (x, y) in pixels from the centre, to `matrix p + shift`."""
    source = (pixel_centres(*size) - shift[:, None]) @ matrix.inverse().mT  # [N, pixels, 2]
    grid = (2 * source / torch.tensor([images.shape[2], images.shape[1]])).unflatten(1, size)
    moved = F.grid_sample(images.permute(0, 3, 1, 2).float(), grid, align_corners=False)
    return moved.round().byte().permute(0, 2, 3, 1)


def pixel_centres(height: int, width: int) -> Tensor:
    """[pixels, 2], as (x, y) from the centre."""
    rows = torch.arange(height) - (height - 1) / 2
    columns = torch.arange(width) - (width - 1) / 2
    return torch.cartesian_prod(rows, columns).flip(1)
