"""The quadratic pass of EM routing, over tiles of children. With `E_ij = V_ij - centre_j`:

    r_ij = a_i softmax_j(bias_j - sum_d precision_jd E_ijd^2 / 2)
    out_j = sum_i r_ij (E_ij, E_ij^2, 1)

Images lie along the last axis, where elementwise work vectorises.
"""

import torch
from torch import Tensor

from capsbench.kernels.tiles import child_tiles, couplings, log_normaliser


def forward(inputs: list[Tensor], zero_logit: bool, bf16: bool) -> tuple[Tensor, Tensor]:
    """Gives the sums [B, J, 2D + 1] and the log of each child's softmax normaliser [B, I]."""
    tiles, weight = child_tiles(inputs[0], inputs[1]), inputs[1]
    u, a = inputs[0].permute(1, 2, 0).contiguous(), inputs[3].T.contiguous()  # [I, K, B], [I, B]
    centre, precision, bias = _unpack(inputs[2], weight)
    first, second, mass = map(torch.zeros_like, (centre, precision, bias))
    normaliser = torch.empty_like(a)
    for tile in tiles:
        error = _errors(u[tile], weight[tile], centre)  # [i, J, D, B]
        squared = error.square()
        logits = bias - (squared * precision).sum(2, keepdim=True) / 2  # [i, J, 1, B]
        normaliser[tile, None, None] = log_normaliser(logits, 1, zero_logit)
        r = couplings(logits, normaliser[tile, None, None]) * a[tile, None, None]
        first += error.mul_(r).sum(0)
        second += squared.mul_(r).sum(0)
        mass += r.sum(0)
    return _pack(first, second, mass), normaliser.T.contiguous()


def backward(inputs: list[Tensor], normaliser: Tensor, grad: Tensor, bf16: bool, detach: bool) -> list[Tensor]:
    tiles, weight = child_tiles(inputs[0], inputs[1]), inputs[1]
    u, a = inputs[0].permute(1, 2, 0).contiguous(), inputs[3].T.contiguous()
    normaliser = normaliser.T.contiguous()
    centre, precision, bias = _unpack(inputs[2], weight)
    g_first, g_second, g_mass = _unpack(grad, weight)
    d_u, d_weight, d_a = map(torch.empty_like, (u, weight, a))
    d_centre, d_precision, d_bias = map(torch.zeros_like, (centre, precision, bias))
    for tile in tiles:
        error = _errors(u[tile], weight[tile], centre)
        squared = error.square()
        logits = bias - (squared * precision).sum(2, keepdim=True) / 2
        c = couplings(logits, normaliser[tile, None, None])
        d_r = g_mass + (error * g_first).addcmul_(squared, g_second).sum(2, keepdim=True)
        d_a[tile, None, None] = (c * d_r).sum(1, keepdim=True)
        r = c * a[tile, None, None]
        d_logits = torch.zeros_like(r) if detach else r * (d_r - d_a[tile, None, None])
        slope = (2 * r * g_second).addcmul_(d_logits, precision, value=-1)
        d_error = slope.mul_(error).addcmul_(r, g_first)
        d_centre -= d_error.sum(0)
        d_precision -= squared.mul_(d_logits).sum(0) / 2
        d_bias += d_logits.sum(0)
        torch.bmm(weight[tile].flatten(2), d_error.flatten(1, 2), out=d_u[tile])
        torch.bmm(u[tile], d_error.flatten(1, 2).mT, out=d_weight[tile].flatten(2))
    return [d_u.permute(2, 0, 1).contiguous(), d_weight, _pack(d_centre, d_precision, d_bias), d_a.T.contiguous()]


def _errors(u: Tensor, weight: Tensor, centre: Tensor) -> Tensor:
    return torch.bmm(weight.flatten(2).mT, u).view(len(u), *centre.shape).sub_(centre)


def _unpack(packed: Tensor, weight: Tensor) -> list[Tensor]:
    """[B, J, 2D + 1] as [J, D, B], [J, D, B] and [J, 1, B]."""
    return [part.permute(1, 2, 0).contiguous() for part in packed.split(weight.shape[3], dim=2)]


def _pack(*parts: Tensor) -> Tensor:
    return torch.cat(parts, dim=1).permute(2, 0, 1).contiguous()
