"""Heinsen's routing (2019). Like EM routing, it fits a Gaussian to each parent's votes.

A parent's presence does not come from how tight that is, but from a learned benefit for the share of the children that
it uses, less a learned cost for the share that it ignores. Each vote has a learned bias.
"""

import math

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveFloat
from torch import nn

from capsbench import Capsules, Gaussians, Router, Shape, Votes

VARIANCE_FLOOR = 1e-5
EXTRA, WIDE = 4, 1e12  # dimensions that are added, as the kernels take them, and a variance that ignores those


class Heinsen(Router):
    class Options(Router.Options):
        iterations: int = Field(3, ge=1, le=100)
        detach: bool = False
        weight_std: PositiveFloat = 0.125  # the author's, one over a child's dimensions
        mean_score: bool = False  # over the children. The author's sum wants a rate that is too low for a backbone.

    options: Options
    takes_mask = True
    tunable = {"mean_score": [False, True]}

    def __init__(self, shape: Shape, options: Options) -> None:
        super().__init__(shape, options)
        self.variance_floor, self.gain = VARIANCE_FLOOR, 1.0  # the gain is of the share that a parent uses
        self.bias = nn.Parameter(torch.zeros(shape.children, shape.parents, shape.out_dim))
        self.beta_use = nn.Parameter(torch.zeros(shape.children, shape.parents))
        self.beta_ignore = nn.Parameter(torch.zeros(shape.children, shape.parents))

    def scale_for(self, tens: float) -> None:
        """With many classes each gets few children, and any Gaussian fits those tightly. This keeps the fit loose."""
        k = max(1, tens)
        self.variance_floor, self.gain = VARIANCE_FLOOR * k**4, k**2

    def route(self, votes: Votes) -> Capsules:
        activation, dim, fit = votes.activation, self.shape.out_dim, None  # [B, I]
        votes = self.widened(votes)
        for _ in range(self.options.iterations):
            used, mean, variance = votes.moments(activation, fit, self.options.detach)  # E-step, D-step and M-step
            # sum_i beta_use_ij use_ij - beta_ignore_ij (activation_i - use_ij)
            score = self.gain * used * mean[..., dim] - activation @ self.beta_ignore
            score = score / votes.count if self.options.mean_score else score
            variance = F.pad(variance[..., :dim] + self.variance_floor, (0, EXTRA), value=WIDE)
            fit = Gaussians(mean, variance, F.logsigmoid(score) + EXTRA * math.log(2 * math.pi * WIDE) / 2)
        return Capsules(mean[..., :dim], score.sigmoid())

    def widened(self, votes: Votes) -> Votes:
        """Each child gains a constant 1, which votes for the bias, and in a new dimension for the sum of the betas."""
        constant = torch.cat([self.bias, F.pad((self.beta_use + self.beta_ignore)[..., None], (0, EXTRA - 1))], dim=2)
        weight = torch.cat(
            [F.pad(votes.weight, (0, EXTRA)), F.pad(constant[:, None], (0, 0, 0, 0, 0, EXTRA - 1))], dim=1
        )
        return type(votes)(F.pad(votes.u, (0, EXTRA), value=1), weight, votes.zero_logit, votes.bf16)
