"""Losses, each summed within an image and averaged over the batch.

`presence` is [..., J]. `labels` are class numbers [...], or [..., objects] for images that hold several classes, or
one-hot rows [..., J].
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from capsbench.errors import UserError
from capsbench.kernels.backends import needs_plain_operators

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
    """Of Sabour et al. 2017. `presence` is [..., J], and `labels` are class numbers or one-hot rows."""
    presence, labels = _as_rows(presence, labels)
    target = _targets(presence, labels)
    missed, imagined = F.relu(0.9 - presence).square(), F.relu(presence - 0.1).square()
    return (target * missed + 0.5 * (1 - target) * imagined).sum(1).mean()


def spread_loss(presence: Tensor, labels: Tensor, margin: float | Tensor) -> Tensor:
    """Of Hinton et al. 2018: by how much each wrong class comes within `margin` of the true one, squared."""
    presence, labels = _as_rows(presence, labels)
    true = presence if labels.is_floating_point() else presence.gather(1, labels)  # [B, J or objects]
    shortfall = F.relu(margin - (true[:, :, None] - presence[:, None])).square()
    shortfall = (shortfall * labels[..., None] if labels.is_floating_point() else shortfall).sum(1)
    return ((1 - _targets(presence, labels)) * shortfall).sum(1).mean()


def cross_entropy(presence: Tensor, labels: Tensor) -> Tensor:
    """Of the presences as shares of their sum."""
    presence, labels = _as_rows(presence, labels)
    log_shares = presence.clamp(min=torch.finfo(presence.dtype).tiny).log().log_softmax(1)
    return -_of_true(log_shares, labels).mean()


def softmax_loss(presence: Tensor, labels: Tensor) -> Tensor:
    """Cross-entropy of the softmax of the presences' logits.

    A softmax leaves their common level free, and Adam would drift it until presence saturates. A slight term holds it.
    """
    presence, labels = _as_rows(presence, labels)
    logits = logit(presence)
    true = _of_true(logits.log_softmax(1), labels)
    return (LEVEL_WEIGHT * logits.logsumexp(1).square() - true).mean()


def logit(presence: Tensor) -> Tensor:
    """Finite at 0 and 1, and not clamped: a network whose presence starts under a clamp never learns."""
    p = presence.to(torch.promote_types(presence.dtype, torch.float32))
    return (p + 1e-30).log() - ((1 - p).abs() + 1e-7).log()


def reconstruction_loss(reconstruction: Tensor, images: Tensor) -> Tensor:
    return (reconstruction - images).square().sum() / len(images)


def _as_rows(presence: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """[B, J]; and one-hot rows in its type, or else int64 [B, objects]."""
    rows, leading = presence.reshape(-1, presence.shape[-1]), presence.shape[:-1]
    if labels.shape == presence.shape:
        return rows, labels.reshape(rows.shape).to(rows.dtype)
    if labels.shape == leading or (labels.shape[:-1] == leading and not _are_flags(labels)):
        return rows, labels.long().reshape(rows.shape[0], -1)
    raise UserError(
        f"For a presence of {list(presence.shape)}, labels are class numbers of {list(leading)}, with one more axis "
        f"for several objects, or one-hot rows of {list(presence.shape)}. These are {list(labels.shape)}."
    )


def _are_flags(labels: Tensor) -> bool:
    """Whether rows of the wrong width were meant as one-hot. Reading them would stall a captured or traced step."""
    if labels.shape[-1] == 1:
        return False
    if labels.is_floating_point() or labels.dtype == torch.bool:
        return True
    is_traced = needs_plain_operators() or torch.compiler.is_compiling()
    return labels.shape[-1] > 2 and labels.is_cpu and not is_traced and bool(labels.max() <= 1)


def _targets(presence: Tensor, labels: Tensor) -> Tensor:
    return labels if labels.is_floating_point() else torch.zeros_like(presence).scatter(1, labels, 1.0)


def _of_true(values: Tensor, labels: Tensor) -> Tensor:
    """Their sum over each image's classes."""
    return (values * labels if labels.is_floating_point() else values.gather(1, labels)).sum(1)
