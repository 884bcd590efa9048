"""A report as text. In each format, users' names stay plain text."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterable
from typing import Any

import rich.box
import rich.table
from rich.console import Console

from capsbench.report.build import Report
from capsbench.report.table import Entry, Table

_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "]": "{]}", "*": "{*}", "`": r"\`{}"}
    | {"±": r"$\pm$", "−": "$-$", "×": r"$\times$", "\n": " "}
)


def print_tables(tables: Iterable[Table], lines: Iterable[str] = ()) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 200
    for table in tables:
        console.print(f"\n{table.title}", style="bold")
        if table.columns[-1] == "Command":  # kept whole, to be pasted
            for what, command in table.rows:
                console.print(f"  {command.text}  # {what.text}", soft_wrap=True)
            continue
        grid = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False, collapse_padding=True)
        for column in table.columns:
            grid.add_column(column, overflow="fold")
        for row in table.rows:
            grid.add_row(*(entry.text for entry in row))
        console.print(grid, *table.notes, sep="\n")
    for line in lines:
        console.print(line)


def print_report(report: Report) -> None:
    """The answers come last, where a terminal leaves them in view."""
    answers = [table for table in report.tables if table.name.startswith(("accuracy", "verdicts"))]
    details = [table for table in report.tables if table not in answers]
    print_tables(details + answers, ["", *_summary(report)])


def to_markdown(report: Report) -> str:
    def escape(text: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|&$~])", r"\\\1", text).replace("\n", " ")

    def line(texts: Iterable[str]) -> str:
        return f"| {' | '.join(map(escape, texts))} |"

    lines = ["# capsbench report", "", *(f"- {escape(text)}" for text in _summary(report))]
    for table in report.tables:
        lines += ["", f"## {escape(table.title)}", "", line(table.columns), "|" + "---|" * len(table.columns)]
        lines += [line(entry.text for entry in row) for row in table.rows]
        lines += [text for note in table.notes for text in ("", escape(note))]
    return "\n".join(lines) + "\n"


def to_latex(report: Report) -> str:
    """A document, so that it compiles as it is. Each table in it can be pasted into a paper."""

    def escape(text: str) -> str:
        return text.translate(_LATEX).replace("--", "-{}-")

    def line(texts: Iterable[str]) -> str:
        return " & ".join(map(escape, texts)) + r" \\"

    lines = [r"\documentclass{article}", r"\usepackage[margin=2cm]{geometry}", r"\usepackage{booktabs,graphicx}"]
    lines += [r"\begin{document}", r"\begin{itemize}", *(rf"\item {escape(text)}" for text in _summary(report))]
    lines.append(r"\end{itemize}")
    for table in report.tables:
        for start in range(0, len(table.rows), 45):  # a page's worth
            caption = escape(" ".join([f"{table.title}{', continued' if start else ''}.", *table.notes]))
            lines += ["", r"\begin{table}[!ht]", r"\centering", rf"\caption{{{caption}}}", r"\smallskip"]
            lines.append(r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%")
            lines += [
                rf"\begin{{tabular}}{{{'l' * len(table.columns)}}}",
                r"\toprule",
                line(table.columns),
                r"\midrule",
            ]
            lines += [line(entry.text for entry in row) for row in table.rows[start : start + 45]]
            lines += [r"\bottomrule", r"\end{tabular}}", r"\end{table}"]
    return "\n".join([*lines, "", r"\end{document}"]) + "\n"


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
        {"name": table.name, "title": table.title, "notes": table.notes, "columns": table.columns}
        | {"rows": [list(map(_fields, row)) for row in table.rows]}
        for table in report.tables
    ]
    content = {"findings": report.findings, "left_out": report.problems, "tables": tables}
    return json.dumps(content, indent=1, ensure_ascii=False) + "\n"


FORMATS: dict[str, tuple[str, Callable[[Report], str]]] = {
    "markdown": ("md", to_markdown),
    "csv": ("csv", to_csv),
    "latex": ("tex", to_latex),
    "json": ("json", to_json),
}


def _summary(report: Report) -> list[str]:
    return report.findings + [f"Left out: {problem}" for problem in report.problems]


def _fields(entry: Entry) -> dict[str, Any]:
    """Numbers are rounded, so that their last bits do not depend on the machine."""
    numbers = {
        name: round(value, 6) + 0 for name in ("value", "sd", "n") if (value := getattr(entry, name)) is not None
    }
    runs = {"run_ids": [record.run_id for _, record in sorted(entry.cell.runs.items())]} if entry.cell else {}
    return {"text": entry.text} | numbers | runs
