"""The report in a terminal: the answer on one screen, or the sections that were asked for."""

from collections.abc import Collection, Iterable
from dataclasses import replace

from capsbench.console import command_lines, table_lines, wrapped
from capsbench.report.answers import answers
from capsbench.report.build import Report
from capsbench.report.leaderboard import IN_BRIEF, placing
from capsbench.report.table import BLANK, Table
from capsbench.report.verdicts import STATUS_NOTES
from capsbench.verdicts.studies import JudgedStudy

SCREEN_LINES, FEW_ROWS = 24, 8


def overview_lines(report: Report) -> list[str]:
    begun = dict.fromkeys(study.name for study in report.studies if any(arm.runs for arm in study.arms))
    return [
        "Does routing help?",
        "",
        *_paragraphs(report.overview),
        *_last_lines(report, begun, ["overview", "claims"]),
    ]


def answer_lines(report: Report) -> list[str]:
    """The study that was run last; then, as far as they fit, its comparisons, the overview and the other studies."""

    def order(study: JudgedStudy) -> tuple[bool, float]:
        began = (record.started.timestamp() for arm in study.arms for record in arm.runs.values())
        return any(comparison.verdict for comparison in study.comparisons), max(began, default=0)

    def add(lines: list[str]) -> bool:
        if fits := not shown or len(shown) + len(lines) + 6 < SCREEN_LINES:
            shown.extend([*lines, ""] if lines else [])
        return fits

    shown, left = list[str](), list[str]()
    overview = _paragraphs(report.overview)[:-1]
    for number, study in enumerate(sorted(report.studies, key=order, reverse=True)):
        if not add(lines := _study_lines(study, report)):
            left += [study.name] if lines else []
        elif not number and not (add(_comparison_lines(study, report)) and len(report.studies) == 1):
            add(overview)
    return [*(shown or tables_lines(report.only(["bench"]).tables)), *_last_lines(report, left, report.sections)]


def _last_lines(report: Report, studies: Collection[str], sections: Iterable[str]) -> list[str]:
    notes = [f"More with --study: {', '.join(dict.fromkeys(studies))}."] if studies else []
    notes += [f"Left out: {problem}" for problem in report.problems]
    notes.append(f"More with --section: {', '.join(sections)}, all.")
    return [line for note in notes for line in wrapped(note, "", "  ")]


def entry_lines(report: Report) -> list[str]:
    (study,) = report.studies
    return [*tables_lines(report.leaderboards), *wrapped(f"{report.answers[0].text} {placing(study)}")]


def section_lines(report: Report) -> list[str]:
    paragraphs = [*report.methods, *(f"Left out: {problem}" for problem in report.problems)]
    return [*_paragraphs(report.overview), *tables_lines(report.tables), *_paragraphs(paragraphs)]


def tables_lines(tables: Iterable[Table]) -> list[str]:
    notes = ((table, [line for note in table.notes for line in wrapped(note)]) for table in tables)
    return [line for table, own in notes for line in [*_table_lines(table), *own, ""]]


def _study_lines(study: JudgedStudy, report: Report) -> list[str]:
    """Its answer, and its boards or its accuracies."""
    own = {table.name.partition("-")[0]: table for table in reversed(report.tables) if table.study is study}
    if "accuracy" not in own:
        return []
    if boards := [replace(table, title=table.heading) for table in report.leaderboards if table.study is study]:
        return [*wrapped(study.question), *(line for table in boards for line in ("", *_table_lines(table, IN_BRIEF)))]
    table = own["accuracy"]
    if "assignment" in own and len(table.columns) == 2 and len(table.rows) < FEW_ROWS:
        table = own["assignment"]  # which holds the accuracies too
    said = [f"{own.question} {own.text}" for own in report.answers if own.study == study.name and not own.probe]
    said += [STATUS_NOTES[study.status]] if study.status == "other baseline" else []
    return [*_paragraphs(said), *_table_lines(_with_n_in_header(table))]


def _comparison_lines(study: JudgedStudy, report: Report) -> list[str]:
    lines = []
    for lead, sentences in answers(study, report.benches).items():
        lines += [*wrapped(lead, "", "    "), *(line for text in sentences for line in wrapped(text, "  ", "    "))]
    return lines


def _paragraphs(texts: Iterable[str]) -> list[str]:
    return [line for text in texts for line in [*wrapped(text), ""]]


def _table_lines(table: Table, only: Iterable[str] = ()) -> list[str]:
    """`only` names the columns to show beside its labels."""
    if table.columns[-1] == "Command":
        rows = ([*wrapped(what.text, "# "), *command_lines(command.text)] for what, command in table.rows)
        return [*wrapped(table.title), *(line for row in rows for line in row)]
    asked = (n for n, name in enumerate(table.columns) if not only or n < table.labels or name in only)
    kept = [n for n in asked if any(row[n].text != BLANK for row in table.rows)]
    texts = [[row[n].text for n in kept] for row in table.rows]
    return [*wrapped(table.title, "", "  "), *table_lines([table.columns[n] for n in kept], texts, table.labels)]


def _with_n_in_header(table: Table) -> Table:
    columns, rows = list(table.columns), [list(row) for row in table.rows]
    for number in range(table.labels, len(columns)):
        if len(counts := {row[number].n for row in rows} - {None}) == 1:
            count = f" (n={counts.pop()})"
            columns[number] += count
            for row in rows:
                row[number] = row[number]._replace(text=row[number].text.replace(count, ""))
    return Table(table.name, table.title, columns, rows, table.labels)
