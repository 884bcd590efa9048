"""Whether routing helps, which router to take and at what cost: in a few sentences, and in one table."""

import re
from collections.abc import Iterator, Sequence
from statistics import median

from capsbench.records.bench import Bench
from capsbench.report.answers import LATE, points, seeds_of, where
from capsbench.report.speed import by_coverage, step_time_ratio
from capsbench.report.table import BLANK, Entry, Table, difference, signed
from capsbench.verdicts.arms import Arm, group
from capsbench.verdicts.contests import Contest
from capsbench.verdicts.statistics import UNDECIDED

UNFAIR = (
    "These runs have the fixed read-out, under which a gain need not be routing's.",
    "These runs are untuned, so other learning rates may change this.",
    "No study planned these comparisons.",
)
MOST_LEADERS = 2  # that a paragraph names
NOTE = (
    "A row for each data set and network, from its fairest study. Routing helps if a router is shown to beat no "
    "routing, after the correction for how many were tried. Gains over no routing are in points of accuracy, with an "
    "uncorrected 95% interval, and the step time is a multiple of that of no routing. A control does not route."
)


def overview(contests: Sequence[Contest], benches: Sequence[Bench]) -> list[str]:
    """A paragraph for each kind of data and network."""
    return [
        " ".join(
            [f"On {kind}, with {network}, {_answer(own)}.", *_advice(own, benches), *_rivals(own), *_cautions(own)]
        )
        for (kind, network), own in group(contests, lambda contest: (contest.kind, contest.network)).items()
    ]


def leaders_table(contests: Sequence[Contest], benches: Sequence[Bench]) -> Table:
    def row(contest: Contest) -> list[Entry]:
        best, cost = contest.best, _cost(contest.best.arm, contest, benches)
        is_open = contest.standing.unranked or any(own.word == UNDECIDED for own in contest.routers)
        control = [f"{own.arm.label}, {signed(100 * own.estimate.mean)}" for own in contest.controls[:1]]
        return [
            *map(Entry, (contest.baseline.dataset, re.sub(r"^(the|a) | network", "", contest.network))),
            Entry("yes" if contest.helps else "not shown" if is_open else "no"),
            Entry(f"{best.arm.label}, of {len(contest.routers)}{' so far' if contest.standing.unranked else ''}"),
            difference(best, with_interval=True),
            Entry(f"{cost:.1f}×", cost) if cost else Entry(BLANK),
            *map(Entry, (", ".join(arm.label for arm in contest.level), "".join(control))),
            Entry(f"{contest.study.name} (n={best.seeds})"),
        ]

    columns = ["Data set", "Network", "Routing helps", "Best router", "Its gain", "Its step time", "Not shown to beat"]
    columns += ["Best control, and its gain", "Study"]
    return Table("leaders", "The best router on each data set", columns, list(map(row, contests)), 2, [NOTE])


def _answer(contests: Sequence[Contest]) -> str:
    helped, others = ([own for own in contests if own.helps == helps] for helps in (True, False))
    seeds = seeds_of([own.best for own in contests])
    if not helped:
        there = _where(others, contests).replace(" all ", " any of ")
        return f"no router is shown to beat the no-routing baseline {there} ({seeds})"
    # Under the fixed read-out, a router's gain need not be its routing's.
    found, lacking = (
        ("routing helps", "is not shown to help")
        if contests[0].fairness[0]
        else ("a router gains", "none is shown to gain")
    )
    rest = f", but {lacking} {_where(others, contests)}" if others else ""
    return f"{found} {_where(helped, contests)}{rest} ({seeds})"


def _advice(contests: Sequence[Contest], benches: Sequence[Bench]) -> Iterator[str]:
    """The routers that gain most, and any cheaper one that they are not shown to beat."""

    def cost(label: str, led: Sequence[Contest]) -> float | None:
        arms = ((own.arm, contest) for contest in led for own in contest.routers if own.arm.label == label)
        return median(found) if (found := [ratio for pair in arms if (ratio := _cost(*pair, benches))]) else None

    settled = [own for own in contests if own.helps and not own.standing.unranked]
    leaders = sorted(group(settled, lambda own: own.best.arm.label).items(), key=lambda own: -len(own[1]))
    for label, led in leaders[:MOST_LEADERS]:
        place = "" if len(led) == sum(own.helps for own in contests) else f" {_where(led, contests)}"
        time = f", at {ratio:.1f}× the step time" if (ratio := cost(label, led)) else ""
        yield f"The best router{place} is {label}, which gains {points([own.best for own in led])}{time}."
        level = set.intersection(*({arm.label for arm in own.level} for own in led))
        level &= set.intersection(*({c.arm.label for c in own.routers if c.word == own.best.word} for own in led))
        if cheaper := sorted((own, name) for name in level if ratio and (own := cost(name, led)) and own < ratio):
            yield f"It is not shown to beat {cheaper[0][1]}, at {cheaper[0][0]:.1f}×."


def _rivals(contests: Sequence[Contest]) -> Iterator[str]:
    def is_ahead(contest: Contest) -> bool:
        best = max(0, *(own.estimate.mean for own in contest.routers))
        return any(own.estimate.mean > best for own in contest.controls)

    for label, own in group(filter(is_ahead, contests), lambda contest: contest.controls[0].arm.label).items():
        yield f"The control {label}, which does not route, scores above every router {_where(own, contests)}."


def _cautions(contests: Sequence[Contest]) -> list[str]:
    marks = {mark for contest in contests for own in contest.routers for mark in own.marks}
    unfair = [text for text, is_fair in zip(UNFAIR, contests[0].fairness, strict=True) if not is_fair]
    return unfair + [text for mark, text in LATE.items() if mark in marks]


def _where(some: Sequence[Contest], among: Sequence[Contest]) -> str:
    return where([contest.baseline.dataset for contest in some], len(among))


def _cost(arm: Arm, contest: Contest, benches: Sequence[Bench]) -> float | None:
    return step_time_ratio(arm, contest.baseline, by_coverage(contest.standing.ranked, benches))
