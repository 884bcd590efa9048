"""Losses, each summed within an image and averaged over the batch.

`labels` is [B], or [B, objects] for images that hold several classes.
"""

import torch
import torch.nn.functional as F
from torch import Tensor


def margin_loss(presence: Tensor, labels: Tensor) -> Tensor:
    target = _targets(presence, labels)
    missed, imagined = F.relu(0.9 - presence).square(), F.relu(presence - 0.1).square()
    return (target * missed + 0.5 * (1 - target) * imagined).sum(1).mean()


def spread_loss(presence: Tensor, labels: Tensor, margin: float | Tensor) -> Tensor:
    true = presence.gather(1, labels.reshape(len(presence), -1))  # [B, objects]
    shortfall = F.relu(margin - (true[:, :, None] - presence[:, None])).square().sum(1)
    return ((1 - _targets(presence, labels)) * shortfall).sum(1).mean()


def reconstruction_loss(reconstruction: Tensor, images: Tensor) -> Tensor:
    return (reconstruction - images).square().sum() / len(images)


def _targets(presence: Tensor, labels: Tensor) -> Tensor:
    return torch.zeros_like(presence).scatter(1, labels.reshape(len(presence), -1), 1.0)
