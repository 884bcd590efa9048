"""Tables, before any format: text to show, with the numbers and runs behind it."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean, stdev
from typing import Any, NamedTuple

from capsbench.report.sections import SECTIONS
from capsbench.settings.definition import digest
from capsbench.verdicts.arms import Arm, dataset_order, group
from capsbench.verdicts.comparisons import Comparison
from capsbench.verdicts.studies import EXPLORATORY, JudgedStudy

BLANK = "n/a"
LONGEST_SLUG = 120


class Entry(NamedTuple):
    text: str
    value: float | None = None  # in the unit shown
    sd: float | None = None
    n: int | None = None
    arm: Arm | None = None
    against: tuple[Arm, ...] = ()  # the other arms that the number is computed from
    is_best: bool = False  # and a verdict supports that
    cite: str | None = None  # a key in references.bib
    by_seed: Mapping[int, float] = {}  # what `value` is the mean of


@dataclass
class Table:
    name: str
    title: str
    columns: list[str]
    rows: list[list[Entry]]
    labels: int  # how many of the first columns name the row
    notes: list[str] = field(default_factory=list)
    study: JudgedStudy | None = None

    @property
    def heading(self) -> str:
        """Its title, where its study is known."""
        return self.title.removesuffix(f": {self.study.title}") if self.study else self.title

    @property
    def section(self) -> str:
        return next(section for section, starts in SECTIONS.items() if self.name.startswith(starts))

    @property
    def is_blank(self) -> bool:
        values = slice(min(self.labels, len(self.columns) - 1), None)
        return all(entry.text in (BLANK, "") for row in self.rows for entry in row[values])


def slug(text: str) -> str:
    """Fit for the name of a file."""
    plain = re.sub(r"[^a-z0-9]+", "-", text.lower()).strip("-")
    return plain if len(plain) <= LONGEST_SLUG else f"{plain[:LONGEST_SLUG]}-{digest(text)[:6]}"


def file_stem(study: JudgedStudy) -> str:
    """Ends the names of its files and labels. It depends on no other study, and no other study has it."""
    if study.status == EXPLORATORY:
        return slug(study.protocol)
    if re.fullmatch(r"[a-z0-9 -]+", study.name):
        return f"study-{study.name.replace(' ', '_')}"
    return slug(f"study {study.name} {digest(study.name)[:6]}")


def pages(heights: Sequence[float], room: float) -> list[list[int]]:
    """The numbers of the things that go on each page."""
    found: list[list[int]] = []
    for number, height in enumerate(heights):
        if not found or sum(heights[n] for n in found[-1]) + height > room:
            found.append([])
        found[-1].append(number)
    return found


def signed(value: float, digits: int = 2) -> str:
    return f"{round(value, digits) + 0.0:+.{digits}f}".replace("-", "−")


def in_points(interval: tuple[float, float]) -> str:
    """An end that rounds to zero gets another digit, since a verdict rests on which side it lies."""
    return "[{}, {}]".format(*(signed(100 * end, 2 if round(100 * end, 2) or not end else 3) for end in interval))


def difference(comparison: Comparison, with_interval: bool = False) -> Entry:
    arm, control, estimate, *_ = comparison
    text = signed(mean := 100 * estimate.mean) + (f" {in_points(estimate.interval)}" if with_interval else "")
    return Entry(text, mean, n=estimate.seeds, arm=arm, against=(control,)) if estimate.seeds else Entry(BLANK)


def summary(arm: Arm, column: str, scale: float = 100, digits: int = 2, full: bool = False) -> Entry:
    """Of a column of the frame, over an arm's finished runs."""
    return mean_of(arm, arm.values(column), scale, digits, full)


def mean_of(arm: Arm, found: Mapping[int, Any], scale: float = 100, digits: int = 2, full: bool = False) -> Entry:
    """Of a value for each seed that has one. `full` adds the sample standard deviation and n."""
    by_seed = {seed: scale * value for seed, value in found.items() if value is not None}
    if not (values := list(by_seed.values())):
        return Entry(BLANK, arm=arm)
    mean, spread = fmean(values), stdev(values) if len(values) > 1 else None
    text = f"{mean:,.{digits}f}"
    if full:
        text += f"{'' if spread is None else f' ± {spread:,.{digits}f}'} (n={len(values)})"
    return Entry(text, mean, spread, len(values), arm, by_seed=by_seed)


def by_dataset(name: str, title: str, arms: Sequence[Arm], entry: Callable[[Arm], Entry], hole: str = BLANK) -> Table:
    """For the arms of one study: routers down, and data sets across."""
    columns = {arm.dataset: arm.column for arm in sorted(arms, key=lambda arm: dataset_order(arm.dataset))}
    rows = []
    for label, own in group(arms, lambda arm: arm.label).items():
        entries = {arm.dataset: entry(arm) for arm in own}
        rows.append([Entry(label), *(entries.get(dataset, Entry(hole)) for dataset in columns)])
    return Table(name, title, ["Router", *columns.values()], rows, labels=1)


def by_arm(name: str, title: str, arms: Sequence[Arm], columns: Mapping[str, Callable[[Arm], Entry]]) -> Table:
    """For the arms of one study: a row for each."""
    rows = [[Entry(arm.column), Entry(arm.label), *(entry(arm) for entry in columns.values())] for arm in arms]
    return Table(name, title, ["Data set", "Router", *columns], rows, labels=2)
