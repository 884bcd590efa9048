"""EM routing (Hinton, Sabour and Frosst 2018), on vector capsules whose activation is their length.

Each parent is a Gaussian over its votes, and is present as far as that Gaussian is tight.
"""

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveFloat
from torch import nn

from capsbench import Capsules, Gaussians, Router, Shape, Votes


class EM(Router):
    class Options(Router.Options):
        iterations: int = Field(3, ge=1, le=100)
        detach: bool = False
        weight_std: PositiveFloat = 1.0
        centre: bool = True  # not in the paper: it lets EM train under the margin loss
        temperature: PositiveFloat = 0.01
        variance_floor: PositiveFloat = 0.01

    options: Options
    takes_mask = True
    tunable = {"temperature": [0.1], "loss": ["spread"]}

    def __init__(self, shape: Shape, options: Options) -> None:
        super().__init__(shape, options)
        self.beta_u = nn.Parameter(torch.zeros(shape.parents, 1))
        self.beta_a = nn.Parameter(torch.zeros(shape.parents))

    def scale_for(self, tens: float) -> None:
        """With many classes each gets few children, and any Gaussian fits those tightly. This keeps the fit loose."""
        k, given = max(1, tens), self.options
        self.weight.data /= k
        changes = {"temperature": given.temperature * k**2, "variance_floor": given.variance_floor * k}
        self.options = given.model_copy(update=changes)

    def route(self, votes: Votes) -> Capsules:
        options = self.options
        activation = votes.activation  # [B, I]
        fit = None
        for t in range(1, options.iterations + 1):
            mass, mean, variance = votes.moments(activation, fit, options.detach)  # E-step, then M-step
            variance = variance + options.variance_floor
            cost = mass * (self.beta_u + variance.log() / 2).sum(-1)  # [B, J]
            z = -options.temperature * (1 - 0.95**t) * cost
            if options.centre:
                z = z - z.mean(-1, keepdim=True)
            z = z + self.beta_a
            fit = Gaussians(mean, variance, F.logsigmoid(z))
        return Capsules(mean, z.sigmoid())
