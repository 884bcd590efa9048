"""A linear probe (Alain and Bengio 2016) on the mean of the tokens.

score_j = w_j . mean_p x_p + b_j
"""

from torch import Tensor, nn

from capsbench.model.networks import Task
from capsbench.model.pooling import Pooling
from capsbench.settings.definition import Settings


class LinearProbe(Pooling):
    takes = ("backbone", "channels", "padding", "stride", "backbone_size", "backbone_lr")

    def __init__(self, settings: Settings, task: Task) -> None:
        super().__init__(settings, task)
        self.score = nn.Linear(self.channels, task.classes)

    def pool(self, tokens: Tensor) -> Tensor:
        return self.score(tokens.mean(1))
