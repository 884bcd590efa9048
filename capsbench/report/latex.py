"""Tables for a paper. They need the packages booktabs and graphicx."""

import re
from collections.abc import Iterable, Sequence
from itertools import zip_longest

from capsbench.report.table import Entry, Table

ROWS_A_PAGE = 45
BOLD_NOTE = "Bold: among the best, and supported by a verdict."
COLUMN_CHARACTERS = 58  # a wider table spans both columns of a page
_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "]": "{]}", "*": "{*}", "`": r"\`{}"}
    | {"±": r"$\pm$", "−": "$-$", "×": r"$\times$", "†": r"$^\dagger$", "‡": r"$^\ddagger$", "\n": " "}
)
_WHOLE_PART = re.compile(r"(?<![\d.,=])([+−]?\d(?:\d|,\d{3})*)")  # of a number, before its decimal point


def escape(text: str) -> str:
    """pdfLaTeX stops at a letter beyond Latin-1, so that is given by its code."""
    escaped = text.translate(_ESCAPES).replace("--", "-{}-")
    return re.sub(r"[^\x00-\xff]", lambda match: f"{{[}}U+{ord(match[0]):04X}{{]}}", escaped)


def latex_table(table: Table, cite: bool = False) -> str:
    def label(entry: Entry) -> str:
        return escape(entry.text) + (rf"~\cite{{{entry.cite}}}" if cite and entry.cite else "")

    columns = list(zip(*table.rows, strict=True))
    texts = [list(map(label, own)) if n < table.labels else _aligned(own) for n, own in enumerate(columns)]
    rows = [" & ".join(row) + r" \\" for row in zip(*texts, strict=True)]
    width = sum(
        2 + max(len(name), *(len(e.text) for e in own)) for name, own in zip(table.columns, columns, strict=True)
    )
    environment = "table*" if width > COLUMN_CHARACTERS else "table"
    bold = [BOLD_NOTE] if any(entry.is_best for own in columns for entry in own) else []
    lines = []
    for start in range(0, len(rows), ROWS_A_PAGE):
        caption = escape(" ".join([f"{table.title}{', continued' if start else ''}.", *table.notes, *bold]))
        key = f"tab:{table.name}-{start // ROWS_A_PAGE + 1}" if start else f"tab:{table.name}"
        lines += [rf"\begin{{{environment}}}[tbp]", r"\centering", rf"\caption{{{caption}}}", rf"\label{{{key}}}"]
        lines += [r"\smallskip", r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"]
        lines += [r"\renewcommand{\bfdefault}{b}% bold digits as wide as the others"] if bold else []
        lines += [rf"\begin{{tabular}}{{{'l' * len(columns)}}}", r"\toprule"]
        lines += [" & ".join(map(escape, table.columns)) + r" \\", r"\midrule", *rows[start : start + ROWS_A_PAGE]]
        lines += [r"\bottomrule", r"\end{tabular}}", rf"\end{{{environment}}}"]
    return "\n".join(lines) + "\n"


def latex_figure(name: str, caption: str) -> str:
    lines = [r"\begin{figure}[tbp]", r"\centering", rf"\includegraphics[width=\columnwidth]{{{name}}}"]
    return "\n".join([*lines, rf"\caption{{{escape(caption)}}}", rf"\label{{fig:{name}}}", r"\end{figure}"]) + "\n"


def latex_methods(paragraphs: Iterable[str], cite: str | None = None) -> str:
    text = "\n\n".join([r"\section{Methods}", *map(escape, paragraphs)]) + "\n"
    return text.replace("made with capsbench", rf"made with capsbench~\cite{{{cite}}}") if cite else text


def _aligned(entries: Sequence[Entry]) -> list[str]:
    """Each number is padded to the widest in its place, so that the decimal points line up."""
    pieces = [_WHOLE_PART.split(e.text) if re.match(r"[\[±+−]*\d", e.text) else [e.text] for e in entries]
    numbers = zip_longest(*(own[1::2] for own in pieces), fillvalue="")
    widest = [max(place, key=len) for place in numbers]
    texts = []
    for entry, own in zip(entries, pieces, strict=True):
        parts = list(map(escape, own))
        for place, number in enumerate(own[1::2]):
            lacking = widest[place][: len(widest[place]) - len(number)]
            padding = rf"\hphantom{{{escape(lacking)}}}" if lacking else ""
            parts[2 * place + 1] = padding + escape(number).replace("+", "$+$")
        texts.append(rf"\textbf{{{''.join(parts)}}}" if entry.is_best else "".join(parts))
    return texts
