"""A stand-in for affNIST, generated from MNIST's test set: fixed affine copies of each digit, on 40 px."""

import math
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from capsbench.variants.datasets.affnist import MATCHED_ACCURACY, SIDE
from capsbench.variants.datasets.mnist import MNIST
from torch import Tensor

from capsbench import Dataset, Split, Unfamiliar
from capsbench.data.warp import pixel_centres, rotation, warp
from capsbench.seeds import stream

COPIES = 32
DEGREES, SHEAR, STRETCH = 20, 0.2, 0.2  # each either way


class AffNISTSynth(MNIST):
    defaults = {"shift": 6, "epochs": 10}  # 28 px digits, anywhere on 40 px
    presets = {"quick": {"test_limit": 10_000}, "small": {"test_limit": 10_000}}
    note = "affnist-synth is generated from MNIST's test set. It is not affNIST."
    image = (1, 40)
    column = 3
    earlier = {"b63230b2df2f": "old transform"}
    version = 2

    def load(self, data_dir: Path) -> Dataset:
        mnist = super().load(data_dir)
        affine = Unfamiliar(partial(synthesise, mnist.test), COPIES * len(mnist.test.labels), MATCHED_ACCURACY)
        return replace(mnist, canvas=SIDE, unfamiliar=affine)


def synthesise(digits: Split, limit: int | None = None) -> Split:
    """One copy of every digit comes first, so a limit covers them evenly."""
    count = len(digits.labels)
    total = min(limit or math.inf, count * COPIES)
    draws = torch.rand(count * COPIES, 6, generator=stream("affnist-synth"))
    index = torch.arange(total)
    images = [_distort(digits.images[chunk % count], draws[chunk]) for chunk in index.split(1000)]
    return Split(torch.cat(images), digits.labels[index % count])


def transform(degrees: Tensor, shear: Tensor, scale: Tensor) -> Tensor:
    """As affNIST does: rotate, then shear (y += s x), then scale each axis. [N], [N] and [N, 2] to [N, 2, 2]."""
    sheared = torch.eye(2).repeat(len(shear), 1, 1)
    sheared[:, 1, 0] = shear
    return torch.diag_embed(scale) @ sheared @ rotation(degrees)


def _distort(digits: Tensor, draws: Tensor) -> Tensor:
    signed = 2 * draws - 1
    matrix = transform(DEGREES * signed[:, 0], SHEAR * signed[:, 1], 1 + STRETCH * signed[:, 2:4])

    # Any shift that keeps the ink in the frame.
    moved = matrix @ pixel_centres(*digits.shape[1:3]).T  # [N, 2, pixels]
    blank = digits.flatten(1)[:, None] == 0
    half = (SIDE + 1) / 2 - matrix.abs().sum(2)  # less the reach of bilinear interpolation
    least = -half - moved.masked_fill(blank, SIDE).amin(2)
    most = half - moved.masked_fill(blank, -SIDE).amax(2)
    return warp(digits, matrix, torch.lerp(least, most, draws[:, 4:]), (SIDE, SIDE))
