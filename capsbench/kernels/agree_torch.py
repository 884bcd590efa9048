"""The agreement pass, `out_j = sum_i softmax_j(V_ij . q_j) V_ij`, as matmuls over tiles of children.

`V_ij . q_j = u_i . (W_ij q_j)` and `sum_i c_ij V_ij = (c_j u) W_j`, so no vote is ever formed.
Images lie along the last axis, where elementwise work vectorises.
"""

import torch
from torch import Tensor

from capsbench.kernels.tiles import child_tiles, couplings, log_normaliser


def forward(inputs: list[Tensor], zero_logit: bool, bf16: bool) -> tuple[Tensor, Tensor]:
    """Gives the sum [B, J, D] and the log of each child's softmax normaliser [B, I]."""
    u, weight, q = inputs
    tiles = child_tiles(u, weight)
    u, (q, mass) = _images_last(u), _images_last(q).tensor_split([weight.shape[3]], 1)  # [I, K, B], [J, D, B]
    out, mass, normaliser = q.new_zeros(q.shape), torch.zeros_like(mass), u.new_empty(len(u), u.shape[2])
    for tile in tiles:
        w = weight[tile].flatten(0, 1).transpose(0, 1)  # [J, iK, D]
        logits = _project(w, q, u[tile]).mul_(u[tile]).sum(2)  # [J, i, B]
        normaliser[tile] = log_normaliser(logits, 0, zero_logit)[0]
        c = couplings(logits, normaliser[tile])
        out.baddbmm_(w.mT, (c[:, :, None] * u[tile]).flatten(1, 2))
        mass += c.sum(1, keepdim=True)
    return torch.cat([out, mass], dim=1).permute(2, 0, 1).contiguous(), normaliser.T.contiguous()


def backward(inputs: list[Tensor], normaliser: Tensor, grad: Tensor, bf16: bool, detach: bool) -> list[Tensor]:
    """The votes' gradient is `c_ij g_j + L_ij q_j`.

    There `A_ij = V_ij . g_j`, plus the mass's gradient, and `L_ij = c_ij (A_ij - sum_j c_ij A_ij)`.
    """
    u, weight, q = inputs
    tiles = child_tiles(u, weight)
    u, normaliser = _images_last(u), normaliser.T.contiguous()
    (q, unread), (g, g_mass) = (_images_last(x).tensor_split([weight.shape[3]], 1) for x in (q, grad))
    d_u, d_weight, d_q = torch.empty_like(u), torch.empty_like(weight), q.new_zeros(q.shape)
    for tile in tiles:
        w = weight[tile].flatten(0, 1).transpose(0, 1)
        w_q, w_g = _project(w, q, u[tile]), _project(w, g, u[tile])  # [J, i, K, B]
        c = couplings((w_q * u[tile]).sum(2, keepdim=True), normaliser[tile, None])  # [J, i, 1, B]
        gain = c * ((w_g * u[tile]).sum(2, keepdim=True) + g_mass.sum(1)[:, None, None])
        d_logits = torch.zeros_like(c) if detach else gain - c * gain.sum(0)
        d_u[tile] = w_g.mul_(c).addcmul_(w_q, d_logits).sum(0)
        c_u, l_u = (c * u[tile]).flatten(1, 2), (d_logits * u[tile]).flatten(1, 2)  # [J, iK, B]
        d_weight[tile].flatten(0, 1).copy_(torch.bmm(c_u, g.mT).baddbmm_(l_u, q.mT).transpose(0, 1))
        d_q.baddbmm_(w.mT, l_u)
    d_q = torch.cat([d_q, torch.zeros_like(unread)], dim=1)
    return [d_u.permute(2, 0, 1).contiguous(), d_weight, d_q.permute(2, 0, 1).contiguous()]


def _images_last(tensor: Tensor) -> Tensor:
    return tensor.permute(1, 2, 0).contiguous()


def _project(w: Tensor, q: Tensor, u: Tensor) -> Tensor:
    return torch.bmm(w, q).view(len(w), *u.shape)
