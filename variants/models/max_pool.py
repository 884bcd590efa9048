"""Max pooling (Oquab, Bottou, Laptev and Sivic 2015): each class takes the token that scores highest for it.

score_j = max_p w_j . x_p + b_j
"""

from torch import Tensor, nn

from capsbench.model.networks import Task
from capsbench.model.pooling import Pooling
from capsbench.settings.definition import Settings


class MaxPool(Pooling):
    takes = ("backbone", "channels", "padding", "stride", "backbone_size", "backbone_lr")

    def __init__(self, settings: Settings, task: Task) -> None:
        super().__init__(settings, task)
        self.score = nn.Linear(self.channels, task.classes)

    def pool(self, tokens: Tensor) -> Tensor:
        return self.score(tokens).amax(1)
