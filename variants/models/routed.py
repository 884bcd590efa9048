"""One routed layer and nothing else, for data that is capsules already."""

from torch import Tensor

from capsbench import Shape
from capsbench.model.networks import RoutedNetwork, Task, build_router, seeded
from capsbench.settings.definition import Settings


class RoutedLayer(RoutedNetwork):
    input = "capsules"
    takes = ("router", "scale_votes")

    def __init__(self, settings: Settings, task: Task) -> None:
        super().__init__(settings, task)
        with seeded(settings, "router"):
            self.router = build_router(settings, layer_shape(task))

    def class_children(self, images: Tensor) -> tuple[Tensor, Tensor | None]:
        return self.standardise(images).flatten(1, -2), None  # [B, I, K]

    @classmethod
    def router_shapes(cls, settings: Settings, task: Task) -> list[tuple[int, Shape]]:
        return [(1, layer_shape(task))]


def layer_shape(task: Task) -> Shape:
    """Each child is of a type of its own."""
    _, children, in_dim = task.image
    return Shape(children, task.classes, in_dim, 8 if in_dim <= 4 else 16, types=children)
