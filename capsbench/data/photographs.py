"""Scenes of overlapping photographs, made from any labelled images. Each pixel's owner is known."""

from functools import lru_cache
from itertools import combinations

import torch
from torch import Tensor

from capsbench.data.dataset import Dataset, Origin, Split, Truth, hold_out_validation
from capsbench.data.roles import TEST, TRAIN, VALIDATION
from capsbench.errors import UserError
from capsbench.seeds import stream

ROOM, GREY = 0.25, 128  # by which the canvas exceeds a photograph, for each object; and its level
LEAST_VISIBLE = 0.5  # of each photograph
LEAST_TRAINING_SCENES = 2000
DRAWS_AT_ONCE = 10_000


@lru_cache(maxsize=2)
def photograph_scenes(source: Dataset, objects: int) -> Dataset:
    """A split's scenes are made of its own photographs, each about once, so that test scenes are independent."""
    if source.train.is_capsules or source.train.labels.dim() > 1 or source.canvas or source.unfamiliar:
        raise UserError("Scenes are made of plain images that have one label each, and this data set has others.")
    train, held = (source.train, source.validation) if source.validation else hold_out_validation(source.train)
    (train, _), (held, _), (test, owners) = (
        _scenes(role, split, objects) for role, split in {TRAIN: train, VALIDATION: held, TEST: source.test}.items()
    )
    origin = Origin(
        {role: f"its {role} images, {objects} in each" for role in (TRAIN, VALIDATION, TEST)}, source.origin.scale
    )
    return Dataset(source.classes, train, test, validation=held, origin=origin, truth=Truth(owners))


def _scenes(role: str, photographs: Split, objects: int) -> tuple[Split, Tensor]:
    """And the class that each of their pixels shows, or -1, as int16 [N, H, W]."""
    generator, (total, height, width, colours) = stream("photographs", role), photographs.images.shape
    count = max(total // objects, LEAST_TRAINING_SCENES if role == TRAIN else 1)
    sizes = photographs.labels.bincount()
    if sizes.count_nonzero() < objects:
        raise UserError(f"Scenes of {objects} need as many classes among the {role} images, which have fewer.")
    labels = sizes.double().expand(count, -1).multinomial(objects, generator=generator)
    chosen = torch.empty_like(labels)
    for label in labels.unique():  # its photographs in turn
        own = (photographs.labels == label).nonzero()[:, 0]
        turns = torch.arange(int((labels == label).sum())) % len(own)
        chosen[labels == label] = own[torch.randperm(len(own), generator=generator)][turns]

    canvas = [round((1 + ROOM * objects) * side) for side in (height, width)]
    corners = _corners(count, objects, torch.tensor([height, width]), torch.tensor(canvas), generator)
    images = torch.full((count, *canvas, colours), GREY, dtype=torch.uint8)
    owners = torch.full((count, *canvas), -1, dtype=torch.int16)
    for scene, places in enumerate(corners.tolist()):
        for (top, left), photograph, label in zip(places, chosen[scene], labels[scene], strict=True):
            images[scene, top : top + height, left : left + width] = photographs.images[photograph]
            owners[scene, top : top + height, left : left + width] = label
    return Split(images, labels), owners


def _corners(count: int, objects: int, size: Tensor, canvas: Tensor, generator: torch.Generator) -> Tensor:
    """[count, objects, 2], from the bottom one up. They are drawn until enough of each is visible."""
    found: list[Tensor] = []
    while sum(map(len, found)) < count:
        corners = (torch.rand(DRAWS_AT_ONCE, objects, 2, generator=generator) * (canvas - size + 1)).long()
        visible = torch.stack([_visible(corners[:, number:], size) for number in range(objects)])
        found.append(corners[visible.amin(0) >= LEAST_VISIBLE * size.prod()])
    return torch.cat(found)[:count]


def _visible(corners: Tensor, size: Tensor) -> Tensor:
    """The pixels of the first photograph that none of the others covers, by inclusion and exclusion."""
    area = torch.zeros(len(corners), dtype=torch.long)
    for many in range(corners.shape[1]):
        for above in combinations(range(1, corners.shape[1]), many):
            least, most = corners[:, [0, *above]].aminmax(dim=1)
            area += (-1) ** many * (size - (most - least)).clamp(min=0).prod(1)
    return area
