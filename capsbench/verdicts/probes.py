"""Accuracy under probes, and a study's comparisons repeated on it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from capsbench.probes.results import probe_version
from capsbench.records.schema import Record
from capsbench.verdicts.arms import Arm
from capsbench.verdicts.comparisons import Comparison, judged
from capsbench.verdicts.contrasts import contrast_of
from capsbench.verdicts.studies import JudgedStudy

ATTACK_UNIT, ONE_ATTACK, STRONGEST = "epsilon", "one attack", "strongest attack"
ON_VOTES = "vote-attack"  # which a network with no router cannot be given


class ProbeGroup(NamedTuple):
    """What one table shows: the lowest accuracy under some probes, most often only one."""

    name: str
    probes: frozenset[str]
    unit: str
    images: int
    code: str

    @property
    def is_one_attack(self) -> bool:
        return self.unit == ATTACK_UNIT and len(self.probes) == 1

    def accuracies(self, record: Record) -> dict[float, dict[str, float]]:
        """By strength and probe."""
        found = defaultdict[float, dict[str, float]](dict)
        for result in record.probes:
            if result.probe in self.probes and (result.images, result.code) == (self.images, self.code):
                for point in result.points:
                    if point.accuracy is not None:
                        found[point.strength][result.probe] = point.accuracy
        return dict(sorted(found.items()))

    def curve(self, record: Record) -> dict[float, float]:
        return {strength: min(found.values()) for strength, found in self.accuracies(record).items()}

    def scores(self, arms: Sequence[Arm], strength: float) -> list[dict[int, float]]:
        """Each arm's, by seed. A run is left out if it lacks a probe that another had, and that applies to it."""
        found = [{r.settings.seed: self.accuracies(r).get(strength, {}) for r in arm.done} for arm in arms]
        tried = {probe for side in found for own in side.values() for probe in own}
        needs = [tried if arm.settings.has_router else tried - {ON_VOTES} for arm in arms]
        return [
            {seed: min(own.values()) for seed, own in side.items() if own and needed <= own.keys()}
            for side, needed in zip(found, needs, strict=True)
        ]


def probe_groups(arms: Iterable[Arm]) -> list[ProbeGroup]:
    """One for each probe that gave an accuracy; and first, for the strongest attack."""
    results = (result for arm in arms for record in arm.done for result in record.probes)
    units = {result.key: result.unit for result in results if any(p.accuracy is not None for p in result.points)}
    attacks, present = defaultdict[tuple[int, str], set[str]](set), probe_version()
    for (probe, images, code), unit in sorted(units.items()):
        attacks[images, code] |= {probe} if unit == ATTACK_UNIT else set()
    groups = [ProbeGroup(STRONGEST, frozenset(own), ATTACK_UNIT, *key) for key, own in attacks.items() if len(own) > 1]
    groups += [ProbeGroup(probe, frozenset({probe}), unit, n, code) for (probe, n, code), unit in sorted(units.items())]
    return [
        own if own.code == present else own._replace(name=f"{own.name} (earlier code {own.code})") for own in groups
    ]


def compare_under(probes: ProbeGroup, study: JudgedStudy) -> list[Comparison]:
    """All the routers and strengths of a data set are one family for Holm's correction."""
    pairs = [pair for planned in study.comparisons for pair in _pairs(probes, planned.arm, planned.control)]
    return judged(pairs, study.statement)


def _pairs(probes: ProbeGroup, arm: Arm, control: Arm) -> Iterator[Comparison]:
    marks = (ONE_ATTACK,) if probes.is_one_attack else ()
    for strength in sorted({strength for record in arm.done for strength in probes.accuracies(record)}):
        estimate = contrast_of(probes.scores([arm, control], strength), [1, -1], [arm, control], probes.images)
        if estimate.seeds:
            yield Comparison(arm, control, estimate, marks=marks, probe=probes.name, strength=strength)
