"""A suite's routers, ranked with their ties, their cost and the worth of their couplings."""

import re
from collections.abc import Iterable, Sequence
from functools import cache
from importlib.resources import files
from statistics import fmean, median

from capsbench import __version__
from capsbench.console import listed
from capsbench.records.bench import Bench
from capsbench.report.accuracy import accuracy, protocol_note
from capsbench.report.evidence import evidence_of
from capsbench.report.speed import by_coverage, step_time_ratio
from capsbench.report.table import BLANK, Entry, Table, in_points, signed, slug
from capsbench.report.verdicts import rule_note
from capsbench.settings.names import spoken
from capsbench.verdicts.arms import Arm, group
from capsbench.verdicts.boards import Board, ByDataset, boards
from capsbench.verdicts.statistics import BETTER, LEAST_SEEDS, WORSE
from capsbench.verdicts.studies import JudgedStudy

MARKS = {BETTER: "†", WORSE: "‡"}
IN_BRIEF = GAIN, LEVEL, TIME = "Gain (points)", "Cannot be told from", "Step time"


def placing(study: JudgedStudy) -> str:
    """An entrant's rank on each board, in sentences."""
    entered, sentences = {comparison.arm.label for comparison in study.comparisons}, []
    for kind, rows, places in boards(study):
        where = f" on {kind}" if kind else ""
        if not (best := next((label for label in places if label in entered), None)):
            sentences.append(
                f"{study.statement.entrant} has no rank{where} until it has {LEAST_SEEDS} seeds on each data set."
            )
            continue
        level = f", and is not shown to differ from {listed(names)}" if (names := places[best].level_with) else ""
        lacking = (
            f" The ranks leave out {listed(left)}, for lack of runs."
            if (left := [*sorted(rows.keys() - places)])
            else ""
        )
        sentences.append(f"{best} ranks {places[best].rank} of {len(places)}{where}{level}.{lacking}")
    return " ".join(sentences)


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
    times = relative_times(study, benches)
    return [
        _board_table(board, study, times) for board in boards(study) if any(_has_runs(r) for r in board.rows.values())
    ]


def _board_table(board: Board, study: JudgedStudy, times: dict[Arm, float]) -> Table:
    arms = [arm for row in board.rows.values() for arm in row.values()]
    comparisons = [comparison for comparison in study.comparisons if comparison.arm in arms]
    marks = {c.control: MARKS.get(str(c.word), "") for c in comparisons if study.statement.entrant}
    datasets, seeds = list(dict.fromkeys(arm.dataset for arm in arms)), max(len(arm.seeds) for arm in arms)
    waiting = [label for label, row in board.rows.items() if not _has_runs(row)]

    def scored(arm: Arm | None) -> Entry:
        entry = accuracy(arm) if arm else Entry("not run")
        return entry._replace(text=entry.text.replace(f" (n={seeds})", "") + marks.get(arm, "")) if arm else entry

    rows = []
    for label in dict.fromkeys([*board.places, *sorted(board.rows.keys() - waiting)]):
        own = list(board.rows[label].values())
        rank, gain, level = _standing(board, label)
        if gain.value is not None:
            gain = gain._replace(arm=own[0], against=(*own[1:], *board.rows[study.baseline].values()))
        name = Entry(label, cite=next(iter(citations([own[0].settings.method])), None))
        rows.append([rank, name, gain, level, *map(scored, map(board.rows[label].get, datasets)), *_costs(own, times)])
    baseline = spoken(study.baseline)
    notes = [
        f"Rows are ordered by their gain over {baseline}: the mean over the data sets, with its 95% interval. Beside "
        "it are the ranks that a row is not shown to differ from, after Holm's correction over all pairs. Test "
        f"accuracy (%) is the mean ± the standard deviation over {seeds} seeds. {rule_note(comparisons)}",
        f"Step time is a multiple of that of {baseline}, as the median over the data sets. Parameters are counted on "
        "the first data set, without the decoder. The last column says how much a trained network relies on its "
        f"routing: what it loses, on average, if its couplings are made uniform. {protocol_note(arms)}",
    ]
    if entrant := study.statement.entrant:
        notes.append(f"† {entrant} is better, and ‡ worse, after Holm's correction over its comparisons there.")
    notes += [f"Not run yet: {listed(waiting)}."] if waiting else []
    columns = ["Rank", "Router", GAIN, LEVEL, *datasets, TIME, "Parameters", "Points lost if uniform"]
    version = f", version {study.statement.version}" if study.statement.version else ""
    provisional = " (provisional, since runs are missing)" if any(arm.unfilled for arm in arms) else ""
    title = f"Leaderboard{f' for {board.kind}' if board.kind else ''}{version}{provisional}"
    return Table(slug(f"leaderboard {board.kind}"), title, columns, rows, 2, notes)


def _has_runs(row: ByDataset) -> bool:
    return any(arm.runs for arm in row.values())


def _standing(board: Board, label: str) -> list[Entry]:
    """Its rank, its gain, and the ranks that it is level with, such as `2-4, 7`."""
    if not (place := board.places.get(label)):
        return [Entry("-"), Entry(BLANK), Entry(BLANK)]
    rank, gain, level_with = place
    ranks = sorted({board.places[other].rank for other in level_with})
    spans = group(enumerate(ranks), lambda pair: pair[1] - pair[0]).values()
    level = ", ".join("-".join(dict.fromkeys(map(str, (span[0][1], span[-1][1])))) for span in spans)
    gained = Entry(f"{signed(100 * gain.mean)} {in_points(gain.interval)}", 100 * gain.mean) if gain else Entry("")
    return [Entry(str(rank), rank), gained, Entry(level)]


def citations(names: Iterable[str]) -> dict[str, str]:
    """The BibTeX of the built-in routers and data sets among these, by its key."""
    return dict(_references()[name] for name in names if name in _references())


def own_citation(version: int | None) -> str:
    suite = f", leaderboard version {version}" if version else ""
    fields = f"  title = {{capsbench: a Benchmark of Capsule Routing}},\n  note = {{Version {__version__}{suite}}}"
    return f"@misc{{capsbench,\n  key = {{capsbench}},\n{fields}\n}}"


def _costs(arms: Sequence[Arm], relative: dict[Arm, float]) -> list[Entry]:
    found = (own for arm in arms for own in evidence_of(arm) if not arm.is_control)
    losses = [100 * (own.accuracy - own.uniform_accuracy) for own in found if own.uniform_accuracy is not None]
    lost = Entry(signed(fmean(losses), 1).removeprefix("+"), fmean(losses)) if losses else Entry(BLANK)
    times = [relative[arm] for arm in arms if arm in relative]
    count = arms[0].done[0].classifier_parameters if arms[0].done else None
    time = Entry(f"{median(times):.2f}×", median(times)) if times else Entry(BLANK)
    return [time, Entry(f"{count:,}", count) if count else Entry(BLANK), lost]


@cache
def _references() -> dict[str, tuple[str, str]]:
    entries = files("capsbench.report").joinpath("references.bib").read_text(encoding="utf-8").strip().split("\n\n")
    found = (re.match(r"(@\w+\{(\w+),)\n  keywords = \{(.*?)\},(.*)", entry, re.DOTALL) for entry in entries)
    return {match[3]: (match[2], match[1] + match[4]) for match in found if match}
