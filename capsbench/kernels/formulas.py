"""Each fused pass in PyTorch's own operators, with the votes stored: for gradients of its gradient."""

import torch
import torch.nn.functional as F
from torch import Tensor


def by_formula(kind: str, zero_logit: bool, detach: bool, u: Tensor, weight: Tensor, *rest: Tensor) -> Tensor:
    def couple(logits: Tensor) -> Tensor:  # [B, I, J] to [B, I, J, 1]
        c = F.pad(logits, (0, int(zero_logit))).softmax(2)[..., : logits.shape[2], None]
        return c.detach() if detach else c

    votes = torch.einsum("bik,ikjd->bijd", u, weight)
    if kind == "agree":
        c = couple((votes * rest[0][:, None, :, : weight.shape[3]]).sum(3))
        return (c * F.pad(votes, (0, rest[0].shape[2] - weight.shape[3]), value=1)).sum(1)
    centre, precision, bias = rest[0][:, None].split(weight.shape[3], dim=3)
    error = votes - centre
    r = couple(bias[..., 0] - (error.square() * precision).sum(3) / 2) * rest[1][..., None, None]
    return torch.cat([r * error, r * error.square(), r], dim=3).sum(1)
