"""smallNORB (LeCun, Huang and Bottou 2004): stereo pairs of 50 toys, resized to 48 px and cropped to 32."""

import gzip
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from capsbench import Archive, Dataset, DataSource, Split, Unfamiliar, UserError
from capsbench.data.dataset import Origin

CLASSES = ("animal", "human", "airplane", "truck", "car")
SIDE = 48
INSTANCE, ELEVATION, AZIMUTH = range(3)  # the columns of `info`
TYPES = {0x1E3D4C55: "u1", 0x1E3D4C54: "<i4"}
HOME = ["https://cs.nyu.edu/~ylclab/data/norb-v1.0-small/"]
CHECKSUMS = {
    "5x46789x9x18x6x2x96x96-training-dat": "66054832f9accfe74a0f4c36a75bc0a2",
    "5x46789x9x18x6x2x96x96-training-cat": "23c8b86101fbf0904a000b43d3ed2fd9",
    "5x46789x9x18x6x2x96x96-training-info": "51dee1210a742582ff607dfd94e332e3",
    "5x01235x9x18x6x2x96x96-testing-dat": "e4ad715691ed5a3a5f138751a4ceb071",
    "5x01235x9x18x6x2x96x96-testing-cat": "5aa791cd7e6016cf957ce9bdb93b8603",
    "5x01235x9x18x6x2x96x96-testing-info": "a9454f3864d7fd4bb3ea7fc3eb84924e",
}
UNZIPPED = {
    "5x46789x9x18x6x2x96x96-training-dat": "8138a0902307b32dfa0025a36dfa45ec",
    "5x46789x9x18x6x2x96x96-training-cat": "fd5120d3f770ad57ebe620eb61a0b633",
    "5x46789x9x18x6x2x96x96-training-info": "19faee774120001fc7e17980d6960451",
    "5x01235x9x18x6x2x96x96-testing-dat": "e9920b7f7b2869a8f1a12e945b2c166c",
    "5x01235x9x18x6x2x96x96-testing-cat": "fd5120d3f770ad57ebe620eb61a0b633",
    "5x01235x9x18x6x2x96x96-testing-info": "7c5b871cc69dcadec1bf6a18141f5edc",
}


class SmallNORB(DataSource):
    defaults = {"crop": 32, "shift": 8, "jitter": True, "standardise": "image"}
    column = 8

    familiar: tuple[int, tuple[int, ...]] | None = None  # a column of `info`, and the values that are trained on
    matched_accuracy: float | None = None

    def archives(self, data_dir: Path) -> list[Archive]:
        files = {name: f"smallNORB/smallnorb-{name}.mat.gz" for name in CHECKSUMS}
        return [Archive(file, {file: CHECKSUMS[name]}, HOME, UNZIPPED[name]) for name, file in files.items()]

    def load(self, data_dir: Path) -> Dataset:
        matrices = [read_matrix(archive.read(data_dir, archive.path)) for archive in self.archives(data_dir)]
        (train, info), (test, test_info) = (
            (Split(resized(x), y.long()), z) for x, y, z in (matrices[:3], matrices[3:])
        )
        is_held = info[:, INSTANCE] == info[:, INSTANCE].max()  # views of one toy are too alike to be parted
        seen, test_seen = self._is_familiar(info), self._is_familiar(test_info)
        novel = test.take(~test_seen)
        return Dataset(
            CLASSES,
            train.take(seen & ~is_held),
            test.take(test_seen),
            unfamiliar=Unfamiliar(novel.sample, len(novel.labels), self.matched_accuracy) if self.familiar else None,
            validation=train.take(seen & is_held),
            origin=Origin({"validation": "one training toy of each class"}),
        )

    def _is_familiar(self, info: Tensor) -> Tensor:
        if self.familiar is None:
            return torch.ones(len(info), dtype=torch.bool)
        return torch.isin(info[:, self.familiar[0]], torch.tensor(self.familiar[1]))


def read_matrix(packed: bytes) -> Tensor:
    """Little-endian int32: the type, the rank, and at least three sizes. Then the values."""
    content = gzip.decompress(packed) if packed.startswith(b"\x1f\x8b") else packed
    magic, rank = np.frombuffer(content, "<i4", 2).tolist()
    if magic not in TYPES:
        raise UserError(f"A smallNORB file has the unknown type {magic:#x}.")
    values = np.frombuffer(content, TYPES[magic], offset=4 * (2 + max(3, rank)))
    return torch.tensor(values.reshape(np.frombuffer(content, "<i4", rank, offset=8)))


def resized(pairs: Tensor) -> Tensor:
    """[N, 2, 96, 96] to [N, 48, 48, 2]."""
    chunks = [F.adaptive_avg_pool2d(chunk.float(), SIDE).round().byte() for chunk in pairs.split(1000)]
    return torch.cat(chunks).permute(0, 2, 3, 1).contiguous()
