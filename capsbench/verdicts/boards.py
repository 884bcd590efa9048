"""A suite's rows, ordered by their mean gain over the baseline. Significance marks ties, and never sets a rank."""

from collections.abc import Mapping
from itertools import combinations
from statistics import fmean
from typing import NamedTuple

from capsbench.verdicts.arms import Arm, group
from capsbench.verdicts.contrasts import contrast, contrast_of
from capsbench.verdicts.statistics import LEAST_SEEDS, Estimate, judge, weighted_sum
from capsbench.verdicts.studies import JudgedStudy

ByDataset = Mapping[str, Arm]


class Place(NamedTuple):
    rank: int
    gain: Estimate | None  # None for the baseline itself, and while that lacks its runs
    level_with: list[str]  # the rows that it is not shown to differ from


class Board(NamedTuple):
    kind: str  # empty if the study has only one
    rows: dict[str, ByDataset]  # by label
    places: dict[str, Place]  # of the rows that have enough seeds on every data set, best first


def kind_of(arm: Arm) -> str:
    """No rank spans two kinds."""
    if arm.settings.is_pretrained:
        return "pretrained features"
    return "scenes" if arm.settings.input == "capsules" or arm.settings.scenes else "single images"


def boards(study: JudgedStudy) -> list[Board]:
    kinds, found = group(study.arms, kind_of), []
    for kind, arms in kinds.items():
        rows: dict[str, ByDataset] = {
            label: {arm.dataset: arm for arm in own} for label, own in group(arms, lambda arm: arm.label).items()
        }
        found.append(Board(kind if len(kinds) > 1 else "", rows, _places(rows, study)))
    return found


def _places(rows: Mapping[str, ByDataset], study: JudgedStudy) -> dict[str, Place]:
    datasets = {dataset for row in rows.values() for dataset in row}
    means = {
        label: fmean(fmean(arm.scores.values()) for arm in row.values())
        for label, row in rows.items()
        if row.keys() == datasets and all(len(arm.scores) >= LEAST_SEEDS for arm in row.values())
    }
    order = sorted(means, key=means.__getitem__, reverse=True)
    pairs = list(combinations(order, 2))
    verdicts = judge([_gain(rows[a], rows[b]) for a, b in pairs], study.statement.margin / 100) if pairs else []
    level = [{*pair} for pair, verdict in zip(pairs, verdicts, strict=True) if not (verdict and verdict.is_real)]
    return {
        label: Place(
            1 + sum(mean > means[label] for mean in means.values()),
            _gain(rows[label], rows[study.baseline]) if study.baseline in means.keys() - {label} else None,
            [other for other in order if {label, other} in level],
        )
        for label in order
    }


def _gain(ours: ByDataset, theirs: ByDataset) -> Estimate:
    """The mean over the data sets. Where a seed draws their worlds, its runs on them are not independent."""
    arms = [row[name] for name in ours for row in (ours, theirs)]
    if all(arm.settings.redraw for arm in arms):
        weights, images = [1 / len(ours), -1 / len(ours)] * len(ours), sum(arm.test_images for arm in ours.values())
        return contrast_of([arm.scores for arm in arms], weights, arms, images)
    return weighted_sum([contrast([ours[name], theirs[name]], [1, -1]) for name in ours], [1 / len(ours)] * len(ours))
