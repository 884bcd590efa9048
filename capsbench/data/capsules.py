"""A user's data that is capsules already, such as keypoints or features, as an .npz file holds them."""

import hashlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from capsbench.data.assembly import Labelled, divide
from capsbench.data.dataset import Dataset, Truth
from capsbench.data.roles import TEST, TRAIN, role_of, words
from capsbench.errors import UserError

CAPSULES, WHOLES = "capsules", "wholes"
MOST_DIMENSIONS = 1024


def holds_capsules(names: Iterable[str]) -> bool:
    return any(CAPSULES in words(name) for name in names)


def wholes_in(names: Iterable[str]) -> dict[str, str]:
    """The name of each split's array."""
    return {role_of(name) or TRAIN: name for name in names if WHOLES in words(name)}


def from_capsules(
    arrays: Mapping[str, np.ndarray],
    pairs: Mapping[str, tuple[str, str]],
    path: Path | str,
    groups_of: Callable[[str], list[str] | None],
) -> Dataset:
    """`pairs` names each split's capsules [N, I, K] and its labels, [N] or [N, objects]."""
    capsules = {role: _capsules(arrays[x], f"{x} in {path}") for role, (x, _) in pairs.items()}
    labels = {role: _labels(arrays[y], len(capsules[role]), f"{y} in {path}") for role, (_, y) in pairs.items()}
    if len({own.shape[1:] for own in capsules.values()}) > 1:
        raise UserError(f"The capsules of the splits in {path} differ in shape.")
    if len({own.shape[1] for own in labels.values()}) > 1:
        raise UserError(f"The splits in {path} differ in the number of labels that a scene has.")
    classes = np.unique(labels[TRAIN])
    for role, own in labels.items():
        if len(untrained := np.setdiff1d(own, classes)):
            raise UserError(
                f"The class {untrained[0].item()!r} of {path} has {role} scenes, but is missing from training."
            )

    # Splits are drawn by each scene's first label. One that no training scene has first counts as the first class.
    firsts = {
        role: np.where(np.isin(own[:, 0], labels[TRAIN][:, 0]), own[:, 0], labels[TRAIN][0, 0])
        for role, own in labels.items()
    }
    parts = {
        role: Labelled(
            pairs[role][0], firsts[role].tolist(), [hashlib.sha256(scene).digest() for scene in own], groups_of(role)
        )
        for role, own in capsules.items()
    }
    numbers = torch.from_numpy(classes.searchsorted(np.concatenate(list(labels.values()))))
    division = divide(parts, path)._replace(classes=tuple(map(str, classes)), labels=numbers)
    dataset = division.dataset(torch.from_numpy(np.concatenate(list(capsules.values()))), None)

    named = wholes_in(arrays)
    wholes = [
        _wholes(arrays.get(named.get(role, "")), own, classes, f"{named.get(role)} in {path}")
        for role, own in capsules.items()
    ]
    tested = torch.from_numpy(np.concatenate(wholes))[division.members[TEST]]
    return replace(dataset, truth=Truth(tested)) if (tested >= 0).any() else dataset


def _capsules(array: np.ndarray, what: str) -> np.ndarray:
    if array.ndim != 3 or not array.size or array.dtype.kind not in "biuf" or array.shape[2] > MOST_DIMENSIONS:
        raise UserError(
            f"{what} must be numbers, scenes x capsules x dimensions, of at most {MOST_DIMENSIONS:,} dimensions."
        )
    with np.errstate(over="ignore"):
        array = np.ascontiguousarray(array, np.float32)
    if not np.isfinite(array).all():
        raise UserError(f"{what} holds NaN or infinity. Give zeros for a capsule that is absent.")
    return array


def _labels(array: np.ndarray, scenes: int, what: str) -> np.ndarray:
    if array.ndim == 2 and array.shape[1] > 1 and np.isin(array, (0, 1)).all():  # a column for each class
        if len(counts := np.unique(array.sum(1))) > 1 or not counts[0]:
            raise UserError(
                f"{what} gives scenes {counts[0]:g} to {counts[-1]:g} labels. All must have as many, and at least one."
            )
        array = array.nonzero()[1].reshape(len(array), -1)
    if array.ndim not in (1, 2) or len(array) != scenes or (array.dtype.kind == "f" and (array % 1 != 0).any()):
        raise UserError(f"{what} must hold a class, or a row of classes, for each of the {scenes:,} scenes.")
    array = array.reshape(scenes, -1).astype(str if array.dtype.kind in "SU" else np.int64)
    if array.shape[1] > 1 and len(np.unique(array)) == array.shape[1]:
        raise UserError(f"{what} gives every scene every class.")
    if ((ordered := np.sort(array))[:, 1:] == ordered[:, :-1]).any():
        raise UserError(f"{what} names a class twice for one scene.")
    return array


def _wholes(array: np.ndarray | None, capsules: np.ndarray, classes: np.ndarray, what: str) -> np.ndarray:
    """As the classes' numbers. Anything that is no class is -1."""
    if array is None:
        return np.full(capsules.shape[:2], -1)
    if array.shape != capsules.shape[:2]:
        raise UserError(f"{what} must hold a class for each capsule: {' x '.join(map(str, capsules.shape[:2]))}.")
    array = array.astype(str) if classes.dtype.kind == "U" else array
    return np.where(np.isin(array, classes), classes.searchsorted(array), -1)
