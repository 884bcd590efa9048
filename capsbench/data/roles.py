"""What a folder, a file, an array or a column is for, by its name."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from capsbench.console import say

TRAIN, VALIDATION, TEST, UNLABELLED = "training", "validation", "test", "unlabelled"
_WORDS = {
    TRAIN: "train|training|trn|trainval",
    VALIDATION: "val|valid|validation|validate|validating|dev|eval|evaluation",
    TEST: "test|testing|tst|holdout",
    UNLABELLED: "pred|predict|predictions?|unlabell?ed|submission",
}
SPLIT_NAMES = {TRAIN: "train", VALIDATION: "val", TEST: "test"}  # as in an .npz file
LABEL_NAMES = ("label", "labels", "class", "category", "target", "species", "breed", "diagnosis", "dx", "y")
GROUP_NAMES = "patient|subject|participant|person|speaker|writer|user|animal|lesion|case|slide|video|session|group"


def words(name: str) -> list[str]:
    """`seg_train`, `TrainSet` and `train2017` all hold `train`."""
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def role_of(name: str) -> str | None:
    for role, pattern in _WORDS.items():
        if any(re.fullmatch(f"({pattern})(set|data|dataset|images|imgs)?", word) for word in words(name)):
            return role
    return None


def label_rank(name: str) -> tuple[int, int] | None:
    """Of a column whose name says that it holds labels: plainer ones come first."""
    own = words(name)
    return min(((len(own), LABEL_NAMES.index(word)) for word in own if word in LABEL_NAMES), default=None)


def point_out_groups(unused: Mapping[str, Sequence[Any]]) -> None:
    """A split that is drawn would put such a subject on both sides, which flatters any model."""
    for name, values in unused.items():
        is_named = any(re.fullmatch(f"({GROUP_NAMES})(s|id)?", word) for word in words(name))
        if is_named and 1 < len(set(map(str, values))) < len(values):
            say(f"Warning: several images share a {name}. To keep each on one side of the splits, give --group {name}.")
