"""The learned prior of attention routing without the attention: no coupling depends on the image.

pose_j = squash(sum_i (1/J + P_ij) V_ij)
"""

import torch
from torch import nn

from capsbench import Capsules, Router, Shape, Votes, squash


class Static(Router):
    is_control = True
    takes_mask = True
    tunable = {"weight_std": [0.1, 0.3]}

    def __init__(self, shape: Shape, options: Router.Options) -> None:
        super().__init__(shape, options)
        self.prior = nn.Parameter(torch.zeros(shape.children, shape.parents))  # P

    def route(self, votes: Votes) -> Capsules:
        return Capsules.from_pose(squash(votes.uniform() + votes.weighted(self.prior)))
