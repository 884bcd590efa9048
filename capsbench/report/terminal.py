"""The report in a terminal: the answer on one screen, or the sections that were asked for."""

from collections.abc import Iterable

from capsbench.console import command_lines, table_lines, wrapped
from capsbench.report.answers import answers
from capsbench.report.build import Report
from capsbench.report.leaderboard import placing
from capsbench.report.table import BLANK, Table
from capsbench.report.verdicts import STATUS_NOTES
from capsbench.verdicts.studies import JudgedStudy

SCREEN_LINES = 24


def answer_lines(report: Report) -> list[str]:
    """Any leaderboard, and a line for each study. Then the one that was run last, and as many others as fit."""

    def order(study: JudgedStudy) -> tuple[bool, float]:
        began = (record.started.timestamp() for arm in study.arms for record in arm.runs.values())
        return any(comparison.verdict for comparison in study.comparisons), max(began, default=0)

    shown, left, is_first = overview_lines(report), [], True
    for study in sorted(report.studies, key=order, reverse=True):
        lines = _study_lines(study, report)
        if not is_first and len(shown) + len(lines) + 4 > SCREEN_LINES:
            left.append(study.name)
        elif lines:
            shown, is_first = [*shown, "", *lines] if shown else lines, False
    shown = shown or tables_lines(report.only(["bench"]).tables)[:-1]
    notes = [f"More with --study: {', '.join(dict.fromkeys(left))}."] if left else []
    notes += [f"Left out: {problem}" for problem in report.problems]
    notes.append(f"More with --section: {', '.join(report.sections)}, all.")
    return [*shown, "", *(line for note in notes for line in wrapped(note, "", "  "))]


def overview_lines(report: Report) -> list[str]:
    lines = [line for table in report.leaderboards for line in (*_table_lines(table), "")]
    answers = report.answers if len(report.answers) > 1 or len(report.studies) > 1 else []
    return (
        [*lines, *(line for answer in answers for line in wrapped(str(answer), "", "    "))] if answers else lines[:-1]
    )


def entry_lines(report: Report) -> list[str]:
    (study,) = report.studies
    return [*tables_lines(report.leaderboards), *wrapped(f"{report.answers[0].text} {placing(study)}")]


def _study_lines(study: JudgedStudy, report: Report) -> list[str]:
    own = {table.name.partition("-")[0]: table for table in reversed(report.tables) if table.study is study}
    if "accuracy" not in own:
        return []
    table = own["accuracy"]
    if "assignment" in own and len(table.columns) == 2:  # on one data set, that holds the accuracies too
        table = own["assignment"]
    lines = [*wrapped(study.statement.question), *_table_lines(_with_n_in_header(table))]
    for lead, sentences in answers(study, report.benches).items():
        lines += ["", *wrapped(lead, "", "    "), *(line for text in sentences for line in wrapped(text, "  ", "    "))]
    if any(comparison.verdict for comparison in study.comparisons):
        unplanned = STATUS_NOTES[study.status] if study.status == "other baseline" else ""
        lines += wrapped(f"The margin is {study.statement.margin_text}. {unplanned}")
    return lines


def section_lines(report: Report) -> list[str]:
    paragraphs = [*report.methods, *(f"Left out: {problem}" for problem in report.problems)]
    return [*tables_lines(report.tables), *(line for text in paragraphs for line in [*wrapped(text), ""])]


def tables_lines(tables: Iterable[Table]) -> list[str]:
    return [line for table in tables for line in [*_table_lines(table), *_note_lines(table), ""]]


def _note_lines(table: Table) -> list[str]:
    return [line for note in table.notes for line in wrapped(note)]


def _table_lines(table: Table) -> list[str]:
    if table.columns[-1] == "Command":
        rows = ([*wrapped(what.text, "# "), *command_lines(command.text)] for what, command in table.rows)
        return [*wrapped(table.title), *(line for row in rows for line in row)]
    kept = [n for n in range(len(table.columns)) if any(row[n].text != BLANK for row in table.rows)]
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
