"""Hugging Face data sets: their objects, Parquet files, and the folders of `save_to_disk`."""

import io
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from capsbench.console import say
from capsbench.data.arrays import CLASS_NAMES, IMAGE_WORDS
from capsbench.data.assembly import numbered
from capsbench.data.images import stack_pictures
from capsbench.data.roles import NO_GROUP, SPLIT_NAMES, Reading, label_rank, role_of, words
from capsbench.errors import UserError, describe, unknown

SAVED = ("dataset_dict.json", "state.json")  # by `save_to_disk`


def is_hugging_face(data: object) -> bool:
    first = _first(data)
    return any(kind.__module__.startswith("datasets.") for kind in type(first).__mro__) and hasattr(first, "features")


def holds_hugging_face(path: Path) -> bool:
    return any((path / name).exists() for name in SAVED) or bool(_parquet_files(path))


def read_hugging_face(path: Path, side: int | None, reading: Reading) -> dict[str, np.ndarray]:
    try:
        import datasets
    except ImportError as error:
        raise UserError(f"Reading {path} needs Hugging Face's library: pip install datasets") from error
    files = _by_split(_parquet_files(path), path)
    with TemporaryDirectory(ignore_cleanup_errors=True) as cache:
        try:
            read = {name: datasets.Dataset.from_parquet(own, cache_dir=cache) for name, own in files.items()}
            data = read or datasets.load_from_disk(str(path))
        except Exception as error:
            raise UserError(f"{path} cannot be read: {describe(error.__cause__ or error)}") from error
        return hugging_face_arrays(data, side, reading)


def hugging_face_arrays(data: Any, side: int | None, reading: Reading) -> dict[str, np.ndarray]:
    """With the names that they would have in an .npz file."""
    splits = _by_role(data if isinstance(data, dict) and len(data) > 1 else {"train": _first(data)})
    features = splits["train"].features
    if not hasattr(splits["train"], "num_rows"):
        raise UserError("A streamed data set has no fixed content. Load it without streaming.")
    if lacking := [name for name in (reading.group, reading.label) if name not in (None, NO_GROUP, *features)]:
        raise unknown("column", str(lacking[0]), features)
    image, label = _column(features, "image"), reading.label or _column(features, "label")
    arrays = dict[str, np.ndarray]()
    images = {}
    names = getattr(features[label], "names", None)
    for split, own in splits.items():
        columns = own.with_format("arrow")[:].to_pydict()  # as stored, so that images are decoded as files are
        if split != "train" and set(columns.get(label, [None])) <= {None, -1}:
            say(f"The split {split} is not used: it has no labels.")
            continue
        if any(isinstance(value, list) for value in columns[label]):
            raise UserError(f"The column {label} gives an image several labels, and each must have one.")
        arrays[f"y_{split}"] = _labels(columns[label], own.features[label], names)
        images[f"x_{split}"] = [_picture(value) for value in columns[image]]
        groups = filter(reading.may_group_by, (n for n in features if n in columns and n not in (image, label)))
        arrays |= {f"{name}_{split}": np.array(columns[name], dtype=str) for name in groups}
    are_arrays = isinstance(images["x_train"][0], list | np.ndarray)
    stacked = map(np.array, images.values()) if are_arrays else stack_pictures(list(images.values()), side)
    arrays |= zip(images, stacked, strict=True)
    return arrays | ({CLASS_NAMES: np.array(names)} if names else {})


def _first(data: Any) -> Any:
    return next(iter(data.values()), None) if isinstance(data, dict) else data


def _parquet_files(path: Path) -> list[Path]:
    """In the folder, or as deep in it as a hub's repository has them."""
    files = [path, *path.glob("*.parquet"), *path.glob("*/*.parquet"), *path.glob("*/*/*.parquet")]
    return sorted(
        f for f in files if f.suffix == ".parquet" and f.is_file() and f.name[0] != "." and f.stem != "metadata"
    )


def _by_split(files: Sequence[Path], root: Path) -> dict[str, list[str]]:
    """A hub names a split by a folder, or by the start of its files' names, and a configuration by a folder."""
    splits: dict[str, list[str]] = {}
    configurations = set()
    for file in files:
        folders = file.relative_to(root).parts[:-1]
        names = [re.sub(r"[-_]?\d{4,}.*", "", file.stem), *reversed(folders)]
        split = next(filter(role_of, names), next(filter(None, names), ""))
        splits.setdefault(split, []).append(str(file))
        configurations.add("/".join(folder for folder in folders if folder != split))
    if not any(map(role_of, splits)):
        return {"train": list(map(str, files))} if files else {}
    if len(configurations) > 1:
        raise UserError(f"{root} holds several configurations: {', '.join(sorted(configurations))}. Give one's folder.")
    return splits


def _by_role(splits: Mapping[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, split in splits.items():
        if (role := SPLIT_NAMES.get(role_of(name) or "")) and found.setdefault(role, split) is split:
            continue
        if role_of(name) in (None, *SPLIT_NAMES):
            raise UserError(f"The splits {', '.join(splits)} are not train, validation and test. Pass those alone.")
        say(f"The split {name} is not used: it has no labels.")
    if "train" not in found:
        raise UserError(f"Of the splits {', '.join(splits)}, none is for training.")
    return {name: found[name] for name in SPLIT_NAMES.values() if name in found}


def _column(features: Mapping[str, Any], what: str) -> str:
    """By its type, or else by its name."""
    kind = {"image": "Image", "label": "ClassLabel"}[what]
    typed = [name for name, feature in features.items() if type(feature).__name__ == kind]
    ranks = {
        n: label_rank(n) if what == "label" else set(words(n)) & IMAGE_WORDS and (len(words(n)),)
        for n in typed or features
    }
    ranked = {name: rank for name, rank in ranks.items() if rank}
    found = typed if len(typed) == 1 else [name for name, rank in ranked.items() if rank == min(ranked.values())]
    if len(found) != 1:
        advice = "Give --label-column." if what == "label" else f"Call it {what}."
        raise UserError(f"Which of the columns {', '.join(found or features)} holds the {what}? {advice}")
    return found[0]


def _labels(values: Sequence[Any], feature: Any, names: list[str] | None) -> np.ndarray:
    if any(value is None or (names and value == -1) for value in values):
        raise UserError("Some images have no label. Filter them out.")
    named = [feature.names[value] for value in values] if hasattr(feature, "names") else values
    return np.array(numbered(named, names) if names else named)


def _picture(value: Any) -> Any:
    """A file, its bytes, or an array."""
    value = (value.get("bytes") or value.get("path")) if isinstance(value, dict) else value
    return Path(value) if isinstance(value, str) else io.BytesIO(value) if isinstance(value, bytes) else value
