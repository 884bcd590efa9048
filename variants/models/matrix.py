"""The matrix capsule network of Hinton, Sabour and Frosst 2018: 4x4 poses, with activations of their own.

A 5x5 convolution of stride 2, 1x1 primary capsules, unpadded 3x3 capsule layers of which the first has stride 2,
and class capsules whose W is shared over positions, with each child's coordinates added to its votes.
"""

import math

from torch import Tensor, nn

from capsbench import Shape
from capsbench.model.layers import channels_last
from capsbench.model.networks import RoutedNetwork, Task, build_router, seeded
from capsbench.model.stack import Stack, stack_sides
from capsbench.routing.matrices import PLACED_DIM, POSE_DIM, use_matrix_weights, with_coordinates
from capsbench.settings.definition import Settings


class MatrixCapsNet(RoutedNetwork):
    takes = ("router", "channels", "types", "capsule_layers", "hidden_types")

    def __init__(self, settings: Settings, task: Task) -> None:
        super().__init__(settings, task)
        with seeded(settings, "encoder"):
            self.stem = nn.Sequential(nn.Conv2d(task.image[0], settings.channels, 5, stride=2, padding=2), nn.ReLU())
            self.primary = nn.Conv2d(settings.channels, settings.types * (POSE_DIM + 1), 1, bias=False)
        self.hidden = Stack(settings, POSE_DIM, padding=0, matrix=True)
        with seeded(settings, "router"):
            self.router = build_router(settings, self.router_shapes(settings, task)[-1][1])
            use_matrix_weights(self.router, shared=True)
            self.router.join_stack(is_last=True)

    def class_children(self, images: Tensor) -> tuple[Tensor, Tensor | None]:
        maps = self.primary(self.stem(channels_last(self.standardise(images)))).movedim(1, 3)
        capsules = maps.unflatten(3, (self.primary.out_channels // (POSE_DIM + 1), POSE_DIM + 1))  # [B, H, W, T, 17]
        pose, activation = self.hidden(capsules[..., :POSE_DIM], capsules[..., POSE_DIM].sigmoid())
        return with_coordinates(pose).flatten(1, 3), activation.flatten(1)

    @classmethod
    def is_calibrated(cls, capsule_layers: int) -> bool:
        return True

    @classmethod
    def router_shapes(cls, settings: Settings, task: Task) -> list[tuple[int, Shape]]:
        sides = stack_sides(settings, [math.ceil(side / 2) for side in task.image[1:]], padding=0)
        types = settings.last_types
        last = Shape(math.prod(sides[-1]) * types, task.classes, PLACED_DIM, POSE_DIM, types, sides[-1])
        return [*Stack.router_shapes(settings, sides, POSE_DIM), (1, last)]
