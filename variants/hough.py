"""A control that sees agreement and assigns nothing: it counts the pairs of a parent's votes that coincide.

It has no couplings, passes or competition. Its cost is quadratic in the children, where routing's is linear.

presence_j = sigmoid(a_j (log mean_i sum_h exp(-|V_ij - V_hj|^2) - 1) + b_j)
"""

from typing import Any

import torch
import torch.nn.functional as F
from pydantic import PositiveFloat
from torch import Tensor, nn

from capsbench import Capsules, Router, Shape, Votes, squash
from capsbench.kernels.backends import needs_plain_operators


class Hough(Router):
    class Options(Router.Options):
        weight_std: PositiveFloat = 0.6  # votes must start apart, or all coincide

    is_control = True
    tunable = {"weight_std": [0.3, 1.2]}

    def __init__(self, shape: Shape, options: Options) -> None:
        super().__init__(shape, options)
        self.gain = nn.Parameter(torch.ones(shape.parents))  # a
        self.bias = nn.Parameter(torch.zeros(shape.parents))  # b

    def scale_for(self, tens: float) -> None:
        """It has no couplings to make up for."""

    def route(self, votes: Votes) -> Capsules:
        pairs = coinciding if needs_plain_operators() else Coinciding.apply
        count = pairs(votes.dense().transpose(1, 2)) / self.shape.children  # [B, J]
        return Capsules(squash(votes.uniform()), (self.gain * (count.log() - 1) + self.bias).sigmoid())


def coinciding(v: Tensor) -> Tensor:
    """`sum_ih k_ih` with `k_ih = exp(-|v_i - v_h|^2)`, from [B, J, I, D] to [B, J]."""
    squares = v.square().sum(3, keepdim=True)
    return (2 * v @ v.mT - squares - squares.mT).exp().sum((2, 3))


class Coinciding(torch.autograd.Function):
    """The same by attention, which stores no pairs. One more key, whose logit is 0, gives back its normaliser."""

    @staticmethod
    def forward(ctx: Any, v: Tensor) -> Tensor:
        squares = v.square().sum(3, keepdim=True)
        ones = torch.ones_like(squares)
        queries, keys = torch.cat([2 * v, -squares, ones], dim=3), torch.cat([v, ones, -squares], dim=3)
        values = F.pad(v, (0, 2, 0, 1))
        values[:, :, -1, -1] = 1
        mixed = F.scaled_dot_product_attention(queries, F.pad(keys, (0, 0, 0, 1)), values, scale=1)
        near, weighted = 1 / mixed[..., -1:] - 1, mixed[..., :-2] / mixed[..., -1:]  # sum_h k_ih, and sum_h k_ih v_h
        ctx.save_for_backward(v, 4 * (weighted - near * v))  # the gradient, so that backward needs no pass
        return near.sum((2, 3))

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        v, gradient = ctx.saved_tensors
        if torch.is_grad_enabled():  # for a second derivative
            return torch.autograd.grad(coinciding(v), v, upstream, create_graph=True)[0]
        return upstream[..., None, None] * gradient
