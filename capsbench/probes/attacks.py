"""Gradient attacks within an L-infinity ball. Epsilon is in the units of the pixels, which span 0 to 1."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from capsbench.model.losses import cross_entropy
from capsbench.routing.router import routing_with
from capsbench.routing.tuned import FusedVotes

EPSILONS = (0, 0.01, 0.03, 0.1, 0.2)
STEPS = 20
REACH = 2.5  # all steps together, in epsilons: enough to cross the ball (Madry et al. 2018)

Presence = Callable[[Tensor], Tensor]  # images to [B, J]


class AttachedVotes(FusedVotes):
    """Gradients flow through every pass, even for a router that was trained with `detach`."""

    def _softmax(self, logits: Tensor, detach: bool) -> Tensor:
        return super()._softmax(logits, detach=False)

    def _run(self, kind: str, inputs: list[Tensor], detach: bool) -> Tensor:
        return super()._run(kind, inputs, detach=False)


def white_box(network: nn.Module) -> Presence:
    def presence(images: Tensor) -> Tensor:
        with routing_with(network, AttachedVotes):
            return network(images).presence

    return presence


def fgsm(presence: Presence, images: Tensor, labels: Tensor, epsilon: float) -> Tensor:
    return (images + epsilon * _ascent(presence, images, labels)).clamp(0, 1)


def pgd(
    presence: Presence, images: Tensor, labels: Tensor, epsilon: float, generator: torch.Generator | None = None
) -> Tensor:
    """From a random point of the ball; without a generator, from the image."""
    least, most = (images - epsilon).clamp(min=0), (images + epsilon).clamp(max=1)
    offset = 2 * torch.rand(images.shape, generator=generator).to(images) - 1 if generator else 0
    attacked = (images + epsilon * offset).clamp(least, most)
    for _ in range(STEPS if epsilon else 0):
        attacked = (attacked + REACH * epsilon / STEPS * _ascent(presence, attacked, labels)).clamp(least, most)
    return attacked


def _ascent(presence: Presence, images: Tensor, labels: Tensor) -> Tensor:
    images = images.detach().requires_grad_()
    (gradient,) = torch.autograd.grad(cross_entropy(presence(images), labels) * len(images), images)
    return gradient.sign()
