"""A run's data set: its files, its images, and the hash of its content."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

from capsbench.data.arrays import from_arrays, load_npz
from capsbench.data.assembly import refuse_twins
from capsbench.data.cells import SUFFIXES
from capsbench.data.dataset import Dataset, Split, content_hash
from capsbench.data.download import Archive, fetch
from capsbench.data.folders import load_folder
from capsbench.data.given import as_arrays
from capsbench.data.hugging_face import holds_hugging_face, read_hugging_face
from capsbench.data.photographs import photograph_scenes
from capsbench.data.roles import Reading
from capsbench.data.source import DataSource
from capsbench.data.torchvision_sets import torchvision_splits
from capsbench.errors import UserError, describe
from capsbench.extensions.finding import TORCHVISION, Extension
from capsbench.extensions.loading import load_class
from capsbench.settings.definition import Settings, digest


def load_dataset(settings: Settings, data_dir: Path) -> Dataset:
    """Fetches what is missing and verifies every file. The next run on the same data gets it from memory."""
    if settings.scenes:
        return photograph_scenes(load_dataset(_plain(settings), data_dir), settings.scenes)
    if settings.data_path and settings.data_path.startswith(TORCHVISION):
        return _load_torchvision(settings.data_path, settings.image_size, data_dir)
    if settings.data_path:
        reading = Reading(settings.group, settings.label_column, settings.as_given)
        dataset = _load_own(Path(settings.data_path), settings.image_size, reading)
        if not (settings.exact_labels or settings.data_hash):  # a stored run has its classes
            refuse_twins(dataset.classes)
        return dataset
    return load_source(settings.extension("dataset"), data_dir, settings.as_given)


@lru_cache(maxsize=16)
def load_source(extension: Extension, data_dir: Path, as_given: bool = False) -> Dataset:
    for archive in archives(extension, data_dir):
        fetch(archive, data_dir)
    try:
        loaded = load_class(extension, DataSource)().load(data_dir)
    except (UserError, OSError):
        raise
    except Exception as error:
        raise UserError(f"The {extension.title} fails to load: {describe(error)}") from error
    reading = Reading(as_given=as_given or not extension.source)  # a built-in set stays as it was published
    dataset = loaded if isinstance(loaded, Dataset) else from_arrays(as_arrays(loaded), extension.name, None, reading)
    if (given := "capsules" if dataset.train.is_capsules else "images") != extension.declared("input", "images"):
        raise UserError(
            f'The {extension.title} gives {given}, so its class must say input = "{given}". Images are uint8.'
        )
    return dataset


def forget_own_data() -> None:
    """A user's files may change from one call to the next."""
    _load_own.cache_clear()


def archives(extension: Extension, data_dir: Path) -> Sequence[Archive]:
    return load_class(extension, DataSource)().archives(data_dir)


def is_present(settings: Settings, data_dir: Path) -> bool:
    """Whether the data set can be loaded without fetching anything."""
    if settings.data_path:
        return settings.data_path.startswith(TORCHVISION) or Path(settings.data_path).exists()
    return all(archive.is_unpacked(data_dir) for archive in archives(settings.extension("dataset"), data_dir))


def pinned_hash(settings: Settings, data_dir: Path) -> str | None:
    """Where shipped code and published checksums fix the content, its hash is known without the files."""
    if settings.scenes:
        return (pinned := pinned_hash(_plain(settings), data_dir)) and digest([pinned, settings.scenes])
    extension = settings.extension("dataset")
    files = [] if settings.data_path or extension.source else archives(extension, data_dir)
    checksums = [checksum for archive in files for checksum in archive.files.values()]
    version = [number] if (number := extension.declared("version", 1)) > 1 else []
    return digest([settings.dataset, checksums, *version]) if checksums and all(checksums) else None


def data_hash(settings: Settings, data_dir: Path) -> str:
    if settings.scenes:
        return digest([data_hash(_plain(settings), data_dir), settings.scenes])
    if pinned := pinned_hash(settings, data_dir):
        return pinned
    dataset = load_dataset(settings, data_dir)
    is_scaled = dataset.origin.scale not in (None, (0, 1)) and not settings.as_given  # `predict` scales alike
    content = digest([_hash(dataset), dataset.origin.scale]) if is_scaled else _hash(dataset)
    if dataset.origin.group and dataset.units is not None:
        return digest([content, dataset.units.tolist()])
    has_own_scenes = "dataset" in settings.sources and (dataset.canvas or dataset.objects > 1)
    return digest([content, dataset.canvas, dataset.objects]) if has_own_scenes else content


def _plain(settings: Settings) -> Settings:
    return settings.model_copy(update={"scenes": None})


@lru_cache(maxsize=4)
def _load_own(path: Path, side: int | None, reading: Reading) -> Dataset:
    if not path.exists():
        raise UserError(f"The data set {path} does not exist.")
    if holds_hugging_face(path):
        return from_arrays(read_hugging_face(path, side, reading), path, side, reading)
    if path.is_dir() or path.suffix.lower() in SUFFIXES:
        return load_folder(path, side, reading)
    return load_npz(path, side, reading)


@lru_cache(maxsize=4)
def _load_torchvision(reference: str, side: int | None, data_dir: Path) -> Dataset:
    return from_arrays(
        as_arrays(torchvision_splits(reference, data_dir), side), reference, side, Reading(as_given=True)
    )


@lru_cache(maxsize=16)
def _hash(dataset: Dataset) -> str:
    unfamiliar = [dataset.unfamiliar.take(None)] if dataset.unfamiliar else []
    wholes = Split(dataset.truth.wholes, dataset.test.labels) if dataset.truth else None
    others = filter(None, [dataset.validation, wholes])
    return digest([dataset.classes, content_hash(dataset.train, dataset.test, *unfamiliar, *others)])
