"""Slot attention (Locatello et al. 2020), with one slot for each parent. A child's vote is its key and its value.

c_i = softmax_j(V_ij . q(slot_j) / sqrt(D))        slot_j = GRU(slot_j, the mean of V_ij under c_ij), plus an MLP
"""

import math

import torch
from pydantic import Field, PositiveFloat
from torch import nn

from capsbench import Capsules, Router, Shape, Votes

EPSILON = 1e-6  # for a slot that no child attends to


class SlotAttention(Router):
    class Options(Router.Options):
        iterations: int = Field(3, ge=1, le=100)
        detach: bool = False
        weight_std: PositiveFloat = 1.0  # votes start as long as the authors' keys of layer-normalised inputs

    options: Options
    takes_mask = True
    tunable = {"weight_std": [0.3, 3.0]}

    def __init__(self, shape: Shape, options: Options) -> None:
        super().__init__(shape, options)
        dim = shape.out_dim
        self.start = nn.Parameter(torch.randn(shape.parents, dim))  # learned, since each slot stands for one class
        self.query = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, dim, bias=False))
        self.from_update, self.from_slot = nn.Linear(dim, 3 * dim), nn.Linear(dim, 3 * dim)
        self.mlp = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, 2 * dim), nn.ReLU(), nn.Linear(2 * dim, dim))
        self.read_out = nn.Linear(dim, 1)  # one for all parents

    def scale_for(self, tens: float) -> None:
        """Its votes are averaged, so they need no scale."""

    def route(self, votes: Votes) -> Capsules:
        slots = self.start.expand(votes.u.shape[0], -1, -1)  # [B, J, D]
        for _ in range(self.options.iterations):
            total, mass = votes.agree_with_mass(self.query(slots) / math.sqrt(self.shape.out_dim), self.options.detach)
            slots = self.gru(total / (mass[..., None] + EPSILON), slots)
            slots = slots + self.mlp(slots)
        return Capsules(slots, self.read_out(slots).squeeze(-1).sigmoid())

    def gru(self, update: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
        """Written out, since `nn.GRUCell` takes neither three axes nor `vmap`."""
        new, old = self.from_update(update).chunk(3, dim=2), self.from_slot(slots).chunk(3, dim=2)
        reset, keep = (new[0] + old[0]).sigmoid(), (new[1] + old[1]).sigmoid()
        return (new[2] + reset * old[2]).tanh().lerp(slots, keep)
