"""What every loader returns."""

import hashlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from capsbench.seeds import stream


class Split(NamedTuple):
    """Images are uint8 [N, H, W, C], and capsules float32 [N, I, K]. Composed into scenes, they gain an axis 1."""

    images: Tensor
    labels: Tensor  # int64 [N], or [N, objects]

    @property
    def is_capsules(self) -> bool:
        return self.images.is_floating_point()

    @classmethod
    def join(cls, parts: Iterable["Split"]) -> "Split":
        return cls(*map(torch.cat, zip(*parts, strict=True)))

    def take(self, index: Tensor | slice) -> "Split":
        return Split(self.images[index], self.labels[index])

    def to(self, device: torch.device) -> "Split":
        return Split(self.images.to(device), self.labels.to(device))

    def sample(self, limit: int | None) -> "Split":
        """At most `limit` images, always the same ones."""
        if limit is None or limit >= len(self.labels):
            return self
        return self.take(torch.randperm(len(self.labels), generator=stream("sample"))[:limit].sort().values)


class Unfamiliar(NamedTuple):
    """Test images unlike the training images, such as distorted ones. The run's test accuracy is on these."""

    take: Callable[[int | None], Split]  # at most so many
    images: int
    matched_accuracy: float | None = None  # they are also scored when validation accuracy first reaches this


class Truth(NamedTuple):
    """For the test scenes: the class that each child belongs to, or -1 for none."""

    wholes: Tensor  # int64 [N, I]; or for images, that of each pixel, [N, H, W]
    oracle_labels: Tensor | None = None  # [N, objects] and [N, I], as found by a method that knows how they were made
    oracle_wholes: Tensor | None = None


class Origin(NamedTuple):
    """How a data set was read."""

    splits: Mapping[str, str] = {}  # where its training, validation and test images came from
    scale: tuple[float, float] | None = None  # the values that became 0 and 255, unless they were those
    copies: int = 0  # test images that are among the others too
    sizes: str = ""  # of the files
    group: str | None = None  # the column whose values no split parts
    untrained: int = 0  # images that were taken out of training, as copies of test images


@dataclass(frozen=True, eq=False)
class Dataset:
    """What a `DataSource` may load: the classes, the splits, and how scenes are made of them."""

    classes: tuple[str, ...]
    train: Split
    test: Split
    canvas: int | None = None  # images are placed at random on a square of this side
    objects: int = 1  # images of different classes that overlap in one scene
    unfamiliar: Unfamiliar | None = None
    validation: Split | None = None  # by default a tenth of `train`
    origin: Origin = field(default_factory=Origin)
    truth: Truth | None = None
    units: Tensor | None = None  # for train, validation and test in turn: equal for images that no split may part
    world: Callable[[int], "Dataset"] | None = None  # for `redraw`: generates a seed's data. This one is seed 0's.


def content_hash(*splits: Split) -> str:
    total = hashlib.sha256()
    for split in splits:
        for tensor in split:
            total.update(str(tuple(tensor.shape)).encode())
            total.update(tensor.contiguous().numpy().data)
    return total.hexdigest()


def hold_out_test(whole: Split) -> tuple[Split, Split]:
    is_test = drawn_for_test(whole.labels)
    return whole.take(~is_test), whole.take(is_test)


def hold_out_validation(whole: Split) -> tuple[Split, Split]:
    is_held = drawn_for_validation(whole.labels.reshape(len(whole.labels), -1)[:, 0])  # a scene by its first label
    return whole.take(~is_held), whole.take(is_held)


def drawn_for_test(labels: Tensor) -> Tensor:
    """A fixed fifth of each class, and at least one image of two."""
    order = torch.randperm(len(labels), generator=stream("test split"))
    is_test = torch.zeros(len(order), dtype=torch.bool)
    for label in labels.unique():
        members = order[labels[order] == label]
        is_test[members[: max(len(members) // 5, min(1, len(members) - 1))]] = True
    return is_test


def drawn_for_validation(labels: Tensor) -> Tensor:
    """A fixed tenth, but never the whole of a class."""
    order = torch.randperm(len(labels), generator=stream("validation split"))
    spare = torch.ones(len(order), dtype=torch.bool)
    for label in labels.unique():
        spare[(labels[order] == label).nonzero()[0]] = False
    is_held = torch.zeros_like(spare)
    is_held[order[spare][: len(order) // 10]] = True
    return is_held
