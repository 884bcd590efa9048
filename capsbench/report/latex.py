"""Tables for a paper. They need the packages booktabs and graphicx."""

import re
import textwrap
from collections.abc import Iterable, Sequence
from itertools import zip_longest

from capsbench.console import GAP, column_blocks
from capsbench.report.table import Entry, Table, pages

PAGE_CHARACTERS, PAGE_LINES, CHARACTER_EM = 104, 30, 0.5
BOLD_NOTE = "Bold: among the best, and supported by a verdict."
COLUMN_CHARACTERS = 56  # a wider table spans both columns of a page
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
    """One that is too wide or too long for a page goes on in further tables."""

    def label(entry: Entry) -> str:
        return escape(entry.text) + (rf"~\cite{{{entry.cite}}}" if cite and entry.cite else "")

    plain = [[entry.text for entry in row] for row in table.rows]
    columns = list(zip(*table.rows, strict=True))
    texts = [list(map(label, own)) if n < table.labels else _aligned(own) for n, own in enumerate(columns)]
    bold = [BOLD_NOTE] if any(entry.is_best for own in columns for entry in own) else []
    floats: list[str] = []
    for widths in column_blocks(table.columns, plain, table.labels, PAGE_CHARACTERS):
        heights = [max(len(textwrap.wrap(row[n], width)) for n, width in widths.items()) for row in plain]
        head = " & ".join(_cell(escape(name := table.columns[n]), name, width, "b") for n, width in widths.items())
        for page in pages(heights, PAGE_LINES):
            rows = [
                " & ".join(_cell(texts[n][row], plain[row][n], width, "t") for n, width in widths.items())
                for row in page
            ]
            caption = [f"{table.title}, continued."] if floats else [f"{table.title}.", *table.notes, *bold]
            key = f"{table.name}-{len(floats) + 1}" if floats else table.name
            floats.append(_float(escape(" ".join(caption)), key, head, rows, list(widths.values())))
    return "".join(floats)


def _float(caption: str, key: str, head: str, rows: Sequence[str], widths: Sequence[int]) -> str:
    environment = "table*" if sum(widths) + GAP * len(widths) > COLUMN_CHARACTERS else "table"
    lines = [rf"\begin{{{environment}}}[tbp]", r"\centering", rf"\caption{{{caption}}}", rf"\label{{tab:{key}}}"]
    lines += [r"\smallskip\footnotesize\setlength{\tabcolsep}{4pt}"]
    lines += [r"\renewcommand{\bfdefault}{b}% bold digits as wide as the others"]
    lines += [r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"]
    lines += [rf"\begin{{tabular}}{{{'l' * len(widths)}}}", r"\toprule", rf"{head} \\", r"\midrule"]
    lines += [*(rf"{row} \\" for row in rows), r"\bottomrule", r"\end{tabular}}", rf"\end{{{environment}}}"]
    return "\n".join(lines) + "\n"


def _cell(text: str, plain: str, width: int, side: str) -> str:
    if len(plain) <= width:
        return text
    return rf"\parbox[{side}]{{{CHARACTER_EM * (width + 1):.1f}em}}{{\raggedright\strut {text}\strut}}"


def latex_figure(name: str, caption: str) -> str:
    lines = [r"\begin{figure}[tbp]", r"\centering"]
    lines.append(rf"\includegraphics[width=\columnwidth,height=0.85\textheight,keepaspectratio]{{{name}}}")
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
