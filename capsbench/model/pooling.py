"""The base of the heads that people use in place of routing."""

from torch import Tensor

from capsbench.model.backbone import build_backbone, primary_grid
from capsbench.model.networks import Network, Task, seeded
from capsbench.routing.router import Capsules
from capsbench.settings.definition import Settings


class Pooling(Network):
    """A backbone, and a subclass's `pool`, which turns its tokens [B, positions, channels] into scores [B, J]."""

    def __init__(self, settings: Settings, task: Task) -> None:
        super().__init__(settings, task)
        with seeded(settings, "encoder"):
            self.stem = build_backbone(settings, *task.image)
        self.channels = primary_grid(settings, task.image).channels

    def pool(self, tokens: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, images: Tensor) -> Capsules:
        presence = self.pool(self.stem(self.standardise(images)).flatten(2).mT).float().sigmoid()
        return Capsules(presence[..., None], presence)
