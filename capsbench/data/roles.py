"""What a folder, a file, an array or a column is for, by its name."""

import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

TRAIN, VALIDATION, TEST, UNLABELLED = "training", "validation", "test", "unlabelled"
_WORDS = {
    TRAIN: "train|training|trn|trainval",
    VALIDATION: "val|valid|validation|validate|validating|dev|eval|evaluation",
    TEST: "test|testing|tst|holdout",
    UNLABELLED: "pred|predict|predictions?|unlabell?ed|submission",
}
SPLIT_NAMES = {TRAIN: "train", VALIDATION: "val", TEST: "test"}  # as in an .npz file
LABEL_NAMES = ("label", "labels", "class", "category", "target", "species", "breed", "diagnosis", "dx", "y")
GROUP_NAMES = "patient subject participant person speaker writer user animal lesion case slide video session group"
NO_GROUP = "none"
UNGROUP = f"If that column names no subjects, give --group {NO_GROUP}."


class Reading(NamedTuple):
    """How a user's data is read."""

    group: str | None = None  # the names of columns
    label: str | None = None
    as_given: bool = False  # its splits stand, whatever images or subjects they share

    def may_group_by(self, column: str) -> bool:
        return column == self.group if self.group else group_rank(column) is not None


BY_DEFAULT = Reading()


def words(name: str) -> list[str]:
    """`seg_train`, `TrainSet` and `train2017` all hold `train`."""
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def role_of(name: str) -> str | None:
    for role, pattern in _WORDS.items():
        if any(re.fullmatch(f"({pattern})(set|data|dataset|images|imgs)?", word) for word in words(name)):
            return role
    return None


def label_rank(name: str, chosen: str | None = None) -> tuple[int, int] | None:
    """Of a column whose name says that it holds labels: plainer ones come first. The user may have `chosen` one."""
    if chosen:
        return (0, 0) if name.casefold() == chosen.casefold() else None
    own = words(name)
    return min(((len(own), LABEL_NAMES.index(word)) for word in own if word in LABEL_NAMES), default=None)


def group_rank(name: str) -> int | None:
    """Of a column whose name says that it holds subjects: a patient comes before their lesions."""
    own = {re.sub("(s|id)$", "", word) for word in words(name)}
    return next((rank for rank, kind in enumerate(GROUP_NAMES.split()) if kind in own), None)


def chosen_group(reading: Reading, unused: Mapping[str, Collection[Any]]) -> str | None:
    """Unless the user says, a column of subjects who have several images. A split that parts them flatters a model."""
    if reading.group or reading.as_given:
        return None if reading.group == NO_GROUP else reading.group
    ranks = {name: rank for name in unused if (rank := group_rank(name)) is not None}
    repeating = [name for name in ranks if 1 < len(set(map(str, unused[name]))) < len(unused[name])]
    return min(repeating, key=ranks.__getitem__, default=None)
