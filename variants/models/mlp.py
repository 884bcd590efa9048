"""The control for data that is capsules: two hidden layers, with as many weights as the routed layer's `W`."""

import math

from capsbench.variants.models.routed import layer_shape
from torch import Tensor, nn

from capsbench import Capsules, Network
from capsbench.model.networks import Task, seeded
from capsbench.settings.definition import Settings


class MLP(Network):
    input = "capsules"

    def __init__(self, settings: Settings, task: Task) -> None:
        super().__init__(settings, task)
        inputs, width = math.prod(task.image), self.width(task)
        with seeded(settings, "mlp"):
            hidden = nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
            self.layers = nn.Sequential(nn.Flatten(), *hidden, nn.Linear(width, task.classes))

    def forward(self, images: Tensor) -> Capsules:
        presence = self.layers(self.standardise(images)).float().sigmoid()  # several classes may be present
        return Capsules(presence[..., None], presence)

    def width(self, task: Task) -> int:
        ends = math.prod(task.image) + task.classes + 2  # a width w has w (w + ends) parameters, less the last biases
        return max(1, round((math.sqrt(ends**2 + 4 * math.prod(layer_shape(task)[:4])) - ends) / 2))
