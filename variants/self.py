"""Self-routing (Hahn, Pyeon and Kim 2019), with a squashed sum as the read-out.

c_i = softmax_j(u_i G_i)        pose_j = squash(sum_i c_ij V_ij)
"""

import torch
from torch import nn

from capsbench import Capsules, Router, Shape, Votes, squash


class SelfRouting(Router):
    def __init__(self, shape: Shape, options: Router.Options) -> None:
        super().__init__(shape, options)
        self.gate = nn.Parameter(torch.zeros(shape.children, shape.in_dim, shape.parents))  # G

    def route(self, votes: Votes) -> Capsules:
        c = votes.couple(torch.einsum("bik,ikj->bij", votes.u, self.gate))
        return Capsules.from_pose(squash(votes.weighted(c)))
