"""No routing: each child votes for every parent equally. The control for all other routers."""

import torch
from torch import nn

from capsbench import Capsules, Router, Shape, Votes, squash


class NoRouting(Router):
    class Options(Router.Options):
        class_bias: bool = False  # a learned bias before the squash, as in Sabour et al.'s code

    is_control = True
    takes_mask = True
    tunable = {"weight_std": [0.1, 0.3]}

    def __init__(self, shape: Shape, options: Options) -> None:
        super().__init__(shape, options)
        start = torch.full((shape.parents, shape.out_dim), 0.1)
        self.bias = nn.Parameter(start) if options.class_bias else 0.0

    def route(self, votes: Votes) -> Capsules:
        return Capsules.from_pose(squash(votes.uniform() + self.bias))
