"""Tables with a column for each pixel of a square grey image, as Kaggle has MNIST."""

import math
import re
from collections.abc import Iterable
from contextlib import suppress
from itertools import dropwhile
from pathlib import Path

import numpy as np

from capsbench.console import say
from capsbench.data.cells import Cells, filled
from capsbench.data.roles import SPLIT_NAMES, Reading, label_rank, role_of
from capsbench.errors import UserError

LEAST_PIXELS = 64
SUMMARY = re.compile(r"(?i)(grand |sub)?(totals?|sum|average|mean):?")  # a spreadsheet's last rows
NO_LABEL = {"", "NA", "N/A", "#N/A", "<NA>", "NaN", "NULL", "n/a", "nan", "null"}


def pixel_tables(files: Iterable[Path], reading: Reading) -> dict[str, np.ndarray]:
    """Their splits, with the names that they would have in an .npz file."""
    parts: dict[str, list[np.ndarray]] = {}
    for file in files:
        for name, array in pixel_table(file, reading).items():
            parts.setdefault(f"{name}_{SPLIT_NAMES.get(role_of(file.stem) or '', 'train')}", []).append(array)
    return {name: np.concatenate(own) for name, own in parts.items()}


def pixel_table(path: Path, reading: Reading) -> dict[str, np.ndarray]:
    """`x` [N, side, side] and `y` [N]; or nothing, if it is a table of another kind or has no labels."""
    cells = Cells(path)
    header, rows = _headed(list(dropwhile(lambda row: filled(row) < LEAST_PIXELS, cells.rows)))
    ranks = {column: rank for column, name in enumerate(header) if (rank := label_rank(name, reading.label))}
    label = min(ranks, key=ranks.__getitem__, default=None)
    places = {n: list(map(int, re.findall(r"\d+", name))) for n, name in enumerate(header) if "Unnamed" not in name}
    pixels = sorted((column for column in places if places[column] and column != label), key=places.__getitem__)
    if len(pixels) < LEAST_PIXELS:
        return {}
    if label is None or all("".join(row[label : label + 1]) in NO_LABEL for row in rows):
        say(f"{path.name} is not used: it has no labels in a column called {reading.label or 'label'}.")
        return {}
    if (side := math.isqrt(len(pixels))) ** 2 != len(pixels):
        raise UserError(f"{path} has {len(pixels):,} columns of pixels, which make no square grey image.")

    while len(rows) > 1 and any(
        SUMMARY.fullmatch(own) and all(own not in row for row in rows[:-1]) for own in rows[-1]
    ):
        rows.pop()
    images = np.empty((len(rows), len(pixels)))
    for number, row in enumerate(rows):
        row += [""] * (len(header) - len(row))
        if row[label] in NO_LABEL or any(row[len(header) :]):
            cause = "no label" if row[label] in NO_LABEL else "more cells than the table has columns"
            raise UserError(f"Image {number + 1:,} of {path} has {cause}.")
        try:
            images[number] = np.asarray_chkfinite(cells.with_points([row[column] for column in pixels]), float)
        except ValueError as error:
            raise UserError(f"Image {number + 1:,} of {path} has a pixel that is no number: {error}.") from error
    groups = [n for n, name in enumerate(header) if n != label and reading.may_group_by(name)]
    arrays = {header[column]: np.array([row[column] for row in rows]) for column in groups}
    return arrays | {"x": images.reshape(-1, side, side), "y": _labels([row[label] for row in rows], cells)}


def _headed(rows: list[list[str]]) -> tuple[list[str], list[list[str]]]:
    """The header, and the other rows. Without a header, the label comes first."""
    first, *others = rows or [[]]
    if not any(map(label_rank, first)) and all(re.fullmatch(r"[\d.,]*", text) for text in first[1:]):
        return ["label", *map(str, range(1, filled(first)))], rows
    has_row_names = all(len(row) == len(first) + 1 and row[-1] for row in others)  # R gives them no heading
    return ["", *first] if has_row_names else first, others


def _labels(texts: list[str], cells: Cells) -> np.ndarray:
    """Numbers if they all are, so that 10 comes after 9."""
    from pandas import to_numeric

    with suppress(ValueError):
        return to_numeric(cells.with_points(texts))
    cells.check_spelling(set(texts))
    return np.array(texts)
