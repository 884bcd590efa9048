"""A table's cells, however a spreadsheet or a script saved them."""

import csv
import json
import re
import sys
from collections.abc import Iterable
from itertools import dropwhile
from pathlib import Path
from statistics import mode

from capsbench.console import say
from capsbench.data.tree import composed
from capsbench.errors import UserError
from capsbench.limits import require_memory

SUFFIXES = (".csv", ".tsv", ".jsonl")
DELIMITERS = ",;\t|"
SAMPLED_LINES = 100
NO_ROW = r'(?m)\A"?sep=.+\n|^```\w*$'  # Excel's hint, and the fence around a pasted table


class Cells:
    """Its rows begin past any title, and none is blank."""

    def __init__(self, path: Path) -> None:
        require_memory(path, path.stat().st_size, "Use fewer images.")
        self.path = path
        text, self.is_unicode = _decoded(path.read_bytes())
        lines = re.sub(NO_ROW, "", re.sub(r"\r\n?", "\n", text)).strip("\ufeff\n ").split("\n")
        self.delimiter = _delimiter(lines[:SAMPLED_LINES])
        self.rows = _json_rows(path, lines) if path.suffix.lower() == ".jsonl" else _rows(path, lines, self.delimiter)

    def with_points(self, numbers: list[str]) -> list[str]:
        """Where commas do not part the cells, they are decimal."""
        return numbers if self.delimiter == "," else [text.replace(",", ".") for text in numbers]

    def check_spelling(self, labels: Iterable[str]) -> None:
        """Other encodings, read as the Western one, give runs of accents and signs."""
        foreign = [] if self.is_unicode else sorted(label for label in labels if not label.isascii())
        if any(re.search(r"[\x80-\xbf×÷\u0100-\uffff]|[^\0-\x7f]{3}|\b[^\0-\x7f]+\b", label) for label in foreign):
            raise UserError(f"{self.path} is not UTF-8, so its labels cannot be read. Save it as CSV UTF-8.")
        if foreign:
            say(f"{self.path.name} is not UTF-8. If {foreign[0]!r} is not what it says, save it as CSV UTF-8.")


def filled(row: list[str]) -> int:
    return len(row) - row.count("")


def _decoded(content: bytes) -> tuple[str, bool]:
    """And whether it was Unicode. A guess by the letters would take some UTF-8 for Western, and rename classes."""
    try:
        return composed(content.decode(json.detect_encoding(content))), True
    except UnicodeError:
        return content.decode("cp1252", errors="replace"), False


def _delimiter(lines: list[str]) -> str:
    """The mark that most lines hold; of several, the commonest in the first, where decimal commas do not count."""
    first = re.sub(r",(?=\d+[;\t|])", ".", lines[0])
    return max(DELIMITERS, key=lambda mark: (sum(mark in line for line in lines), first.count(mark)))


def _json_rows(path: Path, lines: list[str]) -> list[list[str]]:
    try:
        items = [dict(json.loads(line)) for line in lines if line.strip()]
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} does not hold one JSON object on each line: {error}.") from error
    header = list(dict.fromkeys(name for item in items for name in item))
    rows = [["" if item.get(name) is None else composed(str(item[name])).strip() for name in header] for item in items]
    return [header, *rows] if header else []


def _rows(path: Path, lines: list[str], delimiter: str) -> list[list[str]]:
    parsed = csv.reader((f"{line}\n" for line in lines), delimiter=delimiter, skipinitialspace=True)
    try:  # interned, as a table of pixels has millions of cells and few values
        rows = [cells for row in parsed if any(cells := [sys.intern(cell.strip()) for cell in row])]
    except csv.Error as error:
        raise UserError(f"{path} is not a table: {error}.") from error
    usual = mode(map(filled, rows)) if rows else 1
    return list(dropwhile(lambda row: filled(row) < min(usual, 2), rows))
