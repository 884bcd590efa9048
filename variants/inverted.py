"""Inverted dot-product attention routing (Tsai, Srivastava, Goh and Salakhutdinov 2020).

p_j = LayerNorm(sum_i c_ij V_ij)        c_i = softmax_j(V_ij . p_j / sqrt(D)), uniform at first
"""

import math

from pydantic import Field
from torch import nn

from capsbench import Capsules, Router, Shape, Votes


class Inverted(Router):
    class Options(Router.Options):
        iterations: int = Field(3, ge=1, le=100)  # passes in all, the uniform one included
        detach: bool = False
        sized_weights: bool = False  # W starts at sqrt(J / (I K)), as the authors', in place of weight_std

    options: Options
    recipe = {"iterations": 2, "sized_weights": True}
    takes_mask = True
    tunable = {"sized_weights": [True, False]}

    def __init__(self, shape: Shape, options: Options) -> None:
        super().__init__(shape, options)
        if options.sized_weights:
            self.weight.data *= math.sqrt(shape.parents / (shape.children * shape.in_dim)) / options.weight_std
        self.norm = nn.LayerNorm(shape.out_dim)
        self.read_out = nn.Linear(shape.out_dim, 1)  # one for all parents

    def scale_for(self, tens: float) -> None:
        """Its poses are normalised, so its votes need no scale."""

    def route(self, votes: Votes) -> Capsules:
        pose = self.norm(votes.uniform())  # [B, J, D]
        for _ in range(self.options.iterations - 1):
            pose = self.norm(votes.agree(pose / math.sqrt(self.shape.out_dim), self.options.detach))
        return Capsules(pose, self.read_out(pose).squeeze(-1).sigmoid())
