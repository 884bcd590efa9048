"""Self-routing (Hahn, Pyeon and Kim 2019). Each child chooses its couplings alone, by a gate of its own.

c_i = softmax_j(u_i G_i + g_i)        presence_j = sum_i c_ij a_i / sum_i a_i
pose_j = the mean of V_ij under c_ij a_i

There the votes do not reach a class's presence. The other form has no `g`, and is read as the other routers are:

pose_j = squash(sum_i c_ij V_ij)
"""

import torch
from torch import nn

from capsbench import Capsules, Router, Shape, Votes, squash

EPSILON = 1e-6  # for children that are all absent


class SelfRouting(Router):
    class Options(Router.Options):
        mean_coupling: bool = False  # the authors' form

    options: Options
    recipe = {"mean_coupling": True}
    takes_mask = True
    tunable = {"mean_coupling": [True, False], "weight_std": [0.1], "loss": ["cross-entropy"]}
    normalised_over = None  # its mean weights them by the activations

    def __init__(self, shape: Shape, options: Options) -> None:
        super().__init__(shape, options)
        self.gate = nn.Parameter(torch.zeros(shape.children, shape.in_dim, shape.parents))  # G
        self.bias = nn.Parameter(torch.zeros(shape.children, shape.parents)) if options.mean_coupling else 0.0  # g

    def route(self, votes: Votes) -> Capsules:
        logits = self.gate.mT @ votes.u.permute(1, 2, 0).contiguous()  # [I, J, B], as the kernels hold couplings
        c = votes.couple(logits.permute(2, 0, 1) + self.bias)
        if not self.options.mean_coupling:
            return Capsules.from_pose(squash(votes.weighted(c)))
        activation = votes.activation[..., None]  # [B, I, 1]
        c = c * activation
        mass = c.sum(1)  # [B, J]
        pose = votes.weighted(c) / (mass[..., None] + EPSILON)
        return Capsules(pose, mass / (activation.sum(1) + EPSILON))
