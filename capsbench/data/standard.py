"""MNIST, Fashion-MNIST and CIFAR-10, in torchvision's layout, and scikit-learn's digits."""

import pickletools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from capsbench.data.dataset import DIGITS, Dataset, Split, hold_out_test
from capsbench.data.download import Archive

CLOTHES = ("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot")
OBJECTS = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")


def _torchvision_mirrors(name: str) -> Sequence[str]:
    from torchvision import datasets  # slow to import, and needed only for a download

    kind = getattr(datasets, name)
    return kind.mirrors if hasattr(kind, "mirrors") else [kind.url.rpartition("/")[0]]


def _idx_archives(folder: str, *checksums: str) -> tuple[Archive, ...]:
    parts = ("train-images-idx3", "train-labels-idx1", "t10k-images-idx3", "t10k-labels-idx1")
    names = [f"{folder}/raw/{part}-ubyte" for part in parts]
    return tuple(
        Archive(f"{name}.gz", {name: checksum}, lambda: _torchvision_mirrors(folder))
        for name, checksum in zip(names, checksums, strict=True)
    )


MNIST = _idx_archives(
    "MNIST",
    "6bbc9ace898e44ae57da46a324031adb",
    "a25bea736e30d166cdddb491f175f624",
    "2646ac647ad5339dbf082846283269ea",
    "27ae3e4e09519cfbb04c329615203637",
)
FASHION_MNIST = _idx_archives(
    "FashionMNIST",
    "f4a8712d7a061bf5bd6d2ca38dc4d50a",
    "9018921c3c673c538a1fc5bad174d6f9",
    "8181f5470baa50b63fa0f6fddb340f0a",
    "15d484375f8d13e6eb1aabb0c3f46965",
)
CIFAR10 = Archive(
    "cifar-10-python.tar.gz",
    {
        "cifar-10-batches-py/data_batch_1": "c99cafc152244af753f735de768cd75f",
        "cifar-10-batches-py/data_batch_2": "d4bba439e000b95fd0a9bffe97cbabec",
        "cifar-10-batches-py/data_batch_3": "54ebc095f3ab1f0389bbae665268c751",
        "cifar-10-batches-py/data_batch_4": "634d18415352ddfa80567beed471001a",
        "cifar-10-batches-py/data_batch_5": "482c414d41f54cd18b22e5b47cb7c3cb",
        "cifar-10-batches-py/test_batch": "40351d587109b95175f43aff81a1287e",
    },
    lambda: _torchvision_mirrors("CIFAR10"),
)


def load_mnist(data_dir: Path) -> Dataset:
    return Dataset(DIGITS, *_idx_splits(MNIST, data_dir))


def load_fashion_mnist(data_dir: Path) -> Dataset:
    return Dataset(CLOTHES, *_idx_splits(FASHION_MNIST, data_dir))


def load_cifar10(data_dir: Path) -> Dataset:
    *train, test = [_cifar_batch(CIFAR10.read(data_dir, name)) for name in CIFAR10.files]
    return Dataset(OBJECTS, Split(*map(torch.cat, zip(*train, strict=True))), test)


def load_digits(data_dir: Path) -> Dataset:
    """The 8 px digits, enlarged to 20 px and centred on 24."""
    from sklearn import datasets

    digits = datasets.load_digits()
    large = F.interpolate(torch.from_numpy(digits.images)[:, None], size=20, mode="bilinear")
    images = (F.pad(large, (2, 2, 2, 2)) * 15.9371).round().byte()  # 16 grey levels; no value lands on a half
    return Dataset(DIGITS, *hold_out_test(Split(images.permute(0, 2, 3, 1), torch.tensor(digits.target).long())))


def _idx_splits(archives: Sequence[Archive], data_dir: Path) -> tuple[Split, Split]:
    files = [archive.read(data_dir, *archive.files) for archive in archives]
    train, test = (
        Split(_tensor(images[16:]).view(-1, 28, 28, 1), _tensor(labels[8:]).long())
        for images, labels in (files[:2], files[2:])
    )
    return train, test


def _cifar_batch(content: bytes) -> Split:
    """Reads the pickle's literals without running it. The MD5 has fixed where they lie."""
    literals = [value for op, value, _ in pickletools.genops(content) if op.name.endswith(("STRING", "BININT1"))]
    start = literals.index("labels") + 1
    pixels = max((value for value in literals if isinstance(value, str)), key=len)
    images = _tensor(pixels.encode("latin-1")).view(-1, 3, 32, 32).permute(0, 2, 3, 1).contiguous()
    return Split(images, torch.tensor(literals[start : start + len(images)]))


def _tensor(content: bytes) -> Tensor:
    return torch.from_numpy(np.frombuffer(content, np.uint8).copy())
