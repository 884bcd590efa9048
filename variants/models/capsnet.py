"""The CapsNet of Sabour, Frosst and Hinton 2017: a backbone, primary capsules, a router and a decoder.

With several capsule layers, padded convolutional ones lie between the primary capsules and the classes.
"""

import math

from torch import Tensor, nn

from capsbench import Shape
from capsbench.console import size
from capsbench.model.backbone import build_backbone, primary_grid
from capsbench.model.layers import IN_DIM, OUT_DIM, Decoder, PrimaryCapsules
from capsbench.model.networks import Footprint, RoutedNetwork, Task, build_router, seeded
from capsbench.model.stack import Stack, stack_sides
from capsbench.settings.definition import Settings

PADDING = 1


class CapsNet(RoutedNetwork):
    takes = (
        "router",
        "backbone",
        "backbone_size",
        "backbone_lr",
        "channels",
        "types",
        "capsule_layers",
        "hidden_types",
        "padding",
        "stride",
        "scale_votes",
        "primary_divisor",
        "init",
        "recon_weight",
        "decoder",
    )

    def __init__(self, settings: Settings, task: Task) -> None:
        super().__init__(settings, task)
        shape, tuned = self.router_shapes(settings, task)[-1][1], settings.path == "tuned"
        is_truncated = settings.init == "truncated"

        with seeded(settings, "encoder"):
            self.stem = stem = build_backbone(settings, *task.image)
            kernel, padding, divisor = stem.primary_kernel, stem.primary_padding, settings.primary_divisor
            channels, *self.grid = primary_grid(settings, task.image)
            self.primary = PrimaryCapsules(
                channels, settings.types, kernel, padding, divisor, tuned, stem.primary_stride
            )
            if is_truncated:
                truncate(self.stem, 0.05)
                truncate(self.primary, 0.1)

        self.hidden = Stack(settings, IN_DIM, PADDING)
        with seeded(settings, "router"):
            self.router = build_router(settings, shape)
            if is_truncated:
                truncated_normal(self.router.weight, self.router.options.weight_std)
            if self.hidden:
                self.router.join_stack(is_last=True)

        if settings.has_decoder:
            with seeded(settings, "decoder"):
                self.decoder = Decoder(task.classes, task.image, settings.decoder == "masked", tuned)
                if is_truncated:
                    truncate(self.decoder, 0.1)

    def class_children(self, images: Tensor) -> tuple[Tensor, Tensor | None]:
        u = self.primary_capsules(images)  # [B, H W T, K]
        if not self.hidden:
            return u, None
        pose, activation = self.hidden(u.unflatten(1, (*self.grid, self.primary.out_channels // IN_DIM)))
        return pose.flatten(1, 3), activation.flatten(1)

    def primary_capsules(self, images: Tensor) -> Tensor:
        return self.primary.above(self.stem, self.standardise(images))

    @classmethod
    def router_shapes(cls, settings: Settings, task: Task) -> list[tuple[int, Shape]]:
        sides, types = stack_sides(settings, primary_grid(settings, task.image)[1:], PADDING), settings.last_types
        last = Shape(math.prod(sides[-1]) * types, task.classes, IN_DIM, OUT_DIM, types, sides[-1])
        return [*Stack.router_shapes(settings, sides, IN_DIM), (1, last)]

    @classmethod
    def footprint(cls, settings: Settings, task: Task, batch: int) -> Footprint:
        routed, (channels, height, width) = super().footprint(settings, task, batch), primary_grid(settings, task.image)
        features = 4 * batch * channels * 4 * height * width  # the primary convolution has stride 2
        decoder = 4 * 1024 * math.prod(task.image) * settings.has_decoder
        conv = 4 * 81 * channels * settings.types * IN_DIM
        cause = f"{routed.cause} The primary convolution is {size(conv)}, and the features under it {size(features)}."
        return Footprint(routed.bytes + 4 * (decoder + conv) + 2 * features, cause)


def truncate(module: nn.Module, std: float) -> None:
    for layer in module.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            truncated_normal(layer.weight, std)
            if layer.bias is not None:
                nn.init.constant_(layer.bias, 0.1)


def truncated_normal(weight: Tensor, std: float) -> None:
    nn.init.trunc_normal_(weight, std=std, a=-2 * std, b=2 * std)
