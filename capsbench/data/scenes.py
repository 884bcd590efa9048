"""Composing the scenes that a network sees: shifts, crops, flips, jitter and overlaps.

Every random choice is drawn ahead on the CPU, as a layout, and carried out on the device. So
the scenes are the same on any device, and a resumed run needs only its seed and step.
"""

import torch
from torch import Tensor

from capsbench.data.dataset import Split

INDEX, TOP, LEFT, MIRROR, BRIGHTNESS, CONTRAST = range(6)  # a layout is int64 [N, objects, 6]


def draw_layout(
    source: Split,
    order: Tensor,
    size: tuple[int, int],
    objects: int,
    generator: torch.Generator,
    shift: int = 0,
    flip: bool = False,
) -> Tensor:
    """One scene of `size` for each image in `order`, overlaid with another class's if `objects` is 2."""

    def between(least: int, most: int) -> Tensor:
        return torch.randint(least, most + 1, (len(order), objects), generator=generator)

    index = [order] + [_other_class(source.labels, order, generator) for _ in range(objects - 1)]
    reach = [shift if shift < side else 0 for side in size]  # a signal is not moved out of its row
    corner = [(source.images.shape[1 + n] - size[n]) // 2 + between(-reach[n], reach[n]) for n in (0, 1)]
    jitter = [between(-63, 63), between(200, 1800)]  # grey levels, and thousandths
    return torch.stack([torch.stack(index, dim=1), *corner, between(0, 1) * flip, *jitter], dim=2)


def balanced(order: Tensor, labels: Tensor, generator: torch.Generator) -> Tensor:
    """An order as long, in which each class comes equally often. A small class's images repeat in turn."""
    classes = [order[labels[order] == label] for label in labels.unique()]
    turns = torch.arange(-(-len(order) // len(classes)))
    drawn = torch.stack([own[turns % len(own)] for own in classes], dim=1).flatten()[: len(order)]
    return drawn[torch.randperm(len(drawn), generator=generator)]


def compose(source: Split, layout: Tensor, size: tuple[int, int]) -> Split:
    """Scenes [N, objects, H, W, C], each object in a layer of its own, black beyond its image."""
    if source.is_capsules:
        return as_scenes(source.take(layout[:, 0, INDEX]))
    _, height, width, _ = source.images.shape
    down, across = (torch.arange(side, device=layout.device) for side in size)
    rows = (layout[..., TOP, None] + down)[..., :, None]
    across = torch.where(layout[..., MIRROR, None] > 0, across.flip(0), across)
    columns = (layout[..., LEFT, None] + across)[..., None, :]
    inner_rows, inner_columns = rows.clamp(0, height - 1), columns.clamp(0, width - 1)
    inside = (rows == inner_rows) & (columns == inner_columns)
    pixels = (layout[..., INDEX, None, None] * height + inner_rows) * width + inner_columns
    windows = source.images.flatten(0, 2).index_select(0, pixels.flatten()).unflatten(0, pixels.shape)
    return Split(windows * inside[..., None], source.labels[layout[..., INDEX]].flatten(1))


def as_scenes(split: Split) -> Split:
    """As they are, in one layer each."""
    return Split(split.images[:, None], split.labels.reshape(len(split.labels), -1))


def to_pixels(scenes: Tensor) -> Tensor:
    """Layers [N, objects, C, H, W] in [0, 1]. In memory they stay channels-last. Capsules stay as they are."""
    return scenes if scenes.is_floating_point() else scenes.movedim(-1, -3) / 255


def jittered(layers: Tensor, layout: Tensor) -> Tensor:
    brightness, contrast = (layout[..., column, None, None, None] for column in (BRIGHTNESS, CONTRAST))
    mean = layers.mean(dim=(-2, -1), keepdim=True)
    return (layers - mean) * (contrast / 1000) + mean + brightness / 255


def overlay(layers: Tensor) -> Tensor:
    """The network's input, [N, C, H, W]."""
    return layers[:, 0] if layers.shape[1] == 1 else layers.sum(1).clamp(max=1)


def _other_class(labels: Tensor, order: Tensor, generator: torch.Generator) -> Tensor:
    counts = labels.bincount()
    own_count, own_end = counts[labels[order]], counts.cumsum(0)[labels[order]]
    step = torch.randint(2**62, (len(order),), generator=generator) % (len(labels) - own_count)
    return labels.argsort(stable=True)[(own_end + step) % len(labels)]  # on from the end of its own class
