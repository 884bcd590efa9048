"""A user's data that is capsules already, such as keypoints or features, as an .npz file holds them."""

from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
import torch

from capsbench.data.assembly import Division
from capsbench.data.dataset import Truth
from capsbench.data.roles import TEST, TRAIN, role_of, words
from capsbench.errors import UserError

CAPSULES, WHOLES = "capsules", "wholes"
MOST_DIMENSIONS = 1024


def holds_capsules(names: Iterable[str]) -> bool:
    return any(CAPSULES in words(name) for name in names)


def wholes_in(names: Iterable[str]) -> dict[str, str]:
    """The name of each split's array."""
    return {role_of(name) or TRAIN: name for name in names if WHOLES in words(name)}


def truth_in(
    arrays: Mapping[str, np.ndarray], capsules: Mapping[str, np.ndarray], division: Division, path: Path | str
) -> Truth | None:
    """`capsules` holds each split's."""
    named, classes = wholes_in(arrays), np.array(division.classes)
    wholes = [
        _wholes(arrays.get(named.get(role, "")), own, classes, f"{named.get(role)} in {path}")
        for role, own in capsules.items()
    ]
    tested = torch.from_numpy(np.concatenate(wholes))[division.members[TEST]]
    return Truth(tested) if (tested >= 0).any() else None


def as_capsules(array: np.ndarray, what: str) -> np.ndarray:
    """float32 [N, I, K]."""
    if array.ndim != 3 or not array.size or array.dtype.kind not in "biuf" or array.shape[2] > MOST_DIMENSIONS:
        raise UserError(
            f"{what} must be numbers, scenes x capsules x dimensions, of at most {MOST_DIMENSIONS:,} dimensions."
        )
    with np.errstate(over="ignore"):
        array = np.ascontiguousarray(array, np.float32)
    if not np.isfinite(array).all():
        raise UserError(f"{what} holds NaN or infinity. Give zeros for a capsule that is absent.")
    return array


def scene_labels(array: np.ndarray, what: str) -> np.ndarray:
    """[N, objects]."""
    if array.ndim == 2 and array.shape[1] > 1 and np.isin(array, (0, 1)).all():  # a column for each class
        if len(counts := np.unique(array.sum(1))) > 1 or not counts[0]:
            raise UserError(
                f"{what} gives scenes {counts[0]:g} to {counts[-1]:g} labels. All must have as many, and at least one."
            )
        array = array.nonzero()[1].reshape(len(array), -1)
    if array.ndim not in (1, 2) or not array.size or (array.dtype.kind == "f" and (array % 1 != 0).any()):
        raise UserError(f"{what} must hold a class, or a row of classes, for each scene.")
    array = array.reshape(len(array), -1).astype(str if array.dtype.kind in "SU" else np.int64)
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
