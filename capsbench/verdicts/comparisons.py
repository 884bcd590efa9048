"""Comparisons of arms, and who leads."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import combinations
from statistics import fmean
from typing import NamedTuple

from capsbench.records.schema import COLLAPSED
from capsbench.settings.study import Study
from capsbench.verdicts.arms import Arm, group
from capsbench.verdicts.contrasts import contrast
from capsbench.verdicts.pairing import is_alike
from capsbench.verdicts.statistics import BETTER, LEAST_SEEDS, NEGLIGIBLE, UNDECIDED, WORSE, Estimate, Verdict, judge

RATE_SENSITIVE, PERHAPS_NEGLIGIBLE = "rate-sensitive", "perhaps negligible"
AFTERWARDS, EXTENDED = "declared afterwards", "extended"


class Comparison(NamedTuple):
    arm: Arm
    control: Arm
    estimate: Estimate  # of the arm's score less the control's
    verdict: Verdict | None = None
    marks: tuple[str, ...] = ()  # beyond the caveats of its arms
    family: int = 1  # how many comparisons its correction ran over
    probe: str | None = None  # None for test accuracy
    strength: float | None = None

    @classmethod
    def of(cls, arm: Arm, control: Arm) -> "Comparison":
        return cls(arm, control, contrast([arm, control], [1, -1]))

    @property
    def seeds(self) -> int:
        """Of the side that has fewer."""
        return self.estimate.seeds

    @property
    def difference(self) -> float | None:
        return self.estimate.mean if self.seeds else None

    @property
    def word(self) -> str | None:
        return self.verdict.word if self.verdict else None

    @property
    def wording(self) -> str:
        word = self.word or "no verdict"
        if word == NEGLIGIBLE:
            word += " gain" if self.estimate.mean > 0 else " loss"
        notes = [*(self.caveats if self.verdict else [f"under {LEAST_SEEDS} seeds"]), *self.troubles]
        return f"{word} ({', '.join(notes)})" if notes else word

    @property
    def caveats(self) -> list[str]:
        return sorted({*self.marks, self.arm.caveat, self.control.caveat} - {""})

    @property
    def troubles(self) -> list[str]:
        """The runs on either side that did not learn. They count all the same."""
        found = []
        for arm in (self.arm, self.control):
            states = Counter(row["status"] for row in arm.rows.values() if not row["learned"])
            found += [
                f"{arm.label} {state.replace('done', COLLAPSED)} at {n} of {len(arm.rows)}"
                for state, n in states.items()
            ]
        return found


class Standing(NamedTuple):
    """Of the routers that ran under the same settings on one data set."""

    ranked: list[Arm]  # those with enough seeds, by their means
    unranked: list[Arm]
    pairs: list[Comparison]  # each against each below it
    leaders: list[Arm]  # the first, and all that were not shown to lie below it; none while a rival is unranked

    @property
    def is_tie(self) -> bool:
        """The other leaders lie within the margin of the first."""
        level = [pair for pair in self.pairs if pair.arm is self.ranked[0] and pair.control in self.leaders]
        return bool(level) and all(pair.word != UNDECIDED for pair in level)


def lateness(arm: Arm, control: Arm) -> tuple[str, ...]:
    """Whether their comparison was planned, or given more seeds, once a difference could be seen."""
    ends = [[record.finished for record in side.runs.values() if record.finished] for side in (arm, control)]
    dates = [list(side.declared.values()) for side in (arm, control)]
    if not all([*ends, *dates]):
        return ()
    seen = max(map(min, ends))
    return (AFTERWARDS,) if max(map(min, dates)) > seen else (EXTENDED,) if max(map(max, dates)) > seen else ()


def judged(
    comparisons: Sequence[Comparison],
    study: Study,
    family_of: Callable[[Comparison], Hashable] = lambda comparison: comparison.arm.dataset,
) -> list[Comparison]:
    """With their verdicts."""
    found = list(comparisons)
    for places in group(range(len(found)), lambda place: family_of(found[place])).values():
        family = [found[place] for place in places]
        margin = study.margin_on(family[0].arm.settings.dataset) / 100
        for place, own, verdict in zip(places, family, judge([c.estimate for c in family], margin), strict=True):
            if verdict and own.arm.settings.folds:  # more of them would hardly shrink the error
                verdict = verdict._replace(seeds_to_decide=None)
            marks = (*own.marks, *_marks(own, verdict, margin))
            found[place] = own._replace(verdict=verdict, family=len(family), marks=marks)
    return found


def standings(arms: Sequence[Arm], planned: Sequence[Comparison], study: Study) -> list[Standing]:
    """The highest mean is picked after the fact, so Holm's family for a ranking is all its pairs."""
    fields = {tuple(other for other in arms if is_alike(arm, other)): None for arm in arms if arm.settings.has_router}
    found = []
    for field in fields:
        unranked = [arm for arm in field if len(arm.scores) < LEAST_SEEDS]
        ranked = sorted((arm for arm in field if arm not in unranked), key=lambda arm: -fmean(arm.scores.values()))
        pairs = judged([Comparison.of(*two) for two in combinations(ranked, 2)], study)
        own = [c for c in planned if c.arm in field and c.control in field]
        beaten = set(_losers([*(pair for pair in pairs if pair.arm is ranked[0]), *own])) - set(ranked[:1])
        if len(ranked) > 1:
            found.append(Standing(ranked, unranked, pairs, [] if unranked else [a for a in ranked if a not in beaten]))
    return found


def _losers(comparisons: Iterable[Comparison]) -> Iterable[Arm]:
    return (c.control if c.word == BETTER else c.arm for c in comparisons if c.word in (BETTER, WORSE))


def _marks(comparison: Comparison, verdict: Verdict | None, margin: float) -> Iterable[str]:
    if verdict and verdict.is_real:
        size = abs(comparison.estimate.mean)
        moved = max(comparison.arm.rate_effect, comparison.control.rate_effect)
        if size < margin and verdict.word != NEGLIGIBLE:
            yield PERHAPS_NEGLIGIBLE
        if size < moved and comparison.probe is None:
            yield RATE_SENSITIVE
