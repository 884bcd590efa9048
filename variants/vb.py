"""Variational Bayes routing (Ribeiro, Leontidis and Kollias 2020), with diagonal covariances.

The votes are a Gaussian mixture under the priors alpha0 = kappa0 = 1, m0 = 0, Psi0 = I and nu0 = D + 1.
A parent is present as far as its share of the children, times its entropy, is small.
"""

import math

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveFloat
from torch import Tensor, nn

from capsbench import Capsules, Gaussians, Router, Shape, Votes


class VariationalBayes(Router):
    class Options(Router.Options):
        iterations: int = Field(3, ge=1, le=100)
        detach: bool = False
        weight_std: PositiveFloat = 0.1
        entropy_constant: bool = (
            True  # as the authors have it. With few children, it makes winning them lower presence.
        )

    options: Options
    takes_mask = True
    tunable = {"entropy_constant": [True, False]}

    def __init__(self, shape: Shape, options: Options) -> None:
        super().__init__(shape, options)
        self.beta_u = nn.Parameter(torch.zeros(shape.parents))
        self.beta_a = nn.Parameter(torch.zeros(shape.parents))
        self.presence_norm = nn.BatchNorm1d(shape.parents)
        self.pose_norm = nn.BatchNorm1d(shape.parents, affine=False)
        self._start_presence(scale=2, centre=-2)  # most classes are absent

    def scale_for(self, tens: float) -> None:
        """Its votes are averaged, so they need no scale."""

    def join_stack(self, is_last: bool) -> None:
        if not is_last:
            self._start_presence(scale=0.3, centre=2)  # hidden capsules start present, so that poses pass upwards

    def _start_presence(self, scale: float, centre: float) -> None:
        nn.init.constant_(self.presence_norm.weight, scale)
        nn.init.constant_(self.presence_norm.bias, centre)

    def route(self, votes: Votes) -> Capsules:
        dim, fit = self.shape.out_dim, None
        for _ in range(self.options.iterations):
            mass, mean, variance = votes.moments(votes.activation, fit, self.options.detach)
            n = mass[..., None]  # [B, J, 1]
            alpha, kappa, nu = 1 + mass, 1 + n, dim + 1 + n
            m = n * mean / kappa
            psi = 1 / (1 + n * variance + n / kappa * mean.square())
            log_pi = alpha.digamma() - alpha.sum(1, keepdim=True).digamma()
            log_lambda = (((nu - torch.arange(dim, device=n.device)) / 2).digamma() + (2 * psi).log()).sum(2)
            # The E-step's logit, as a weighted Gaussian of variance 1 / (nu Psi), less that one's own normaliser.
            normaliser = (2 * math.pi / (nu * psi)).log().sum(2)
            fit = Gaussians(m, 1 / (nu * psi), log_pi + (log_lambda - dim / kappa[..., 0] + normaliser) / 2)
        entropy = (self.options.entropy_constant * dim * math.log(2 * math.pi * math.e) - log_lambda) / 2
        z = self.beta_a - (log_pi.exp() * entropy + self.beta_u)
        return Capsules(normalise(self.pose_norm, m), normalise(self.presence_norm, z).sigmoid())


def normalise(norm: nn.BatchNorm1d, x: Tensor) -> Tensor:
    """One image has no batch statistics, and takes the running ones."""
    if norm.training and len(x) == 1:
        return F.batch_norm(x, norm.running_mean, norm.running_var, norm.weight, norm.bias)
    return norm(x)
