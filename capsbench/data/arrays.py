"""A user's data set as arrays, as an .npz file holds them."""

import hashlib
import math
import re
import zipfile
import zlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from capsbench.console import say
from capsbench.data.assembly import Division, Labelled, divide
from capsbench.data.capsules import CAPSULES, as_capsules, holds_capsules, scene_labels, truth_in, wholes_in
from capsbench.data.dataset import Dataset
from capsbench.data.pixels import BYTES, Range, extent, notice_clipping, scale_for, to_levels
from capsbench.data.roles import (
    BY_DEFAULT,
    TEST,
    TRAIN,
    UNGROUP,
    VALIDATION,
    Reading,
    chosen_group,
    group_rank,
    role_of,
    words,
)
from capsbench.errors import UserError
from capsbench.limits import require_memory

CLASS_NAMES = "capsbench_classes"  # for labels that are numbers
CHANNELS = "channels"  # "first" or "last", for images whose shape does not tell
LABEL_WORDS = {"y", "label", "labels", "target", "targets"}
IMAGE_WORDS = {"x", "image", "images", "img", "imgs", "data", "inputs", CAPSULES}
CHUNK = 256


def load_npz(path: Path, side: int | None, reading: Reading = BY_DEFAULT) -> Dataset:
    group = reading.group
    try:
        with zipfile.ZipFile(path) as archive:
            require_memory(path, sum(entry.file_size for entry in archive.infolist()), "Use fewer images.")
        with np.load(path, allow_pickle=False) as file:
            pairs = (name for pair in _pairs(file, path).values() for name in pair)
            wanted = {CLASS_NAMES, CHANNELS, *wholes_in(file).values(), *pairs, *_groups_in(file, group).values()}
            arrays = {name: file[name] for name in file if name in wanted}
            for name in () if group else (name for name in file if group_rank(name) is not None):
                with suppress(ValueError):  # it is pickled
                    arrays[name] = file[name]
            if unused := [name for name in file if name not in arrays]:
                say(f"{path.name} also holds {', '.join(unused)}: not used, for lack of labels or of a split.")
    except UserError:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError) as error:
        raise UserError(f"{path} is not an .npz file of plain arrays: {error}.") from error
    return from_arrays(arrays, path, side, reading)


def is_capsules_file(path: Path) -> bool:
    """By its arrays' names alone."""
    with suppress(OSError, zipfile.BadZipFile, UserError), zipfile.ZipFile(path) as archive:
        return holds_capsules(_pairs((name.removesuffix(".npy") for name in archive.namelist()), path)[TRAIN])
    return False


def from_arrays(
    arrays: dict[str, np.ndarray], path: Path | str, side: int | None = None, reading: Reading = BY_DEFAULT
) -> Dataset:
    inputs, parts, pairs = {}, {}, _pairs(arrays, path)
    are_capsules = holds_capsules(pairs[TRAIN])
    columns = {name: own for name, own in arrays.items() if own.shape == arrays[pairs[TRAIN][1]].shape[:1]}
    group = chosen_group(
        reading, {_without_split(name): own for name, own in columns.items() if role_of(name) in (None, TRAIN)}
    )
    noun = "scenes" if are_capsules else "images"
    for role, (x_name, y_name) in pairs.items():
        x, what = arrays[x_name], f"{x_name} in {path}"
        x = as_capsules(x, what) if are_capsules else _channels_last(x, what, str(arrays.get(CHANNELS, "")))
        y = (scene_labels if are_capsules else _labels)(arrays[y_name], f"{y_name} in {path}")
        if len(x) != len(y):
            raise UserError(f"{x_name} in {path} has {len(x):,} {noun} for {len(y):,} labels.")
        if role != TRAIN and set(y.flat) == {-1}:
            say(f"{x_name} is not used: all its labels are -1.")
            continue
        extent(x, f"{x_name} in {path}")
        groups = arrays.get(_groups_in(arrays, group).get(role, ""))
        if group and (groups is None or groups.shape != (len(y),)):
            raise UserError(f"{path} needs an array {group}, with one value for each {role} image. {UNGROUP}")
        contents = [hashlib.sha256(one.astype(np.float32).tobytes()).digest() for one in x]
        inputs[role] = x
        parts[role] = Labelled(x_name, y, contents, None if groups is None else groups.astype(str).tolist())
    if len({x.shape[1:] for x in inputs.values()}) > 1:
        raise UserError(f"The {noun} of the splits in {path} differ in shape.")

    division = divide(parts, path, group, reading.as_given)
    if are_capsules:
        dataset = division.dataset(torch.from_numpy(np.concatenate(list(inputs.values()))), None)
        return replace(dataset, truth=truth_in(arrays, inputs, division, path))
    if CLASS_NAMES in arrays:
        division = division._replace(classes=[arrays[CLASS_NAMES][int(label)] for label in division.classes])
    return _of_images(list(inputs.values()), division, path, side)


def _of_images(images: Sequence[np.ndarray], division: Division, path: Path | str, side: int | None) -> Dataset:
    if side:
        require_memory(path, sum(len(x) * x.shape[3] for x in images) * side**2, "Use a smaller --image-size.")
    extents = [pair for x in images for pair in zip(x.min((1, 2, 3)).tolist(), x.max((1, 2, 3)).tolist(), strict=True)]
    scale = scale_for(extents[index] for index in division.members[TRAIN].tolist())
    if all(x.dtype == np.uint8 for x in images) and scale != (0, 1):
        scale = BYTES
    notice_clipping(extents, scale)
    return division.dataset(torch.cat([as_bytes(x, scale, side) for x in images]), None if scale == BYTES else scale)


def _without_split(name: str) -> str:
    return re.sub(r"(?i)^train(ing)?[-_ ]|[-_ ]train(ing)?$", "", name)


def _groups_in(names: Iterable[str], group: str | None) -> dict[str, str]:
    """The name of each split's array, such as `patient` or `patient_train`."""
    others = {name: name.replace(group, "", 1) for name in names if group and group in name}
    return {role_of(rest) or TRAIN: name for name, rest in others.items() if not rest or role_of(rest)}


def _pairs(names: Iterable[str], path: Path | str) -> dict[str, tuple[str, str]]:
    """For each split that has both, the names of its images and of its labels."""
    found: dict[tuple[str | None, bool], list[str]] = {}
    for name in (names := list(names)):
        if (own := set(words(name))) & (LABEL_WORDS | IMAGE_WORDS) and len(own) <= 1 + bool(role_of(name)):
            found.setdefault((role_of(name), bool(own & LABEL_WORDS)), []).append(name)
    pairs = {}
    for role in (TRAIN if (TRAIN, False) in found else None, VALIDATION, TEST):
        images, labels = (found.get((role, is_label), []) for is_label in (False, True))
        if images and labels and len(images + labels) > 2:
            raise UserError(f"{path} can be read in several ways: it holds {', '.join(images + labels)}.")
        if images and labels:
            pairs[role or TRAIN] = images[0], labels[0]
    if TRAIN not in pairs:
        raise UserError(
            f"{path} holds {', '.join(names) or 'nothing'}, but needs x and y, or images and labels; "
            "for splits, such as x_train, y_train, x_test and y_test."
        )
    return pairs


def _channels_last(images: np.ndarray, what: str, channels: str) -> np.ndarray:
    """Signals are images of one row. Channels are 1 or 3, or else the axis that is no side of a square."""
    if images.ndim not in (2, 3, 4) or not images.size:
        raise UserError(f"{what} must be N x H x W, or have its channels first or last.")
    if images.ndim == 2 and any(c * math.isqrt(images.shape[1] // c) ** 2 == images.shape[1] for c in (1, 3)):
        raise UserError(f"{what} may be flattened images, or signals. Reshape it to N x H x W, or to N x 1 x L.")
    if images.ndim < 4:
        return images.reshape(len(images), -1, images.shape[-1], 1)
    first, middle, last = images.shape[1:]
    readings = {"last": last in (1, 3), "first": first in (1, 3)}
    if not any(readings.values()):
        readings = {"last": first == middle != last, "first": first != middle == last}
    channels = channels or next((name for name, fits in readings.items() if fits), "")
    if channels not in readings:
        raise UserError(
            f"{what} is {' x '.join(map(str, images.shape))}, and its channels may come first or last. "
            f'Say which beside it, as in {CHANNELS}="first".'
        )
    return images.transpose(0, 2, 3, 1) if channels == "first" else images


def _labels(labels: np.ndarray, what: str) -> np.ndarray:
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    elif labels.ndim == 2 and np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all():
        labels = labels.argmax(1)
    if labels.ndim != 1 or (labels.dtype.kind == "f" and (labels % 1 != 0).any()):
        raise UserError(f"{what} must hold one class for each image: a whole number, a name or a one-hot row.")
    return labels.astype(str if labels.dtype.kind in "SU" else np.int64)


def as_bytes(images: np.ndarray, scale: Range, side: int | tuple[int, int] | None) -> Tensor:
    def convert(start: int) -> Tensor:
        chunk = torch.from_numpy(to_levels(images[start : start + CHUNK], scale)).permute(0, 3, 1, 2)
        if side:
            chunk = F.interpolate(chunk, size=side, mode="bilinear", antialias=True)
        return chunk.round().byte().permute(0, 2, 3, 1)

    return torch.cat([convert(start) for start in range(0, len(images), CHUNK)])
