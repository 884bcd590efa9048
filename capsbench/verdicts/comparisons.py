"""Paired comparisons of arms, and who leads."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import combinations
from statistics import fmean
from typing import NamedTuple

from capsbench.records.schema import COLLAPSED
from capsbench.settings.study import Study
from capsbench.verdicts.arms import Arm, group
from capsbench.verdicts.pairing import is_alike
from capsbench.verdicts.statistics import BETTER, LEAST_PAIRS, NEGLIGIBLE, UNDECIDED, WORSE, Verdict, judge

RATE_SENSITIVE, PERHAPS_NEGLIGIBLE = "rate-sensitive", "perhaps negligible"


class Comparison(NamedTuple):
    arm: Arm
    control: Arm
    differences: list[float]  # one for each seed
    verdict: Verdict | None = None
    marks: tuple[str, ...] = ()  # beyond the caveats of its arms
    family: int = 1  # how many comparisons its correction ran over
    probe: str | None = None  # None for test accuracy
    strength: float | None = None

    @classmethod
    def of(cls, arm: Arm, control: Arm) -> "Comparison":
        ours, theirs = arm.scores, control.scores
        return cls(arm, control, [ours[seed] - theirs[seed] for seed in ours if seed in theirs])

    @property
    def word(self) -> str | None:
        return self.verdict.word if self.verdict else None

    @property
    def difference(self) -> float | None:
        return fmean(self.differences) if self.differences else None

    @property
    def wording(self) -> str:
        if self.verdict is None:
            is_spoilt = any(COLLAPSED in trouble for trouble in self.troubles)
            return f"no verdict ({', '.join(self.troubles) if is_spoilt else f'under {LEAST_PAIRS} seeds'})"
        word = self.verdict.word
        if word == NEGLIGIBLE:
            word += " gain" if self.verdict.difference > 0 else " loss"
        return f"{word} ({', '.join(self.caveats)})" if self.caveats else word

    @property
    def caveats(self) -> list[str]:
        return sorted({*self.marks, self.arm.caveat, self.control.caveat} - {""})

    @property
    def troubles(self) -> list[str]:
        """The runs on either side that the verdict leaves out."""
        ended = (record for arm in (self.arm, self.control) for record in arm.runs.values() if record.is_final)
        counts = Counter(r.status if r.status == "diverged" else COLLAPSED for r in ended if not r.has_learned)
        return [f"{count} {trouble}" for trouble, count in sorted(counts.items())]


class Standing(NamedTuple):
    """Of the routers that ran under the same settings on one data set."""

    ranked: list[Arm]  # those with enough seeds, best first
    pairs: list[Comparison]  # each against each below it
    leaders: list[Arm]  # the first, and all that were not shown to lie below it

    @property
    def ranks(self) -> dict[Arm, int]:
        """One more than the number that are shown to be better."""
        return {arm: 1 + sum(pair.control is arm and pair.word == BETTER for pair in self.pairs) for arm in self.ranked}

    @property
    def is_tie(self) -> bool:
        """The other leaders lie within the margin of the first."""
        level = [pair for pair in self.pairs if pair.arm is self.ranked[0] and pair.control in self.leaders]
        return bool(level) and all(pair.word != UNDECIDED for pair in level)


def judged(
    comparisons: Sequence[Comparison],
    study: Study,
    family_of: Callable[[Comparison], Hashable] = lambda comparison: comparison.arm.dataset,
    images: int | None = None,
) -> list[Comparison]:
    """With their verdicts."""
    found = list(comparisons)
    for places in group(range(len(found)), lambda place: family_of(found[place])).values():
        family = [found[place] for place in places]
        margin = study.margin_on(family[0].arm.settings.dataset) / 100
        resolution = 1 / (images or max(comparison.arm.test_images for comparison in family))
        folds = [comparison.arm.settings.folds or comparison.control.settings.folds for comparison in family]
        verdicts = judge([comparison.differences for comparison in family], resolution, margin, folds)
        for place, own, verdict in zip(places, family, verdicts, strict=True):
            marks = (*own.marks, *_marks(own, verdict, margin))
            found[place] = own._replace(verdict=verdict, family=len(family), marks=marks)
    return found


def standings(arms: Sequence[Arm], planned: Sequence[Comparison], study: Study) -> list[Standing]:
    """The highest mean is picked after the fact, so Holm's family for a ranking is all its pairs."""
    fields = {tuple(other for other in arms if is_alike(arm, other)): None for arm in arms if arm.settings.has_router}
    found = []
    for field in (field for field in fields if len(field) > 1):
        testable = (arm for arm in field if len(arm.scores) >= LEAST_PAIRS)
        ranked = sorted(testable, key=lambda arm: fmean(arm.scores.values()), reverse=True)
        pairs = judged([Comparison.of(*two) for two in combinations(ranked, 2)], study)
        own = [c for c in planned if c.arm in field and c.control in field]
        beaten = set(_losers([*(pair for pair in pairs if pair.arm is ranked[0]), *own]))
        if len(ranked) > 1:
            found.append(Standing(ranked, pairs, [arm for arm in ranked if arm not in beaten] or ranked[:1]))
    return found


def _losers(comparisons: Iterable[Comparison]) -> Iterable[Arm]:
    return (c.control if c.word == BETTER else c.arm for c in comparisons if c.word in (BETTER, WORSE))


def _marks(comparison: Comparison, verdict: Verdict | None, margin: float) -> Iterable[str]:
    if verdict and verdict.is_real:
        size = abs(verdict.difference)
        moved = max(comparison.arm.rate_effect, comparison.control.rate_effect)
        if size < margin and verdict.word != NEGLIGIBLE:
            yield PERHAPS_NEGLIGIBLE
        if size < moved and comparison.probe is None:
            yield RATE_SENSITIVE
