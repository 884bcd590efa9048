"""The primary convolution by Winograd's minimal filtering, for a CPU."""

import math
from collections.abc import Sequence
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

POINTS = (0, 1, -1, 0.5, -0.5, 2, -2)  # with infinity, where the polynomials are evaluated


def winograd_conv(x: Tensor, weight: Tensor) -> Tensor:
    """It needs 4 to 6 times fewer products than the direct form, all of them in large matmuls."""
    batch, channels, height, width = x.shape
    y_in, y_filter, y_out = transforms(height, x.dtype)
    x_in, x_filter, x_out = transforms(width, x.dtype)
    (py, ty), (px, tx) = y_in.shape[:2], x_in.shape[:2]  # products a tile, and tiles, along each axis

    rows = x.permute(0, 2, 3, 1).reshape(-1, width, channels)
    rows = torch.bmm(x_in.flatten(0, 1).expand(len(rows), -1, -1), rows)  # [B H, px tx, C]
    columns = rows.view(batch, height, px, -1).permute(2, 1, 0, 3).reshape(px, height, -1)
    tiles = torch.bmm(y_in.flatten(0, 1).expand(px, -1, -1), columns)  # [px, py ty, B tx C]

    filters = torch.kron(x_filter, y_filter) @ weight.permute(3, 2, 0, 1).reshape(81, -1)  # [px py, O C]
    products = torch.bmm(tiles.view(px * py, -1, channels), filters.view(px * py, -1, channels).mT)

    out = (torch.kron(x_out, y_out) @ products.flatten(1)).view(len(x_out), len(y_out), ty, batch, tx, -1)
    out = out.permute(3, 2, 1, 4, 0, 5).reshape(batch, ty * len(y_out), tx * len(x_out), -1)
    return out[:, : (height - 7) // 2, : (width - 7) // 2].permute(0, 3, 1, 2)


@cache
@torch.inference_mode(False)  # the cached tensors may later take part in training
def transforms(size: int, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """Along one axis: for the input [P, tiles, size], the filter [P, 9] and the output [m, P].

    A tile gives m outputs from P = (m + 4) + (m + 3) products, for the even and the odd taps.
    """
    outputs = (size - 7) // 2
    m = min((3, 4), key=lambda m: -(-outputs // m) * (2 * m + 7))
    tiles = -(-outputs // m)
    data = torch.zeros(2 * m + 7, tiles, 2 * m * tiles + 8, dtype=torch.float64)
    filters = torch.zeros(2 * m + 7, 9, dtype=torch.float64)
    outs = []
    for phase, taps, products in ((0, 5, slice(m + 4)), (1, 4, slice(m + 4, None))):
        n = m + taps - 1
        of_data, filters[products, phase::2], out = minimal_filtering((*POINTS[: n - 1], math.inf), taps)
        outs.append(out)
        for tile in range(tiles):
            start = 2 * m * tile + phase
            data[products, tile, start : start + 2 * n : 2] = of_data
    return F.pad(data, (0, size - data.shape[2])).to(dtype), filters.to(dtype), torch.cat(outs).T.contiguous().to(dtype)


def minimal_filtering(points: Sequence[float], taps: int) -> tuple[Tensor, Tensor, Tensor]:
    """Matrices (data, filter, out) in float64, such that `out.T @ (data @ x * filter @ w)` correlates x with w."""

    def vandermonde(powers: int) -> Tensor:
        at = torch.tensor(points, dtype=torch.float64)[:, None]
        return torch.where(at.isinf(), torch.arange(powers) == powers - 1, at ** torch.arange(powers))

    return vandermonde(len(points)).inverse().T, vandermonde(taps), vandermonde(len(points) - taps + 1)
