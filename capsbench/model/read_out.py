"""The learned read-out, which every network shares, so that neither the scale nor the steepness of its output counts.

presence' = sigmoid(a z + b), where z is logit(presence), standardised over the batch and the classes

`a` stays positive, so it changes no prediction of given weights, only what the loss sees.
"""

import math

import torch
from torch import Tensor, nn

from capsbench.model.losses import logit
from capsbench.routing.router import Capsules

PACE = 3  # `log a` and `b` move this many times as fast as other parameters
LEAST_VARIANCE = 1e-4  # a network may start with one presence for all, and its first gradients must not be huge


class ReadOut(nn.Module):
    def __init__(self, classes: int) -> None:
        super().__init__()
        self.norm = nn.BatchNorm1d(1, eps=LEAST_VARIANCE, affine=False)
        self.steepness = nn.Parameter(torch.zeros(()))
        self.level = nn.Parameter(torch.tensor(-math.log(classes - 1) / PACE))  # presence starts near 1 / classes

    def forward(self, presence: Tensor) -> Tensor:
        """In the type of its own numbers even under autocast, since classes would tie in bf16."""
        z = self.norm(logit(presence).to(self.level.dtype).reshape(-1, 1)).view_as(presence)
        return torch.sigmoid((PACE * self.steepness).exp() * z + PACE * self.level)

    def follow(self, network: nn.Module) -> None:
        """As a hook, so that a network's own `forward` need not know of it."""
        network.register_forward_hook(self._after)

    def _after(self, network: nn.Module, images: object, capsules: Capsules) -> Capsules:
        pose, presence = capsules
        return Capsules(pose, self(presence))


def as_read_out(network: nn.Module, presence: Tensor) -> Tensor:
    """Its last router's presence, as the network would give it."""
    return getattr(network, "learned_read_out", nn.Identity())(presence)
