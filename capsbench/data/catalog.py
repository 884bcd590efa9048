"""Every data set by name: its files, how to load it, and the hash of its content."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from capsbench.data import affine, standard
from capsbench.data.arrays import load_npz
from capsbench.data.dataset import Dataset, content_hash
from capsbench.data.download import Archive, fetch
from capsbench.data.folders import load_folder
from capsbench.errors import UserError
from capsbench.settings.schema import Settings, digest


class Entry(NamedTuple):
    archives: Callable[[Path], Sequence[Archive]]
    load: Callable[[Path], Dataset]


CATALOG = {
    "mnist": Entry(lambda _: standard.MNIST, standard.load_mnist),
    "affnist": Entry(lambda folder: [affine.affnist_archive(folder), *standard.MNIST], affine.load_affnist),
    "affnist-synth": Entry(lambda _: standard.MNIST, affine.load_affnist_synth),
    "fashion-mnist": Entry(lambda _: standard.FASHION_MNIST, standard.load_fashion_mnist),
    "cifar10": Entry(lambda _: [standard.CIFAR10], standard.load_cifar10),
    "multimnist": Entry(
        lambda _: standard.MNIST, lambda folder: replace(standard.load_mnist(folder), canvas=36, objects=2)
    ),
    "digits": Entry(lambda _: [], standard.load_digits),
}


def load_dataset(settings: Settings, data_dir: Path) -> Dataset:
    """Fetches what is missing and verifies every file. The next run on the same data gets it from memory."""
    if settings.data_path:
        return _load_own(Path(settings.data_path), settings.image_size)
    return load_builtin(settings.dataset, data_dir)


@lru_cache(maxsize=len(CATALOG))
def load_builtin(name: str, data_dir: Path) -> Dataset:
    for archive in CATALOG[name].archives(data_dir):
        fetch(archive, data_dir)
    return CATALOG[name].load(data_dir)


def is_present(settings: Settings, data_dir: Path) -> bool:
    """Whether the data set can be loaded without fetching anything."""
    if settings.data_path:
        return Path(settings.data_path).exists()
    return all(archive.is_unpacked(data_dir) for archive in CATALOG[settings.dataset].archives(data_dir))


def pinned_hash(settings: Settings, data_dir: Path) -> str | None:
    """Where published checksums fix the content, its hash is known without the files."""
    archives = [] if settings.data_path else CATALOG[settings.dataset].archives(data_dir)
    checksums = [checksum for archive in archives for checksum in archive.files.values()]
    return digest([settings.dataset, checksums]) if checksums and all(checksums) else None


def data_hash(settings: Settings, data_dir: Path) -> str:
    return pinned_hash(settings, data_dir) or _loaded_hash(load_dataset(settings, data_dir))


@lru_cache(maxsize=4)
def _load_own(path: Path, side: int | None) -> Dataset:
    if not path.exists():
        raise UserError(f"The data set {path} does not exist.")
    dataset = load_folder(path, side) if path.is_dir() else load_npz(path, side)
    if not len(dataset.test.labels):
        raise UserError(f"{path} has one image in each class, which leaves none for testing.")
    return dataset


@lru_cache(maxsize=4)
def _loaded_hash(dataset: Dataset) -> str:
    distorted = [dataset.affine(None)] if dataset.affine else []
    return digest([dataset.classes, content_hash(dataset.train, dataset.test, *distorted)])
