"""Self-attention routing (Mazzia, Salvetti and Chiaberge 2021), with the squash of Sabour et al.

c_i = softmax_j(V_ij . sum_h V_hj / sqrt(D))        pose_j = squash(sum_i (c_ij + P_ij) V_ij)
"""

import math

import torch
from torch import nn

from capsbench import Capsules, Router, Shape, Votes, squash


class Attention(Router):
    class Options(Router.Options):
        detach: bool = False

    options: Options
    takes_mask = True
    tunable = {"weight_std": [0.1, 0.3]}

    def __init__(self, shape: Shape, options: Options) -> None:
        super().__init__(shape, options)
        self.prior = nn.Parameter(torch.zeros(shape.children, shape.parents))  # P

    def route(self, votes: Votes) -> Capsules:
        attended = votes.agree(votes.total() / math.sqrt(self.shape.out_dim), self.options.detach)
        return Capsules.from_pose(squash(attended + votes.weighted(self.prior)))
