"""A data set as one run uses it. Nothing here depends on the run's seed."""

from functools import cached_property, lru_cache

import torch
from torch import Tensor

from capsbench.data.dataset import Dataset, Split, hold_out_validation
from capsbench.data.scenes import as_scenes, compose, draw_layout
from capsbench.errors import UserError
from capsbench.seeds import stream

OVERLAPS_PER_TEST_IMAGE = 10
SCENES_AT_ONCE = 2000


class Splits:
    """`train` holds plain images. The others are fixed scenes, each made when first asked for."""

    def __init__(self, dataset: Dataset, validation: bool, crop: int | None, test_limit: int | None) -> None:
        self.dataset, self.test_limit = dataset, test_limit
        self.train, self._held = dataset.train, dataset.train.take(slice(0))
        if dataset.validation and validation:
            self._held = dataset.validation
        elif dataset.validation:
            self.train = Split.join([dataset.train, dataset.validation])
        elif validation:
            self.train, self._held = hold_out_validation(dataset.train)
        self.validation_images = len(self._held.labels)
        _, height, width, self.colours = (*dataset.train.images.shape, 1)[:4]  # capsules count as 1 x I x K
        if crop and (dataset.canvas or crop > min(height, width)):
            raise UserError(f"crop cannot be {crop}: the images are smaller, or are placed on a canvas.")
        self.uncropped = (height, width) if crop else None
        side = dataset.canvas or crop
        self.size = (side, side) if side else (height, width)

    @cached_property
    def validation(self) -> Split | None:
        return self._scenes(self._held, "validation") if len(self._held.labels) else None

    @cached_property
    def familiar(self) -> Split:
        """Test images presented like the training images. `test` differs if the set has unfamiliar ones."""
        copies = OVERLAPS_PER_TEST_IMAGE if self.dataset.objects > 1 else 1
        return self._scenes(self.dataset.test.sample(self.test_limit), "test", copies, self.test_limit)

    @cached_property
    def test(self) -> Split:
        if self.dataset.unfamiliar is None:
            return self.familiar
        novel = self.dataset.unfamiliar.take(self.test_limit)
        return self._scenes(novel, "test") if self.uncropped else as_scenes(novel)

    @property
    def test_images(self) -> int:
        """Before any limit."""
        if self.dataset.unfamiliar:
            return self.dataset.unfamiliar.images
        return len(self.dataset.test.labels) * (OVERLAPS_PER_TEST_IMAGE if self.dataset.objects > 1 else 1)

    @cached_property
    def statistics(self) -> tuple[Tensor, Tensor]:
        """Each channel's mean and standard deviation over the training images, in [0, 1].

        Capsules are only scaled, to a root-mean-square length of 1, so that an absent one stays zero.
        """
        if self.train.is_capsules:
            squares = torch.cat([few.double().square().sum(2) for few in self.train.images.split(SCENES_AT_ONCE)])
            return torch.zeros(1), squares.mean().sqrt().clamp(min=1e-12)[None]
        counts = torch.stack([channel.flatten().bincount(minlength=256) for channel in self.train.images.unbind(3)])
        shares = counts.double() / counts[0].sum()
        levels = torch.linspace(0, 1, 256).double()
        mean = shares @ levels
        return mean, (shares @ levels.square() - mean.square()).clamp(min=1e-6).sqrt()

    def training_scenes(self, count: int) -> Split:
        return self._scenes(self.train.sample(count), "training")

    def _scenes(self, source: Split, name: str, copies: int = 1, limit: int | None = None) -> Split:
        canvas = self.dataset.canvas
        shift = (canvas - source.images.shape[1]) // 2 if canvas else 0
        order = torch.arange(len(source.labels)).repeat(copies)[:limit]
        layout = draw_layout(source, order, self.size, self.dataset.objects, stream("scenes", name), shift)
        return Split.join(compose(source, chunk, self.size) for chunk in layout.split(SCENES_AT_ONCE))


split = lru_cache(maxsize=16)(Splits)
