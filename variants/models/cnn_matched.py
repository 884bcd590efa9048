"""The control that differs from the CapsNet only in having no capsules.

It has the CapsNet's two convolutions, from the same starting weights. A ReLU takes the place of the squash, and a
hidden layer of 16 units a class takes the place of the votes, so that its matrix has as many numbers as `W`.
"""

from torch import Tensor, nn

from capsbench import Capsules, Network
from capsbench.console import size
from capsbench.model.backbone import build_backbone, primary_grid
from capsbench.model.layers import IN_DIM, OUT_DIM, PrimaryConv, TunedLinear
from capsbench.model.networks import Footprint, Task, seeded
from capsbench.settings.definition import Settings


class MatchedCNN(Network):
    takes = ("backbone", "channels", "types", "padding", "stride", "backbone_size", "backbone_lr")

    def __init__(self, settings: Settings, task: Task) -> None:
        super().__init__(settings, task)
        tuned, (inputs, hidden) = settings.path == "tuned", head_shape(settings, task)
        with seeded(settings, "encoder"):
            self.stem = stem = build_backbone(settings, *task.image)
            channels = primary_grid(settings, task.image).channels
            self.primary = PrimaryConv(
                channels, settings.types, stem.primary_kernel, stem.primary_padding, 1.0, tuned, stem.primary_stride
            )
        with seeded(settings, "head"):
            linear = TunedLinear if tuned else nn.Linear
            self.head = nn.Sequential(
                nn.ReLU(), nn.Flatten(), linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, task.classes)
            )

    def forward(self, images: Tensor) -> Capsules:
        presence = self.head(self.primary.above(self.stem, self.standardise(images))).float().softmax(dim=1)
        return Capsules(presence[..., None], presence)

    @classmethod
    def footprint(cls, settings: Settings, task: Task, batch: int) -> Footprint:
        inputs, hidden = head_shape(settings, task)
        head = 4 * inputs * hidden  # it has a gradient and two moments too
        return Footprint(4 * head, f"Its hidden layer is {inputs:,} inputs x {hidden:,} units = {size(head)}.")


def head_shape(settings: Settings, task: Task) -> tuple[int, int]:
    _, height, width = primary_grid(settings, task.image)
    return height * width * settings.types * IN_DIM, task.classes * OUT_DIM
