"""A report as text. In each format, users' names stay plain text."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterable
from typing import Any

from capsbench.report import latex
from capsbench.report.answers import findings
from capsbench.report.build import Report
from capsbench.report.table import Entry, Table


def to_markdown(report: Report) -> str:
    def escape(text: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|&$~])", r"\\\1", text).replace("\n", " ")

    def line(texts: Iterable[str]) -> str:
        return f"| {' | '.join(map(escape, texts))} |"

    def section(table: Table, level: str) -> list[str]:
        lines = ["", f"{level} {escape(table.heading)}", "", line(table.columns), "|" + "---|" * len(table.columns)]
        lines += [line(entry.text for entry in row) for row in table.rows]
        return lines + [text for note in table.notes for text in ("", escape(note))]

    first = [table for table in report.tables if table.section == "overview"] + report.leaderboards
    lines = ["# capsbench report", *(text for paragraph in report.overview for text in ("", escape(paragraph)))]
    lines += [text for table in first for text in section(table, "##")]
    overview = [*map(str, report.answers), *(f"Left out: {problem}" for problem in report.problems)]
    lines += ["", "## Questions", "", *(f"- {escape(text)}" for text in overview)] if overview else []
    others = [table for table in report.tables if table not in first]
    for study in report.studies:
        own = [text for table in others if table.study is study for text in section(table, "###")]
        if paragraphs := report.methods_by_study.get(study):
            own += ["", "### Methods", *(text for paragraph in paragraphs for text in ("", escape(paragraph)))]
        verdicts = [f"- {escape(text)}" for text in findings(study, report.benches) if report.has_findings]
        lines += ["", f"## {escape(study.title)}", *(["", *verdicts] if verdicts else []), *own] if own else []
    return "\n".join(lines + [text for table in others if not table.study for text in section(table, "##")]) + "\n"


def to_latex(report: Report) -> str:
    """A document, so that it compiles as it is."""
    lines = [r"\documentclass{article}", r"\usepackage[margin=2cm]{geometry}", r"\usepackage{booktabs,graphicx}"]
    lines += [r"\extrafloats{500}", r"\maxdeadcycles=2000"]  # tables follow each other with no text between
    lines.append(r"\begin{document}")
    if summary := _summary(report):
        lines += [r"\begin{itemize}", *(rf"\item {latex.escape(text)}" for text in summary), r"\end{itemize}", ""]
    lines += [
        *map(latex.latex_table, report.tables),
        *([latex.latex_methods(report.methods)] if report.methods else []),
    ]
    return "\n".join([*lines, r"\end{document}"]) + "\n"


def to_csv(report: Report) -> str:
    """One line for each entry of each table, so that the whole is one tidy table."""

    def inert(text: str) -> str:  # a spreadsheet would run a formula
        is_formula = text.lstrip().startswith(("=", "+", "-", "@")) and not re.fullmatch(r"[+-][\d.]+", text)
        return f"'{text}" if is_formula else text

    out = io.StringIO()
    writer = csv.writer(out, lineterminator="\n")
    writer.writerow(["table", "title", "row", "column", "text", "value", "sd", "n", "run_ids"])
    for table in report.tables:
        labels = min(table.labels, len(table.columns) - 1)
        for row in table.rows:
            name = " / ".join(entry.text for entry in row[:labels])
            for column, entry in zip(table.columns[labels:], row[labels:], strict=True):
                fields = _fields(entry)
                texts = map(inert, (table.name, table.title, name, column, entry.text))
                writer.writerow([*texts, *map(fields.get, ("value", "sd", "n")), " ".join(fields.get("run_ids", []))])
    writer.writerows(["left-out", "Left out", "", "", inert(problem), "", "", "", ""] for problem in report.problems)
    return out.getvalue()


def to_json(report: Report) -> str:
    tables = [
        {"name": table.name, "title": table.title, "study": table.study and table.study.name, "notes": table.notes}
        | {"columns": table.columns, "rows": [list(map(_fields, row)) for row in table.rows]}
        for table in report.tables
    ]
    studies = [s.statement.model_dump() | {"status": s.status, "protocol": s.protocol} for s in report.studies]
    content = {
        "overview": report.overview,
        "studies": studies,
        "answers": [answer._asdict() for answer in report.answers],
        "findings": report.findings,
        "left_out": report.problems,
        "tables": tables,
        "methods": report.methods,
    }
    return json.dumps(content, indent=1, ensure_ascii=False) + "\n"


FORMATS: dict[str, tuple[str, Callable[[Report], str]]] = {
    "markdown": ("md", to_markdown),
    "csv": ("csv", to_csv),
    "latex": ("tex", to_latex),
    "json": ("json", to_json),
}


def _summary(report: Report) -> list[str]:
    return report.overview + report.findings + [f"Left out: {problem}" for problem in report.problems]


def _fields(entry: Entry) -> dict[str, Any]:
    """Numbers are rounded, so that their last bits do not depend on the machine."""
    numbers = {
        name: round(value, 6) + 0 for name in ("value", "sd", "n") if (value := getattr(entry, name)) is not None
    }
    ids = [record.run_id for arm in (entry.arm, *entry.against) if arm for _, record in sorted(arm.runs.items())]
    runs = {"run_ids": ids} if entry.arm else {}
    return {"text": entry.text} | numbers | runs
