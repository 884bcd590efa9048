"""Attention pooling (Ilse, Tomczak and Welling 2018), with a linear attention of its own for each class.

Classes do not compete for a token, as they do under routing.

score_j = sum_p softmax_p(q_j . x_p) (w_j . x_p + b_j)
"""

from torch import Tensor, nn

from capsbench.model.networks import Task
from capsbench.model.pooling import Pooling
from capsbench.settings.definition import Settings


class AttentionPool(Pooling):
    takes = ("backbone", "channels", "padding", "stride", "backbone_size", "backbone_lr")

    def __init__(self, settings: Settings, task: Task) -> None:
        super().__init__(settings, task)
        self.score = nn.Linear(self.channels, task.classes)
        self.query = nn.Linear(self.channels, task.classes, bias=False)

    def pool(self, tokens: Tensor) -> Tensor:
        return (self.query(tokens).softmax(1) * self.score(tokens)).sum(1)
