"""A suite's routers, ranked with their ties, their cost and the worth of their couplings."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache
from importlib.resources import files
from statistics import fmean, median

from capsbench import __version__
from capsbench.console import listed
from capsbench.records.bench import Bench
from capsbench.report.accuracy import accuracy, protocol_note
from capsbench.report.evidence import evidence_of
from capsbench.report.speed import by_coverage, step_time_ratio
from capsbench.report.table import BLANK, Entry, Table, signed, slug
from capsbench.verdicts.arms import Arm, group
from capsbench.verdicts.statistics import BETTER, LEAST_PAIRS, WORSE
from capsbench.verdicts.studies import JudgedStudy

MARKS = {BETTER: "†", WORSE: "‡"}
BOARDS = {"images": "single images", "capsules": "scenes"}  # by what the data holds. No rank spans both.


def boards(study: JudgedStudy) -> dict[str, JudgedStudy]:
    """The study as it is on each kind of data. With only one kind, that has no name."""
    kinds = group(study.arms, lambda arm: BOARDS[arm.settings.input])
    return {
        kind * (len(kinds) > 1): replace(
            study, arms=arms, standings=[s for s in study.standings if s.ranked[0] in arms]
        )
        for kind, arms in kinds.items()
    }


def ranks(study: JudgedStudy) -> dict[str, int]:
    """By the mean of each router's ranks on the data sets. One that lacks a data set has none."""
    by_router = group((found for standing in study.standings for found in standing.ranks.items()), lambda f: f[0].label)
    means = {name: fmean(r for _, r in own) for name, own in by_router.items() if len(own) == len(study.standings)}
    return {
        name: 1 + sum(other < means[name] for other in means.values()) for name in sorted(means, key=means.__getitem__)
    }


def placing(study: JudgedStudy) -> str:
    """An entrant's rank on each board, in sentences."""
    return " ".join(_placing(board, f" on {kind}" if kind else "") for kind, board in boards(study).items())


def _placing(study: JudgedStudy, where: str) -> str:
    overall, name = ranks(study), study.statement.entrant
    if not (own := [arm.label for arm in study.arms if arm.settings.router == name and arm.label in overall]):
        return f"{name} has no rank{where} until it has {LEAST_PAIRS} seeds on each data set."
    best = min(own, key=overall.__getitem__)
    tied = listed([other for other, rank in overall.items() if rank == overall[best] and other != best])
    return f"{best} ranks {overall[best]} of {len(overall)}{where}{f', tied with {tied}' if tied else ''}."


def relative_times(study: JudgedStudy, benches: Sequence[Bench]) -> dict[Arm, float]:
    """Of each arm's step, over the baseline's, where both were timed."""
    benches = by_coverage(study.arms, benches)
    controls = group(
        (arm for arm in study.arms if arm.settings.method == study.statement.baseline), lambda a: a.dataset
    )
    return {
        arm: ratio
        for arm in study.arms
        if arm.dataset in controls and (ratio := step_time_ratio(arm, controls[arm.dataset][0], benches))
    }


def leaderboard_tables(study: JudgedStudy, benches: Sequence[Bench]) -> list[Table]:
    return [_board_table(board, kind, benches) for kind, board in boards(study).items()]


def _board_table(study: JudgedStudy, kind: str, benches: Sequence[Bench]) -> Table:
    overall, routers = ranks(study), group(study.arms, lambda arm: arm.label)
    waiting = [name for name, own in routers.items() if not any(arm.runs for arm in own)]
    places = {arm: _place(rank, own.ranks.values()) for own in study.standings for arm, rank in own.ranks.items()}
    marks = {c.control: MARKS.get(str(c.word), "") for c in study.comparisons if study.statement.entrant}
    datasets, rows = list(dict.fromkeys(arm.dataset for arm in study.arms)), []
    times = relative_times(study, benches)

    def scored(arm: Arm | None) -> Entry:
        entry = accuracy(arm) if arm else Entry("not run")
        text = entry.text.replace(f" (n={len(arm.seeds)})", "") if arm else entry.text
        return entry._replace(text=f"{text}{marks.get(arm, '')} ({places[arm]})" if arm in places else text)

    for name in sorted(routers.keys() - waiting, key=lambda name: (overall.get(name, len(routers) + 1), name)):
        arms, rank = {arm.dataset: arm for arm in routers[name]}, overall.get(name)
        row = [Entry(_place(rank, overall.values()), rank) if rank else Entry("-")]
        row.append(Entry(name, cite=next(iter(citations([routers[name][0].settings.method])), None)))
        rows.append([*row, *(scored(arms.get(dataset)) for dataset in datasets), *_costs(routers[name], times)])
    seeds = max(len(arm.seeds) for arm in study.arms)
    notes = [
        f"Test accuracy (%): the mean ± the standard deviation over {seeds} seeds. In brackets is the rank on that "
        "data set: one more than the number of routers that are shown to be better, by paired t-tests with Holm's "
        "correction over all pairs. The first column orders the means of those ranks, and = marks a tie.",
        f"Step time: over {study.baseline}'s, as the median over the data sets. Parameters: on {datasets[0]}, without "
        "the decoder. Forced uniform: the change in accuracy on each data set when the trained network's couplings are "
        f"made uniform. {protocol_note(study.arms)}",
    ]
    if not all(record.has_learned for arm in study.arms for record in arm.done):
        notes.append("A collapsed run counts in the mean but not in the tests, which can flatter that router's rank.")
    if entrant := study.statement.entrant:
        notes.append(f"† {entrant} is better, and ‡ worse, after Holm's correction over its comparisons there.")
    notes += [f"Not run yet: {listed(waiting)}."] if waiting else []
    columns = ["Rank", "Router", *datasets, "Step time", "Parameters", "Forced uniform"]
    version = f", version {study.statement.version}" if study.statement.version else ""
    provisional = f" (provisional, since only {study.progress})" if study.progress else ""
    title = f"Leaderboard{f' for {kind}' if kind else ''}{version}{provisional}"
    return Table(slug(f"leaderboard {kind}"), title, columns, rows, 2, notes)


def citations(names: Iterable[str]) -> dict[str, str]:
    """The BibTeX of the built-in routers and data sets among these, by its key."""
    return dict(_references()[name] for name in names if name in _references())


def own_citation(version: int | None) -> str:
    suite = f", leaderboard version {version}" if version else ""
    fields = f"  title = {{capsbench: a Benchmark of Capsule Routing}},\n  note = {{Version {__version__}{suite}}}"
    return f"@misc{{capsbench,\n  key = {{capsbench}},\n{fields}\n}}"


def _place(rank: int, ranks: Iterable[int]) -> str:
    return f"={rank}" if list(ranks).count(rank) > 1 else str(rank)


def _costs(arms: Sequence[Arm], relative: dict[Arm, float]) -> list[Entry]:
    def lost(arm: Arm) -> str:
        changes = [e.uniform_accuracy - e.accuracy for e in evidence_of(arm) if e.uniform_accuracy is not None]
        return signed(100 * fmean(changes), 1) if changes else BLANK

    times = [relative[arm] for arm in arms if arm in relative]
    count = arms[0].done[0].classifier_parameters if arms[0].done else None
    time = Entry(f"{median(times):.2f}×", median(times)) if times else Entry(BLANK)
    return [time, Entry(f"{count:,}", count) if count else Entry(BLANK), Entry(", ".join(map(lost, arms)))]


@cache
def _references() -> dict[str, tuple[str, str]]:
    entries = files("capsbench.report").joinpath("references.bib").read_text(encoding="utf-8").strip().split("\n\n")
    found = (re.match(r"(@\w+\{(\w+),)\n  keywords = \{(.*?)\},(.*)", entry, re.DOTALL) for entry in entries)
    return {match[3]: (match[2], match[1] + match[4]) for match in found if match}
