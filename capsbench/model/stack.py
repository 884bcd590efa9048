"""The convolutional capsule layers between the primary capsules and the classes."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from capsbench.errors import UserError
from capsbench.model.networks import seeded
from capsbench.routing.conv import ConvCapsules, output_side
from capsbench.routing.registry import router_class
from capsbench.routing.router import Shape
from capsbench.routing.votes import Votes
from capsbench.settings.definition import Settings

KERNEL = 3


class Stack(nn.ModuleList):
    """All the routed layers but the last. The first has stride 2."""

    def __init__(self, settings: Settings, dim: int, padding: int, matrix: bool = False) -> None:
        super().__init__()
        kind, types = router_class(settings.extension("router")), settings.types
        for number in range(1, settings.capsule_layers):
            with seeded(settings, f"capsule layer {number}"):
                sizes = (types, settings.last_types, dim, dim, KERNEL, _stride(number), padding)
                self.append(layer := ConvCapsules(kind, *sizes, matrix, **dict[str, Any](settings.options)))
            types = settings.last_types
            if settings.path == "plain":
                layer.router.votes_type = Votes

    def forward(self, pose: Tensor, activation: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        for layer in self:
            pose, activation = layer(pose, activation)
        return pose, activation

    @staticmethod
    def router_shapes(settings: Settings, sides: Sequence[Sequence[int]], dim: int) -> list[tuple[int, Shape]]:
        """For each layer, its windows in one image and its router's shape."""
        types = [settings.types] + [settings.last_types] * (settings.capsule_layers - 1)
        layers = zip(sides[1:], types, types[1:], strict=False)
        return [(math.prod(own), Shape(KERNEL**2 * below, above, dim, dim, below)) for own, below, above in layers]


def stack_sides(settings: Settings, primary: Sequence[int], padding: int) -> list[tuple[int, int]]:
    """The grid of the primary capsules, and of each layer above. A window must find capsules beyond its centre."""
    height, width = primary
    sides = [(height, width)]
    for number in range(1, settings.capsule_layers):
        if min(sides[-1]) < (KERNEL if number == 1 else KERNEL - padding):
            padded = ", --padding same" if padding and settings.padding == "valid" else ""
            raise UserError(
                f"{settings.capsule_layers} capsule layers are too deep for these images: layer {number} would have "
                f"{KERNEL}x{KERNEL} windows on {'x'.join(map(str, sides[-1]))} positions. Use --capsule-layers {number}"
                f"{padded} or a larger --image-size."
            )
        height, width = (output_side(side, KERNEL, _stride(number), padding) for side in sides[-1])
        sides.append((height, width))
    return sides


def _stride(number: int) -> int:
    return 2 if number == 1 else 1
