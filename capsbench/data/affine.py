"""The affine test sets: the official affNIST, and `affnist-synth`, which is generated from MNIST."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from capsbench.data.dataset import Dataset, Split
from capsbench.data.download import Archive
from capsbench.data.standard import load_mnist
from capsbench.errors import UserError
from capsbench.seeds import stream

SIDE, COPIES, OFFICIAL_IMAGES = 40, 32, 320_000
_HOME = ["https://www.cs.toronto.edu/~tijmen/affNIST/32x/transformed"]

WHOLE = Archive("affNIST/test.mat.zip", {"affNIST/test.mat": None}, lambda: _HOME)
BATCHES = Archive(
    "affNIST/test_batches.zip", {f"affNIST/test_batches/{n}.mat": None for n in range(1, 33)}, lambda: _HOME
)


def affnist_archive(data_dir: Path) -> Archive:
    """Either form of the official files will do: the one that is there, or else the single file."""
    forms = (WHOLE, BATCHES)
    present = [form for form in forms if form.is_unpacked(data_dir)]
    present += [form for form in forms if (data_dir / form.path).exists()]
    return present[0] if present else WHOLE


def load_affnist(data_dir: Path) -> Dataset:
    parts = [_read_mat(data_dir / name) for name in affnist_archive(data_dir).files]
    official = Split(*map(torch.cat, zip(*parts, strict=True)))
    if len(official.labels) != OFFICIAL_IMAGES:
        raise UserError(
            f"The files in {data_dir / 'affNIST'} hold {len(official.labels):,} images, "
            f"so they are not affNIST's test set, which has {OFFICIAL_IMAGES:,}."
        )
    return replace(load_mnist(data_dir), canvas=SIDE, affine=official.sample)


def load_affnist_synth(data_dir: Path) -> Dataset:
    mnist = load_mnist(data_dir)
    return replace(mnist, canvas=SIDE, affine=lambda limit: synthesise(mnist.test, limit))


def synthesise(digits: Split, limit: int | None = None) -> Split:
    """`COPIES` distortions of each digit: one of every digit first, so a limit covers them evenly."""
    count = len(digits.labels)
    total = min(limit or math.inf, count * COPIES)
    draws = torch.rand(count * COPIES, 6, generator=stream("affnist-synth"))
    index = torch.arange(total)
    images = [_distort(digits.images[chunk % count], draws[chunk]) for chunk in index.split(1000)]
    return Split(torch.cat(images), digits.labels[index % count])


def rotation(degrees: Tensor) -> Tensor:
    """[N] to [N, 2, 2]."""
    cos, sin = degrees.deg2rad().cos(), degrees.deg2rad().sin()
    return torch.stack([cos, -sin, sin, cos], dim=1).view(-1, 2, 2)


def warp(images: Tensor, matrix: Tensor, shift: Tensor, size: tuple[int, int]) -> Tensor:
    """Move the point p of uint8 [N, H, W, C], as (x, y) in pixels from the centre, to `matrix p + shift`."""
    source = (_points(*size) - shift[:, None]) @ matrix.inverse().mT  # [N, pixels, 2]
    grid = (2 * source / torch.tensor([images.shape[2], images.shape[1]])).unflatten(1, size)
    moved = F.grid_sample(images.permute(0, 3, 1, 2).float(), grid, align_corners=False)
    return moved.round().byte().permute(0, 2, 3, 1)


def _distort(digits: Tensor, draws: Tensor) -> Tensor:
    signed = 2 * draws - 1
    shear = torch.eye(2).repeat(len(digits), 1, 1)
    shear[:, 0, 1] = 0.2 * signed[:, 1]
    matrix = rotation(20 * signed[:, 0]) @ shear @ torch.diag_embed(1 + 0.2 * signed[:, 2:4])

    moved = matrix @ _points(*digits.shape[1:3]).T  # [N, 2, pixels]
    blank = digits.flatten(1)[:, None] == 0
    half = (SIDE + 1) / 2 - matrix.abs().sum(2)  # less the reach of bilinear interpolation
    least = -half - moved.masked_fill(blank, SIDE).amin(2)
    most = half - moved.masked_fill(blank, -SIDE).amax(2)
    return warp(digits, matrix, torch.lerp(least, most, draws[:, 4:]), (SIDE, SIDE))


def _points(height: int, width: int) -> Tensor:
    rows, columns = torch.arange(height) - (height - 1) / 2, torch.arange(width) - (width - 1) / 2
    return torch.cartesian_prod(rows, columns).flip(1)


def _read_mat(path: Path) -> Split:
    from scipy.io import loadmat

    try:
        fields = loadmat(path)["affNISTdata"][0, 0]
        pixels, labels = fields["image"], fields["label_int"].ravel()
        if pixels.shape != (SIDE * SIDE, len(labels)) or pixels.min() < 0 or not 1 < pixels.max() <= 255:
            raise ValueError("its images are not 1600 x N values from 0 to 255")
        if not np.isin(labels, range(10)).all():
            raise ValueError("its labels are not digits")
    except Exception as error:  # SciPy raises many kinds on a damaged file
        raise UserError(f"{path} is damaged, or is not an affNIST file: {error}. Replace it.") from error
    images = torch.from_numpy(np.ascontiguousarray(pixels.T, dtype=np.uint8)).view(-1, SIDE, SIDE, 1)
    return Split(images, torch.from_numpy(labels.astype(np.int64)))
