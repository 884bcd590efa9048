"""A control that sees agreement and assigns nothing: it counts the pairs of a parent's votes that coincide.

It has no couplings, passes or competition. Its cost is quadratic in the children, where routing's is linear.

presence_j = sigmoid(a_j (log mean_i sum_h exp(-|V_ij - V_hj|^2) - 1) + b_j)
"""

import torch
import torch.nn.functional as F
from pydantic import PositiveFloat
from torch import Tensor, nn

from capsbench import Capsules, Router, Shape, Votes, squash


class Hough(Router):
    class Options(Router.Options):
        weight_std: PositiveFloat = 0.6  # votes must start apart, or all coincide

    tunable = {"weight_std": [0.3, 1.2]}

    def __init__(self, shape: Shape, options: Options) -> None:
        super().__init__(shape, options)
        self.gain = nn.Parameter(torch.ones(shape.parents))  # a
        self.bias = nn.Parameter(torch.zeros(shape.parents))  # b

    def scale_for(self, tens: float) -> None:
        """It has no couplings to make up for."""

    def route(self, votes: Votes) -> Capsules:
        count = coinciding(votes.dense().transpose(1, 2)) / self.shape.children  # [B, J]
        return Capsules(squash(votes.uniform()), (self.gain * (count.log() - 1) + self.bias).sigmoid())


def coinciding(v: Tensor) -> Tensor:
    """`sum_ih k_ih` with `k_ih = exp(-|v_i - v_h|^2)`, from [B, J, I, D] to [B, J].

    Attention sums over `h` without storing the pairs: one more key, whose logit is 0, gives back its normaliser.
    The same pass gives the gradient, `4 sum_h k_ih (v_h - v_i)`, which spares a backward pass over the pairs.
    """
    x = v.detach()
    squares = x.square().sum(3, keepdim=True)
    ones = torch.ones_like(squares)
    queries, keys = torch.cat([2 * x, -squares, ones], dim=3), torch.cat([x, ones, -squares], dim=3)
    values = F.pad(F.pad(x, (0, 2)), (0, 0, 0, 1))
    values[:, :, -1, -1] = 1
    mixed = F.scaled_dot_product_attention(queries, F.pad(keys, (0, 0, 0, 1)), values, scale=1)
    near, weighted = 1 / mixed[..., -1:] - 1, mixed[..., :-2] / mixed[..., -1:]  # sum_h k_ih, and sum_h k_ih v_h
    return near.sum((2, 3)) + (4 * (weighted - near * x) * (v - x)).sum((2, 3))
