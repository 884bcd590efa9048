"""Losses, each summed within an image and averaged over the batch.

`labels` is [B], or [B, objects] for images that hold several classes, or one-hot rows [B, J].
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

LEVEL_WEIGHT = 1e-3


class Loss:
    """The base class of classification losses. A subclass writes `__call__(self, presence, labels)`.

    It is given `presence` [B, J], `labels` [B, objects], and as keywords this step's values of `schedule`.
    """

    takes = ()  # no setting
    __call__: Callable[..., Tensor]

    def schedule(self, progress: Tensor) -> dict[str, Tensor]:
        """Values that change during training: from the share that is done before each step, [steps], to [steps]."""
        return {}


def margin_loss(presence: Tensor, labels: Tensor) -> Tensor:
    """Of Sabour et al. 2017. `presence` is [B, J], and `labels` are class numbers or one-hot rows."""
    target = _targets(presence, labels)
    missed, imagined = F.relu(0.9 - presence).square(), F.relu(presence - 0.1).square()
    return (target * missed + 0.5 * (1 - target) * imagined).sum(1).mean()


def spread_loss(presence: Tensor, labels: Tensor, margin: float | Tensor) -> Tensor:
    """Of Hinton et al. 2018: by how much each wrong class comes within `margin` of the true one, squared."""
    true = presence.gather(1, _indices(presence, labels))  # [B, objects]
    shortfall = F.relu(margin - (true[:, :, None] - presence[:, None])).square().sum(1)
    return ((1 - _targets(presence, labels)) * shortfall).sum(1).mean()


def cross_entropy(presence: Tensor, labels: Tensor) -> Tensor:
    """Of the presences as shares of their sum."""
    log_shares = presence.clamp(min=torch.finfo(presence.dtype).tiny).log().log_softmax(1)
    return -log_shares.gather(1, _indices(presence, labels)).sum(1).mean()


def softmax_loss(presence: Tensor, labels: Tensor) -> Tensor:
    """Cross-entropy of the softmax of the presences' logits.

    A softmax leaves their common level free, and Adam would drift it until presence saturates. A slight term holds it.
    """
    logits = logit(presence)
    true = logits.log_softmax(1).gather(1, _indices(presence, labels)).sum(1)
    return (LEVEL_WEIGHT * logits.logsumexp(1).square() - true).mean()


def logit(presence: Tensor) -> Tensor:
    """Finite at 0 and 1, and not clamped: a network whose presence starts under a clamp never learns."""
    p = presence.to(torch.promote_types(presence.dtype, torch.float32))
    return (p + 1e-30).log() - ((1 - p).abs() + 1e-7).log()


def reconstruction_loss(reconstruction: Tensor, images: Tensor) -> Tensor:
    return (reconstruction - images).square().sum() / len(images)


def _targets(presence: Tensor, labels: Tensor) -> Tensor:
    if labels.shape == presence.shape:
        return labels.to(presence.dtype)
    return torch.zeros_like(presence).scatter(1, _indices(presence, labels), 1.0)


def _indices(presence: Tensor, labels: Tensor) -> Tensor:
    """[B, objects]."""
    return (labels.nonzero()[:, 1] if labels.shape == presence.shape else labels.long()).reshape(len(presence), -1)
