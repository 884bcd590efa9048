"""From the labelled parts of a user's data to its training, validation and test images."""

import re
import unicodedata
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from capsbench.data.dataset import Dataset, Origin, Split, drawn_for_test, drawn_for_validation
from capsbench.data.pixels import Range
from capsbench.data.roles import TEST, TRAIN, UNGROUP, VALIDATION
from capsbench.errors import UserError


class Labelled(NamedTuple):
    origin: str
    labels: Sequence[Any] | np.ndarray  # names or numbers: [N], or [N, objects]
    contents: Sequence[Hashable]  # equal for copies of one image
    groups: Sequence[str] | None = None  # equal for the images of one subject


class Division(NamedTuple):
    """Indices into all the parts' images, one part after another."""

    classes: list[Any]
    labels: Tensor
    members: dict[str, Tensor]
    origin: Origin
    units: Tensor

    def dataset(self, images: Tensor, scale: Range | None, sizes: str = "") -> Dataset:
        splits = {role: Split(images, self.labels).take(index) for role, index in self.members.items()}
        if images.dtype == torch.uint8 and images.amin() == images.amax():
            raise UserError(f"The images of {self.origin.splits[TRAIN]} are all blank: every pixel has one value.")
        units = torch.cat([self.units[self.members[role]] for role in (TRAIN, VALIDATION, TEST) if role in splits])
        origin = self.origin._replace(scale=scale, sizes=sizes)
        names, held = tuple(map(str, self.classes)), splits.get(VALIDATION)
        return Dataset(names, splits[TRAIN], splits[TEST], validation=held, origin=origin, units=units)


def divide(parts: Mapping[str, Labelled], what: object, group: str | None, as_given: bool) -> Division:
    """Validation images serve as the test if there is no other. A drawn split keeps copies and subjects on one side."""
    if len({np.shape(part.labels)[1:] for part in parts.values()}) > 1:
        raise UserError(f"The splits in {what} differ in the number of labels that a scene has.")
    classes = _classes(parts, what)
    labels = torch.from_numpy(np.searchsorted(classes, np.concatenate([part.labels for part in parts.values()])))
    leading = labels.view(len(labels), -1)[:, 0]  # a scene is drawn by its first label
    original = _firsts([content for part in parts.values() for content in part.contents])
    subjects = [subject for part in parts.values() for subject in part.groups or ()]
    for (one, first), (other, second) in combinations(parts.items(), 2):
        if not as_given and (shared := {*(first.groups or ())} & {*(second.groups or ())}):
            raise UserError(
                f"In {what}, the {group} {min(shared)} is in both the {one} and the {other} split. {UNGROUP}"
            )
    units = _joined(original, _firsts(subjects)) if subjects else original

    members = dict(zip(parts, torch.arange(len(labels)).split([len(p.labels) for p in parts.values()]), strict=True))
    origins = {role: part.origin for role, part in parts.items()}
    if TEST not in parts and VALIDATION in parts:
        members[TEST], origins[TEST] = members.pop(VALIDATION), origins.pop(VALIDATION)
    elif TEST not in parts:
        members[TRAIN], members[TEST] = _draw(drawn_for_test, members[TRAIN], leading, units, not subjects)
        origins[TEST] = f"a fixed fifth of {'the groups' if subjects else 'each class'} of {origins[TRAIN]}"
        if not len(members[TEST]):
            advice = f" {UNGROUP}" if subjects else ""
            raise UserError(f"{what} has one {group or 'image'} in each class, which leaves none for testing.{advice}")
    given = sum(map(len, members.values()))
    members = members if as_given else _without_copies(members, original, leading)
    untrained = given - sum(map(len, members.values()))
    origins = {role: origin for role, origin in origins.items() if role in members}
    trained = torch.cat([members[role] for role in members if role != TEST])
    if VALIDATION not in members and len(units[trained].unique()) < len(trained):
        members[TRAIN], members[VALIDATION] = _draw(drawn_for_validation, members[TRAIN], leading, units, not subjects)
    copies = int(torch.isin(original[members[TEST]], original[trained]).sum())
    return Division(classes, labels, members, Origin(origins, copies=copies, group=group, untrained=untrained), units)


def require_trained(labels: Iterable[Any], classes: Iterable[Any], where: str) -> None:
    if untrained := set(labels) - set(classes):
        raise UserError(f"The class {min(untrained)!r} is in {where}, but is missing from training.")


def numbered(named: Sequence[str], classes: Sequence[str]) -> list[int]:
    """Labels are matched by name, as each split may have numbered its classes otherwise."""
    require_trained(named, classes, "the test or validation split")
    return list(map(classes.index, named))


def _classes(parts: Mapping[str, Labelled], what: object) -> list[Any]:
    classes = np.unique(parts[TRAIN].labels).tolist()
    for role, part in parts.items():
        require_trained(np.unique(part.labels).tolist(), classes, f"the {role} split of {what}")
    if len(classes) < 2:
        raise UserError(f"{what} needs at least two classes, and has {len(classes)}.")
    return classes


def refuse_twins(classes: Iterable[str]) -> None:
    spellings: dict[str, str] = {}
    for name in classes:
        bare = re.sub(r"(?<=\w)[-_ ]+(?=\w)|(?<=\w)[.,;:!?'\"]+$", "", unicodedata.normalize("NFKC", name).casefold())
        if (twin := spellings.setdefault(bare, name)) != name:
            raise UserError(f"{twin!r} and {name!r} look like one class. Mend one, or give --exact-labels true.")


def _without_copies(members: dict[str, Tensor], original: Tensor, labels: Tensor) -> dict[str, Tensor]:
    """No test image is trained on, unless that would leave a class with no image."""
    kept = {role: own[~torch.isin(original[own], original[members[TEST]])] for role, own in members.items()}
    if len(labels[kept[TRAIN]].unique()) < len(labels[members[TRAIN]].unique()):
        return members
    return {role: own for role, own in (kept | {TEST: members[TEST]}).items() if len(own)}


def _firsts(keys: Sequence[Hashable]) -> Tensor:
    """For each, where its equal first came."""
    firsts: dict[Hashable, int] = {}
    return torch.tensor([firsts.setdefault(key, number) for number, key in enumerate(keys)])


def _joined(original: Tensor, subject: Tensor) -> Tensor:
    """Two subjects that share an image are one."""
    from scipy.sparse import coo_array  # slow to import, and only subjects need it
    from scipy.sparse.csgraph import connected_components

    ends = np.tile(np.arange(len(original)), 2), torch.cat([original, subject]).numpy()
    links = coo_array((np.ones(len(ends[0])), ends), shape=(len(original),) * 2)
    return _firsts(connected_components(links, directed=False)[1].tolist())


def _draw(
    is_drawn: Callable[[Tensor], Tensor], index: Tensor, labels: Tensor, units: Tensor, may_part: bool
) -> tuple[Tensor, Tensor]:
    """Those that stay and those that are drawn. If all of each class are one image, copies must be parted."""
    distinct = units[index].unique()
    drawn = torch.isin(units[index], distinct[is_drawn(labels[distinct])])
    if may_part and not drawn.any():
        drawn = is_drawn(labels[index])
    return index[~drawn], index[drawn]
