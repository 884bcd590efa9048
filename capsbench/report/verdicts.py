"""Each router against the baseline, paired by seed."""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from capsbench.report.accuracy import protocol_note
from capsbench.report.cells import Cell, group
from capsbench.report.statistics import BETTER, LEAST_PAIRS, SAME, WORSE, Verdict, judge, sampling_error
from capsbench.report.table import BLANK, Entry, Table, signed, slug

NO_VERDICT = f"no verdict (under {LEAST_PAIRS} seeds)"


class Comparison(NamedTuple):
    cell: Cell
    control: Cell
    differences: list[float]
    verdict: Verdict | None = None


def compare(cells: Sequence[Cell], baseline: str) -> list[Comparison]:
    """For the cells of one protocol. Each data set is one family for Holm's correction."""
    comparisons = []
    for column in group((cell for cell in cells if cell.runs), lambda cell: cell.dataset).values():
        pairs = [_pair(cell, control) for cell in column if (control := _control(cell, column, baseline))]
        testable = [pair for pair in pairs if len(pair.differences) >= LEAST_PAIRS]
        verdicts = judge([pair.differences for pair in testable], 1 / _images(testable[0].cell)) if testable else []
        by_cell = {pair.cell: verdict for pair, verdict in zip(testable, verdicts, strict=True)}
        comparisons += [pair._replace(verdict=by_cell.get(pair.cell)) for pair in pairs]
    return comparisons


def verdict_table(comparisons: Sequence[Comparison]) -> Table:
    cells = [comparison.cell for comparison in comparisons]
    columns = ["Data set", "Router", "Against", "Seeds", "Difference", "95% interval", "Holm p", "Verdict"]
    notes = [
        "In points of test accuracy. Paired t-tests over seeds, with Holm's correction within each data set; the "
        "intervals are uncorrected. Detectable: the true difference that these seeds would find 80% of the time. "
        "Test set: the 95% sampling error of one accuracy on a test set of this size.",
        protocol_note(cells),
    ]
    protocol, rows = cells[0].protocol, [_row(comparison) for comparison in comparisons]
    return Table(
        f"verdicts-{slug(protocol)}", f"Verdicts: {protocol}", [*columns, "Detectable", "Test set"], rows, 3, notes
    )


def findings(comparisons: Sequence[Comparison]) -> list[str]:
    """A sentence for each data set."""
    sentences = []
    for dataset in dict.fromkeys(comparison.cell.dataset for comparison in comparisons):
        own = [comparison for comparison in comparisons if comparison.cell.dataset == dataset]
        parts = [
            f"{word.capitalize()}: {', '.join(names)}."
            for word in (BETTER, WORSE, SAME, NO_VERDICT)
            if (names := [_mention(c) for c in own if (c.verdict.word if c.verdict else NO_VERDICT) == word])
        ]
        first = own[0].cell
        small = ", a small network" if first.settings.preset == "quick" else ""
        against = own[0].control.settings.method
        sentences.append(f"{dataset} ({first.protocol}{small}), against {against}. {' '.join(parts)}")
    return sentences


def _control(cell: Cell, column: Sequence[Cell], baseline: str) -> Cell | None:
    """The baseline that shares most of the cell's options, so that only the routing differs."""
    options = cell.fixed_options.items()
    controls = [
        c for c in column if c is not cell and c.settings.method == baseline and c.fixed_options.items() <= options
    ]
    return max(controls, key=lambda control: len(control.fixed_options), default=None)


def _pair(cell: Cell, control: Cell) -> Comparison:
    ours, theirs = cell.accuracies, control.accuracies
    return Comparison(cell, control, [ours[seed] - theirs[seed] for seed in ours if seed in theirs])


def _images(cell: Cell) -> int:
    data = cell.done[0].data
    assert data and data.independent_test_images
    return data.independent_test_images


def _mention(comparison: Comparison) -> str:
    cell, _, differences, _ = comparison
    facts = [f"{signed(100 * fmean(differences))} points"] if differences else []
    return f"{cell.arm} ({', '.join([*facts, f'n={len(differences)}', *_diverged(comparison)])})"


def _diverged(comparison: Comparison) -> list[str]:
    count = sum(
        record.status == "diverged" for cell in (comparison.cell, comparison.control) for record in cell.runs.values()
    )
    return [f"{count} diverged"] if count else []


def _row(comparison: Comparison) -> list[Entry]:
    cell, control, differences, verdict = comparison
    pairs, blank = len(differences), Entry(BLANK)
    row = [Entry(cell.dataset), Entry(cell.arm), Entry(control.arm, cell=control)]
    row.append(Entry(", ".join([str(pairs), *_diverged(comparison)]), pairs))
    if not pairs:
        return [*row, blank, blank, blank, Entry(NO_VERDICT), blank, blank]
    mean, noise = 100 * fmean(differences), 100 * sampling_error(fmean(control.accuracies.values()), _images(control))
    row.append(Entry(signed(mean), mean, n=pairs, cell=cell))
    if verdict is None:
        row += [blank, blank, Entry(NO_VERDICT), blank]
    else:
        low, high = (signed(100 * end) for end in verdict.interval)
        p = f"{verdict.p_holm:.3f}" if verdict.p_holm >= 0.001 else "< 0.001"
        row += [Entry(f"[{low}, {high}]"), Entry(p, verdict.p_holm), Entry(verdict.word, cell=cell)]
        row.append(Entry(f"{100 * verdict.detectable:.2f}", 100 * verdict.detectable))
    return [*row, Entry(f"±{noise:.2f}", noise)]
