"""A table's cells, however a spreadsheet or a script saved them."""

import csv
import io
import json
import math
import re
from itertools import islice
from pathlib import Path
from statistics import mode

import numpy as np

from capsbench.console import say
from capsbench.data.roles import TEST, VALIDATION, label_rank, role_of
from capsbench.data.tree import composed
from capsbench.errors import UserError
from capsbench.limits import require_memory

DELIMITERS = ",;\t|"
SAMPLED_LINES = 100
LEAST_PIXELS = 64  # of a table of them


def read_rows(path: Path) -> tuple[list[list[str]], bool]:
    """And whether the file was Unicode."""
    text, is_unicode = _text(path)
    return _json_rows(path, text) if path.suffix.lower() == ".jsonl" else _rows(path, text), is_unicode


def pixel_table(path: Path) -> dict[str, np.ndarray] | None:
    """A column for each pixel of a square grey image, as Kaggle has MNIST. None for any other table."""
    if path.suffix.lower() == ".jsonl":
        return None
    with path.open("rb") as file:
        encoding = json.detect_encoding(file.read(4))
    with path.open(encoding=encoding, errors="replace") as text:
        lines = list(islice(text, SAMPLED_LINES))
    delimiter = _delimiter([re.sub(r",(?=\d+[;\t|])", ".", line) for line in lines])  # decimal commas do not count
    if not (wide := [number for number, line in enumerate(lines) if line.count(delimiter) >= LEAST_PIXELS - 1]):
        return None

    from pandas import read_csv

    require_memory(path, path.stat().st_size, "Use fewer images.")
    decimal = "," if delimiter != "," and any(re.search(r"\d,\d", lines[number]) for number in wide[1:]) else "."
    form = {"sep": delimiter, "decimal": decimal, "skiprows": wide[0], "encoding": encoding, "skipinitialspace": True}
    try:
        table = read_csv(path, **form).rename(columns=str.strip)
        if not any(map(label_rank, table)) and all(re.fullmatch(r"[\d.,]+", name) for name in table.columns[1:]):
            table = read_csv(path, header=None, **form).rename(columns=lambda number: str(number or "label"))
    except ValueError as error:
        raise UserError(f"{path} is not a table: {error}") from error
    label = min(filter(label_rank, table), key=lambda name: label_rank(name) or (), default=None)
    numbers = {n: list(map(int, re.findall(r"\d+", n))) for n in table if n != label and "Unnamed" not in n}
    pixels = sorted(filter(numbers.get, numbers), key=numbers.__getitem__)
    if len(pixels) < LEAST_PIXELS:
        return None
    if label is None or table[label].isna().all():
        say(f"{path.name} is not used: it has no labels in a column called label.")
        return {}
    if (side := math.isqrt(len(pixels))) ** 2 != len(pixels):
        raise UserError(f"{path} has {len(pixels):,} columns of pixels, which make no square grey image.")
    table = table.dropna(how="all")
    if table[[label, *pixels]].isna().any(axis=None):
        raise UserError(f"{path} has a cell with no label or no number.")
    split = {VALIDATION: "val", TEST: "test"}.get(role_of(path.stem) or "", "train")
    labels = table[label].to_numpy(None if table[label].dtype.kind in "iuf" else str)
    return {f"x_{split}": table[pixels].to_numpy().reshape(len(table), side, side), f"y_{split}": labels}


def _text(path: Path) -> tuple[str, bool]:
    content = path.read_bytes()
    try:
        return composed(content.decode(json.detect_encoding(content))), True
    except UnicodeError:
        return content.decode("cp1252", errors="replace"), False


def _delimiter(lines: list[str]) -> str:
    """The mark that most lines hold; of several, the commonest in the first."""
    return max(DELIMITERS, key=lambda mark: (sum(mark in line for line in lines), "".join(lines[:1]).count(mark)))


def _json_rows(path: Path, text: str) -> list[list[str]]:
    try:
        lines = [dict(json.loads(line)) for line in text.splitlines() if line.strip()]
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} does not hold one JSON object on each line: {error}.") from error
    header = list(dict.fromkeys(name for line in lines for name in line))
    rows = [["" if line.get(name) is None else composed(str(line[name])).strip() for name in header] for line in lines]
    return [header, *rows] if header else []


def _rows(path: Path, text: str) -> list[list[str]]:
    text = re.sub(r'^"?sep=.+\n', "", re.sub(r"\r\n?", "\n", text)).strip("\ufeff\n ")
    delimiter = _delimiter(text.split("\n")[:SAMPLED_LINES])
    try:
        rows = [
            [cell.strip() for cell in row]
            for row in csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        ]
    except csv.Error as error:
        raise UserError(f"{path} is not a table: {error}.") from error
    filled = [sum(map(bool, row)) for row in rows]
    usual = mode([count for count in filled if count] or [1])
    start = next((number for number, count in enumerate(filled) if count >= min(usual, 2)), 0)  # past any title
    width = max(map(len, rows), default=0)
    return [row + [""] * (width - len(row)) for row in rows[start:] if any(row)]
