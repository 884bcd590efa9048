"""Labels in a table beside the images, as Kaggle and Hugging Face have them and as spreadsheets save them."""

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

from capsbench.console import counted, say
from capsbench.data.cells import SUFFIXES, Cells
from capsbench.data.layouts import labelled_splits
from capsbench.data.roles import (
    LABEL_NAMES,
    TEST,
    TRAIN,
    UNGROUP,
    UNLABELLED,
    VALIDATION,
    Reading,
    chosen_group,
    label_rank,
    role_of,
    words,
)
from capsbench.data.tree import Listing, Tree, composed
from capsbench.errors import UserError, unknown
from capsbench.extensions.finding import letters


class Row(NamedTuple):
    role: str
    label: str
    file: Path
    group: str | None


class Finder:
    """Images by what a table may call them: the end of their path, with or without its suffix, in any case."""

    def __init__(self, tree: Tree) -> None:
        self.root, self.files = tree.path, defaultdict[str, list[Path]](list)
        for file in tree.all_images():
            parts = composed(file.relative_to(tree.path).as_posix()).casefold().split("/")
            ends = ["/".join(parts[start:]) for start in range(len(parts))]
            for key in {*ends, *(end.removesuffix(file.suffix.casefold()) for end in ends), _number(file.stem)}:
                self.files[key].append(file)

    def find(self, text: str, role: str | None) -> list[Path]:
        parts = text.replace("\\", "/").casefold().split("/")
        keys = [*("/".join(parts[start:]) for start in range(len(parts))), _number(text)]
        found = next((self.files[key] for key in keys if key in self.files), [])
        return [file for file in found if self.role(file) == (role or TRAIN)] or found

    def role(self, file: Path) -> str | None:
        return next(filter(None, map(role_of, file.relative_to(self.root).parts[:-1])), None)


class LabelTable:
    def __init__(self, path: Path, finder: Finder, label: str | None) -> None:
        self.path, self.label = path, label
        self.finder = finder
        self.role = role_of(path.stem) or finder.role(path)
        self.cells = Cells(path)
        self.columns = [list(column) for column in zip_longest(*self.cells.rows, fillvalue="")]
        # A column of row numbers or of classes can name some images too; theirs names the most.
        self.named = [
            {
                file
                for text in column
                if column[0].casefold() not in LABEL_NAMES
                for file in finder.find(text, self.role)
            }
            for column in self.columns
        ]
        merit = [
            (len(files), "." in column[-1], bool(column[0]))
            for files, column in zip(self.named, self.columns, strict=True)
        ]
        self.file_column = merit.index(max(merit)) if merit else 0
        self.is_of_images = (
            bool(merit) and 2 * len(self.named[self.file_column]) >= len(set(self.columns[self.file_column])) > 1
        )
        has_header = self.is_of_images and not finder.find(self.names[0], self.role)
        self.header = [column.pop(0) if has_header else f"column {n}" for n, column in enumerate(self.columns, 1)]

    def restates_folders(self) -> bool:
        """Whether its labels, or else any column, only say again what folder each image is in."""
        folders = [found[0].parent.name if (found := self.finder.find(text, self.role)) else "" for text in self.names]
        if len(set(folders)) < 2 or len(set(folders)) == len(folders) or all(map(role_of, folders)):
            return False
        labels = [column for number, column in enumerate(self.columns) if self._rank(number)]
        pairs = (set(zip(folders, column, strict=True)) for column in labels or self.columns)
        return any(len(own) == len(set(folders)) == len({label for _, label in own}) for own in pairs)

    @property
    def names(self) -> list[str]:
        return self.columns[self.file_column]

    def unused(self) -> dict[str, list[str]]:
        """The columns that give neither the images nor their labels."""
        others = [n for n in range(len(self.columns)) if n != self.file_column]
        ranked = sorted((rank, n) for n in others if (rank := self._rank(n)))
        labels = self.columns[ranked[0][1]] if ranked else None
        return {self.header[n]: self.columns[n] for n in others if len(others) > 1 and self.columns[n] != labels}

    def rows(self, group: str | None) -> list[Row]:
        """None if it has no labels."""
        named = dict(zip(self.header, self.columns, strict=True))
        group = next((name for name in named if group and letters(name) == letters(group)), group)
        others = [n for n, own in enumerate(self.columns) if n != self.file_column and any(own) and self.header[n]]
        others = [n for n in others if self.header[n] != group]
        splits = [n for n in others if all(role_of(text) for text in self.columns[n]) and self._rank(n) is None][:1]
        is_unfilled = any(self._rank(n) and not any(column) for n, column in enumerate(self.columns))
        is_unlabelled = is_unfilled and not any(map(self._rank, others))
        labels = [] if is_unlabelled else self._labels([n for n in others if n not in splits])
        if group and labels and group not in named:
            raise unknown("column", group, named)
        if self.label and labels and not any(map(self._rank, others)):
            raise unknown("column", self.label, named)
        if group and labels and not all(named[group]):
            raise UserError(f"{self.path} gives some images no {group}. {UNGROUP}")
        self._check(set(labels))
        entries = []
        for row, (name, label) in enumerate(zip(self.names, labels, strict=False)):
            role = role_of(self.columns[splits[0]][row]) if splits else self.role
            if len(files := self.finder.find(name, role)) != 1:
                cause = f"is both {files[0]} and {files[1]}" if files else f"is not in {self.finder.root}"
                advice = "" if files else " A table has one line of headings, and then only lines for images."
                advice = advice if self.cells.is_unicode or name.isascii() else " Save it as UTF-8."
                raise UserError(f"{self.path} names the image {name!r}, which {cause}.{advice}")
            role = role or self.finder.role(files[0]) or TRAIN
            if not label and role == TRAIN:
                raise UserError(f"{self.path} gives {name!r} no label.")
            if label and role != UNLABELLED:
                entries.append(Row(role, label, files[0], named[group][row] if group else None))
        return entries

    def _check(self, labels: set[str]) -> None:
        tokens = {label: frozenset(re.findall(r"[^\s,;|/+\[\]'\"]+", label)) for label in sorted(labels)}
        for label, own in ((label, own) for label, own in tokens.items() if len(own) > 1):
            if (
                own <= labels
                or label[0] == "["
                or any(other != label and label.split() != other.split() and tokens[other] == own for other in labels)
            ):
                raise UserError(
                    f"{self.path} gives an image several labels, {label!r}, and each must have one. "
                    "If that is one class, join its words with _."
                )
        self.cells.check_spelling(labels)

    def _rank(self, column: int) -> tuple[int, int] | None:
        return label_rank(self.header[column], self.label)

    def _labels(self, candidates: list[int]) -> Sequence[str]:
        ranked = sorted((rank, n) for n in candidates if (rank := self._rank(n)))
        rows = [[_number(text) for text in row] for row in zip(*(self.columns[n] for n in candidates), strict=True)]
        if len(candidates) > 1 and all(sorted(row) == ["0"] * (len(row) - 1) + ["1"] for row in rows):
            return [self.header[candidates[row.index("1")]] for row in rows]
        if ranked or (len(candidates) == 1 and self.role != TEST) or (len(candidates) == len(self.header) - 1 == 1):
            column = self.columns[ranked[0][1] if ranked else candidates[0]]
            return [re.sub(r"^(-?\d+)[.,]0+$", r"\1", text) for text in column]
        if candidates and self.role != TEST:
            names = ", ".join(self.header[n] for n in candidates)
            raise UserError(f"{self.path} has several columns that may hold the class: {names}. Give --label-column.")
        return []


def tables_in(tree: Tree) -> list[Path]:
    return [file for file in tree.all_others() if file.suffix.lower() in SUFFIXES and _is_near(file, tree)]


def by_tables(tree: Tree, only: Path | None, reading: Reading) -> tuple[dict[str, Listing], str | None]:
    """The splits, unless no table adds to what the class folders say; and the column of subjects."""
    files = [only] if only else tables_in(tree)
    finder = Finder(tree) if files else None
    tables = [
        LabelTable(file, finder, reading.label)
        for file in files
        if finder and (only or role_of(file.stem) != UNLABELLED)
    ]
    tables = [table for table in tables if table.is_of_images and (only or "submission" not in words(table.path.stem))]
    is_flat = not any(folder.branches for folder in tree.unwrapped().branches)
    meant = [file for file in files if only or (is_flat and role_of(file.stem) == TRAIN)]
    if meant and not tables and (only or all(role_of(folder.name) for folder in tree.unwrapped().branches)):
        raise UserError(f"No column of {meant[0]} names the images in {tree.path}.")
    trained = (table.unused() for table in tables if table.role in (None, TRAIN))
    group = chosen_group(reading, {name: column for own in trained for name, column in own.items()})
    if not tables or (not only and not group and all(table.restates_folders() for table in tables)):
        return {}, group
    found: dict[Path, tuple[Row, Path]] = {}
    for table in tables:
        if not (rows := table.rows(group)):
            say(f"{table.path.name} is not used: it has no labels.")
        for row in rows:
            if (earlier := found.setdefault(row.file, (row, table.path)))[0][:2] != row[:2]:
                where = " and ".join(dict.fromkeys(map(str, (earlier[1], table.path))))
                both = (earlier[0], row)
                raise UserError(
                    f"In {where}, {row.file.name} is both {' and '.join(f'{r.label} ({r.role})' for r in both)}."
                )
    if not found and not meant:
        return {}, group
    listings = _listings(tree, found, group)
    if TRAIN not in listings:
        raise UserError(f"{tables[0].path} labels no training images.")
    labelled = {file for listing in listings.values() for _, file in listing.files}
    if unnamed := [file for file in tree.all_images() if file not in labelled]:
        say(f"Left out {counted(len(unnamed), 'image')} with no label, such as {unnamed[0]}.")
    return listings, group


def _listings(tree: Tree, found: dict[Path, tuple[Row, Path]], group: str | None) -> dict[str, Listing]:
    """A split that no table labels may have class folders."""
    listings, ordered = {}, [found[file] for file in tree.all_images() if file in found]
    for role in (TRAIN, VALIDATION, TEST):
        if own := [(row, table) for row, table in ordered if row.role == role]:
            origin = ", ".join(dict.fromkeys(table.relative_to(tree.path).as_posix() for _, table in own))
            groups = [str(row.group) for row, _ in own] if group else None
            listings[role] = Listing(origin, [(row.label, row.file) for row, _ in own], groups)
    listings |= labelled_splits(tree, {row.label for row, _ in ordered}, listings)
    return {role: listings[role] for role in (TRAIN, VALIDATION, TEST) if role in listings}


def _is_near(file: Path, tree: Tree) -> bool:
    """At the top, or in a folder that is no class's."""
    return (
        file.parent in (tree.path, tree.unwrapped().path) or bool(role_of(file.parent.name)) or len(tree.branches) == 1
    )


def _number(text: str) -> str:
    """A spreadsheet drops the zeros before a number, and may add some after it."""
    return re.sub(r"^0*(\d+?)(?:[.,]0+)?$", r"\1", text.casefold())
