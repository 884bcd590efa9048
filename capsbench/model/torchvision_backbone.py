"""torchvision's convolutional networks as backbones."""

from collections.abc import Iterator
from typing import ClassVar

import torch
from torch import Tensor, nn

from capsbench.errors import UserError, describe, unknown
from capsbench.model.backbone import Backbone

LEAST_SIDE = 6  # of the features
HEADS = ("avgpool", "classifier", "fc", "AuxLogits")


class TorchvisionBackbone(Backbone):
    """The stages of `model`, up to the last whose features are still 6 px across. It has its own widths."""

    model: ClassVar[str]
    weights: ClassVar[str | None] = None
    takes = ("sides",)

    def __init__(self, colours: int, channels: int, sides: tuple[int, int] = (32, 32)) -> None:
        super().__init__()
        self.to_rgb = nn.Identity() if colours in (1, 3) else nn.Conv2d(colours, 3, 1)
        self.stages, features = nn.Sequential(), torch.zeros(2, 3, *sides)
        for stage in _stages(self._whole(is_for_shapes=features.is_meta).to(features.device).eval()):
            with torch.no_grad():
                features = stage(features)
            if self.stages and min(features.shape[2:]) < LEAST_SIDE:
                break
            self.stages.append(stage)
        self.train()

    def forward(self, images: Tensor) -> Tensor:
        return self.stages(self.to_rgb(images).expand(-1, 3, -1, -1))

    def _whole(self, is_for_shapes: bool) -> nn.Module:
        from torchvision import models

        known = [name for name in models.list_models(models) if "vit" not in name and "swin" not in name]
        if self.model not in known:
            raise unknown("convolutional network of torchvision", self.model, known)
        try:
            with torch.device("cpu"):  # some work out their widths with tensors
                return models.get_model(self.model, weights=None if is_for_shapes else self.weights)
        except (KeyError, OSError) as error:
            raise UserError(f"The weights {self.weights} of {self.model} cannot be had: {describe(error)}") from error


def _stages(network: nn.Module) -> Iterator[nn.Module]:
    for name, child in network.named_children():
        if name in HEADS:
            return
        yield from child.children() if name in ("features", "layers", "trunk_output") else [child]
