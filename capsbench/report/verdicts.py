"""The tables of verdicts: a study's comparisons, and its routers against each other."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from capsbench.records.schema import Record
from capsbench.report.accuracy import protocol_note
from capsbench.report.table import BLANK, Entry, Table, difference, in_points
from capsbench.settings.wording import typed
from capsbench.verdicts.arms import group
from capsbench.verdicts.comparisons import AFTERWARDS, EXTENDED, PERHAPS_NEGLIGIBLE, RATE_SENSITIVE, Comparison
from capsbench.verdicts.contrasts import are_paired, counts_test_set
from capsbench.verdicts.statistics import MOST_SEEDS
from capsbench.verdicts.studies import JudgedStudy

MOST_NAMED = 4
COLUMNS = ["Data set", "Router", "Against", "Seeds", "Difference", "95% interval", "Holm p", "Verdict"]
MARKS = {
    AFTERWARDS: "Declared afterwards: both sides had results before this comparison and its margin were declared.",
    EXTENDED: "Extended: seeds were added once both sides had results, which makes a false verdict likelier.",
    RATE_SENSITIVE: "Rate-sensitive: a neighbouring learning rate moves validation accuracy by more than this.",
    PERHAPS_NEGLIGIBLE: "Perhaps negligible: the mean lies within the margin, but the true difference may not.",
}
FOLDS_NOTE = "Each seed tests on another fold, so t-tests are paired by seed, with Nadeau and Bengio's correction."
WORLDS_NOTE = "Where each seed draws its own world, t-tests are paired by seed."
PROBES_NOTE = "Under a probe, Welch's test counts the seeds' spread alone."
WELCH_NOTES = {
    True: "Welch's test counts the seeds' spread and the test set's own noise.",
    False: "Welch's test counts the seeds' spread alone where runs did not keep which images they got right.",
}
STATUS_NOTES = {
    "planned": "These are the comparisons that the study declared.",
    "other baseline": "The study did not plan this baseline, so these verdicts are exploratory.",
    "exploratory": "No study planned these comparisons, so they are exploratory, and may change as runs are added.",
}


def verdict_table(study: JudgedStudy) -> Table:
    rows = [[*_row(comparison), *_power(comparison)] for comparison in study.comparisons]
    notes = [
        f"{STATUS_NOTES[study.status]} {_method_note(study.comparisons, study.statement.margin_text)} "
        "To decide: about how many seeds would settle an undecided one. Detectable: the true difference that these "
        "seeds would find 80% of the time. Test set: the part of the interval that more seeds would not shrink.",
        protocol_note(study.arms),
        *_provenance_note(study.comparisons),
    ]
    return Table("verdicts", "Verdicts", [*COLUMNS, "To decide", "Detectable", "Test set"], rows, 3, notes)


def ranking_table(study: JudgedStudy) -> Table:
    """The pairs that the study's own comparisons leave out."""
    made = {frozenset(comparison[:2]) for comparison in study.comparisons}
    pairs = (pair for standing in study.standings for pair in standing.pairs)
    others = [pair for pair in pairs if frozenset(pair[:2]) not in made and {*pair[:2]} <= {*study.arms}]
    method = _method_note(others, study.statement.margin_text)
    note = f"These name a leader or a tie. All pairs count in the correction. {method}"
    return Table("ranking", "Router against router", COLUMNS, list(map(_row, others)), 3, [note])


def probe_verdict_table(comparisons: Sequence[Comparison], margin: str, name: str, title: str) -> Table:
    rows = [[*row[:3], Entry(typed(c.strength)), *row[3:]] for c in comparisons if c.verdict for row in [_row(c)]]
    note = f"All strengths count in the correction. {_method_note(comparisons, margin)}"
    return Table(name, title, [*COLUMNS[:3], "Strength", *COLUMNS[3:]], rows, 4, [note])


def rule_note(comparisons: Sequence[Comparison]) -> str:
    """Which tests gave these their verdicts."""
    notes = dict.fromkeys(_test_of(comparison) for comparison in comparisons if comparison.seeds)
    return " ".join([*notes, "Every run counts: a collapsed one as it scored, and a diverged one as chance."])


def seeds_to_decide(comparison: Comparison) -> str | None:
    seeds = comparison.verdict and comparison.verdict.seeds_to_decide
    return None if not seeds else f"about {seeds}" if seeds < MOST_SEEDS else f"over {MOST_SEEDS - 1}"


def _test_of(comparison: Comparison) -> str:
    if are_paired(comparison[:2]):
        return FOLDS_NOTE if comparison.arm.settings.folds else WORLDS_NOTE
    return PROBES_NOTE if comparison.probe else WELCH_NOTES[counts_test_set(comparison[:2])]


def _row(comparison: Comparison) -> list[Entry]:
    arm, control, estimate, verdict, *_ = comparison
    row = [*map(Entry, (arm.dataset, arm.label, control.label)), Entry(str(estimate.seeds), estimate.seeds)]
    row.append(difference(comparison))
    if verdict is None:
        return [*row, Entry(BLANK), Entry(BLANK), Entry(comparison.wording)]
    p = f"{verdict.p:.3f}" if verdict.p >= 0.001 else "< 0.001"
    return [*row, Entry(in_points(estimate.interval)), Entry(p, verdict.p), Entry(comparison.wording)]


def _power(comparison: Comparison) -> list[Entry]:
    if not (verdict := comparison.verdict):
        return [Entry(BLANK)] * 3
    noise = 100 * 1.96 * comparison.estimate.lasting**0.5
    of_test_set = Entry(f"±{noise:.2f}", noise) if counts_test_set(comparison[:2]) else Entry(BLANK)
    needed = Entry(seeds_to_decide(comparison) or BLANK, verdict.seeds_to_decide)
    return [needed, Entry(f"{100 * verdict.detectable:.2f}", 100 * verdict.detectable), of_test_set]


def _method_note(comparisons: Sequence[Comparison], margin: str) -> str:
    sizes = dict.fromkeys(
        (comparison.family, comparison.arm.dataset) for comparison in comparisons if comparison.verdict
    )
    families = [f"{size} on {', '.join(name for _, name in own)}" for size, own in group(sizes, lambda s: s[0]).items()]
    uneven = ", ".join(dict.fromkeys(comparison.arm.dataset for comparison in comparisons if comparison.arm.is_uneven))
    marks = {mark for comparison in comparisons for mark in comparison.marks}
    notes = [
        f"Differences are in points of accuracy{f', balanced over the classes on {uneven}' if uneven else ''}. "
        f"{rule_note(comparisons)} Equivalent and negligible: shown to lie within the margin of {margin}. "
        "The intervals are uncorrected.",
        *([f"Holm's correction ran over this many comparisons: {'; '.join(families)}."] if families else []),
        *(note for mark, note in MARKS.items() if mark in marks),
    ]
    return " ".join(notes)


def _provenance_note(comparisons: Iterable[Comparison]) -> list[str]:
    """If the runs of any comparison differ in their code, their PyTorch or their hardware."""
    found: dict[str, set[str]] = defaultdict(set)
    for arm, control, *_ in comparisons:
        for name, values in _differences([*arm.done, *control.done]).items():
            found[name] |= values
    named = " and ".join(f"{name} ({_some(values)})" for name, values in sorted(found.items()))
    return [f"Runs that are compared differ in {named}."] if found else []


def _differences(records: Sequence[Record]) -> dict[str, set[str]]:
    values = defaultdict(set)
    for environment in (record.environment for record in records if record.environment):
        values["capsbench's source"].add(environment.code.get("source_sha256", "unknown")[:8])
        values["torch"].add(environment.libraries.get("torch", "unknown"))
        values["hardware"].add(environment.hardware.name)
    return {name: found for name, found in values.items() if len(found) > 1}


def _some(values: set[str]) -> str:
    named = ", ".join(sorted(values)[:MOST_NAMED])
    return f"{named}, and others" if len(values) > MOST_NAMED else named
