"""Routing by agreement (Sabour, Frosst and Hinton 2017).

The paper carries logits `b_ij += V_ij . v_j` from pass to pass. They equal `V_ij . q_j`, where
`q_j` is the sum of the outputs so far, so carrying `q` is enough.
"""

import torch
from pydantic import Field
from torch import nn

from capsbench import Capsules, Router, Shape, Votes, squash


class Dynamic(Router):
    class Options(Router.Options):
        iterations: int = Field(3, ge=1, le=100)  # passes in all, the uniform one included
        detach: bool = False
        class_bias: bool = False  # a learned bias before the squash, as in the authors' code

    options: Options
    takes_mask = True
    tunable = {"weight_std": [0.1, 0.3]}  # short votes leave the couplings uniform

    def __init__(self, shape: Shape, options: Options) -> None:
        super().__init__(shape, options)
        start = torch.full((shape.parents, shape.out_dim), 0.1)
        self.bias = nn.Parameter(start) if options.class_bias else 0.0

    def route(self, votes: Votes) -> Capsules:
        q = v = squash(votes.uniform() + self.bias)  # [B, J, D]
        for _ in range(self.options.iterations - 1):
            v = squash(votes.agree(q, self.options.detach) + self.bias)
            q = q + v
        return Capsules.from_pose(v)
