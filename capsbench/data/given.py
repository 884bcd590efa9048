"""Data that is handed over in Python: arrays, tensors, and the data sets of torch and of Hugging Face."""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, Dataset, IterableDataset, Subset

from capsbench.console import quietly
from capsbench.data.arrays import CLASS_NAMES, from_arrays
from capsbench.data.assembly import numbered
from capsbench.data.hugging_face import hugging_face_arrays, is_hugging_face
from capsbench.data.images import stack_pictures
from capsbench.data.roles import BY_DEFAULT, Reading
from capsbench.errors import UserError
from capsbench.files import make_writable_folder, replacing

FORMS = (
    "Data is (images, labels), a torch Dataset of such pairs, two or three of those for the splits, "
    "a Hugging Face data set, or a dict with the keys of an .npz file"
)
SPLITS = {1: ("train",), 2: ("train", "test"), 3: ("train", "val", "test")}


def as_arrays(data: Any, side: int | None = None, reading: Reading = BY_DEFAULT) -> dict[str, np.ndarray]:
    """With the names that they would have in an .npz file. Pictures of several sizes are resized to `side`."""
    if is_hugging_face(data):
        return hugging_face_arrays(data, side, reading)
    if isinstance(data, Mapping) and not any(isinstance(value, Dataset) for value in data.values()):
        return {name: _array(value) for name, value in data.items()}
    parts = _parts(data)
    names = _class_names(next(iter(parts.values())))
    found = {split: _items(part, names) if isinstance(part, Dataset) else part for split, part in parts.items()}
    images = _stacked([own for own, _ in found.values()], side)
    labels = {f"y_{split}": _array(own) for split, (_, own) in found.items()}
    are_indexed = all(np.isin(own, range(len(names))).all() for own in labels.values())
    arrays = {f"x_{split}": own for split, own in zip(found, images, strict=True)} | labels
    return arrays | ({CLASS_NAMES: np.array(names)} if are_indexed else {})


def save_given(data: Any, results_dir: Path, side: int | None, reading: Reading) -> Path:
    """As an .npz file beside the runs, from which workers and later commands read it as any other."""
    arrays = as_arrays(data, side, reading)
    with quietly(True):  # its notices come when the file is read
        from_arrays(arrays, "the data", reading=reading)
    content = hashlib.sha256()
    for key, array in sorted(arrays.items()):
        content.update(f"{key}{array.shape}{array.dtype}".encode() + array.tobytes())
    first = data[0] if isinstance(data, tuple | list) else data
    name = type(first).__name__ if isinstance(first, Dataset) or is_hugging_face(first) else "arrays"
    path = results_dir / "data" / content.hexdigest()[:12] / f"{name}.npz"
    if not path.exists():
        make_writable_folder(path.parent)
        with replacing(path) as file:
            np.savez(file, **dict[str, Any](arrays))
    return path


def are_splits(data: Any) -> bool:
    """Whether this list is what `random_split` gives, and not several data sets."""
    if not (isinstance(data, list) and len(data) in (2, 3) and all(isinstance(part, Subset) for part in data)):
        return False
    indices = [int(index) for part in data for index in part.indices]
    return len({id(part.dataset) for part in data}) == 1 and len(set(indices)) == len(indices)


def _parts(data: Any) -> dict[str, Any]:
    def is_labelled(part: Any) -> bool:
        return isinstance(part, Dataset) or (isinstance(part, tuple) and len(part) == 2)

    if isinstance(data, Mapping) and all(map(is_labelled, data.values())):
        return dict(sorted(data.items(), key=lambda item: "train" not in item[0]))
    if isinstance(data, tuple | list) and len(data) in (2, 3) and all(map(is_labelled, data)):
        return dict(zip(SPLITS[len(data)], data, strict=True))
    if not is_labelled(data):
        raise UserError(f"{FORMS}, not {type(data).__name__}.")
    return {"train": data}


def _class_names(dataset: Any) -> list[str]:
    if isinstance(dataset, ConcatDataset):
        return list(dict.fromkeys(name for part in dataset.datasets for name in _class_names(part)))
    names = np.array(getattr(dataset, "classes", []), dtype=str)  # it may also be a count
    if isinstance(dataset, Subset) and not names.size:
        return _class_names(dataset.dataset)
    return names.tolist() if names.ndim == 1 else []


def _items(dataset: Any, names: Sequence[str]) -> tuple[list[Any], list[Any]]:
    """Its images, and its labels as numbers in `names`."""
    if isinstance(dataset, ConcatDataset):
        parts = [_items(part, names) for part in dataset.datasets]
        return [x for images, _ in parts for x in images], [y for _, labels in parts for y in labels]
    if type(dataset) is Subset and isinstance(dataset.dataset, ConcatDataset):
        images, labels = _items(dataset.dataset, names)
        return [images[n] for n in dataset.indices], [labels[n] for n in dataset.indices]
    with torch.random.fork_rng(devices=[]):  # a random transform is drawn once, and alike each time
        torch.default_generator.manual_seed(0)
        items = list(dataset) if isinstance(dataset, IterableDataset) else [dataset[n] for n in range(len(dataset))]
    if not items or not all(isinstance(item, tuple | list) and len(item) == 2 for item in items):
        raise UserError(f"Each item of {type(dataset).__name__} must be a pair of an image and its label.")
    labels = [_array(label) for _, label in items]
    if names and (own := _class_names(dataset)) and own != names and np.isin(labels, range(len(own))).all():
        labels = numbered([own[label.item()] for label in labels], names)
    return [image for image, _ in items], labels


def _stacked(splits: Sequence[Any], side: int | None) -> list[np.ndarray]:
    if all(isinstance(own, list) and isinstance(next(iter(own), None), Image.Image) for own in splits):
        return stack_pictures(splits, side)
    if any(isinstance(own, list) and len({np.shape(image) for image in own}) > 1 for own in splits):
        raise UserError("The images differ in size. Give the data set a transform that resizes, or no transform.")
    return [np.stack(list(map(_array, own))) if isinstance(own, list) and own else _array(own) for own in splits]


def _array(value: Any) -> np.ndarray:
    array = value.numpy(force=True) if isinstance(value, torch.Tensor) else np.asarray(value)
    return np.array(array.tolist()) if array.dtype == object else array  # as pandas holds names
