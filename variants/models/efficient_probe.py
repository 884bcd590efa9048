"""Efficient probing (Psomas et al. 2025): each of 32 learned queries pools its own slice of the projected tokens.

Pooling and projecting commute, so this pools first, which is cheaper.

y_m = V_m sum_p softmax_p(q_m . x_p / sqrt(C)) x_p        score_j = w_j . y + b_j
"""

import math

import torch
from torch import Tensor, nn

from capsbench.model.networks import Task
from capsbench.model.pooling import Pooling
from capsbench.settings.definition import Settings


class EfficientProbe(Pooling):
    takes = ("backbone", "channels", "padding", "stride", "backbone_size", "backbone_lr")

    def __init__(self, settings: Settings, task: Task) -> None:
        super().__init__(settings, task)
        queries = math.gcd(32, self.channels)
        self.query = nn.Parameter(0.02 * torch.randn(queries, self.channels))  # q
        self.value = nn.Linear(self.channels, self.channels, bias=False)  # V
        self.score = nn.Linear(self.channels, task.classes)

    def pool(self, tokens: Tensor) -> Tensor:
        pooled = (self.query @ tokens.mT / math.sqrt(self.channels)).softmax(2) @ tokens  # [B, M, C]
        slices = self.value.weight.unflatten(0, (self.query.shape[0], -1))  # [M, C / M, C]
        return self.score(torch.einsum("bmc,msc->bms", pooled, slices).flatten(1))
