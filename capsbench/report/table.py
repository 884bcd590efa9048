"""Tables, before any format: text to show, with the numbers and runs behind it."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean, stdev
from typing import NamedTuple

from capsbench.records.schema import Record
from capsbench.settings.definition import digest
from capsbench.verdicts.arms import Arm, dataset_order, group

BLANK = "n/a"
LONGEST_SLUG = 120
METHODS = "methods"
# The parts of a report that can be asked for, each with how its tables' names start.
SECTIONS = {
    "accuracy": ("accuracy", "assignment", "affine", "reconstruction"),
    "verdicts": ("verdicts",),
    "ranking": ("ranking",),
    "ablations": ("ablation", "decoder", "iterations"),
    "tuning": ("tuning",),
    "cost": ("throughput", "cost"),
    "evidence": ("routing", "layers", "shuffled"),
    "probes": ("probe",),
    "bench": ("bench",),
    "claims": ("conclusions", "claims"),
    "not-run": ("not-run",),
    METHODS: (),
}


class Entry(NamedTuple):
    text: str
    value: float | None = None  # in the unit shown
    sd: float | None = None
    n: int | None = None
    arm: Arm | None = None
    is_best: bool = False  # and a verdict supports that


@dataclass
class Table:
    name: str
    title: str
    columns: list[str]
    rows: list[list[Entry]]
    labels: int  # how many of the first columns name the row
    notes: list[str] = field(default_factory=list)
    study: str | None = None  # the name of the one that it belongs to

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


def signed(value: float, digits: int = 2) -> str:
    return f"{round(value, digits) + 0.0:+.{digits}f}".replace("-", "−")


def summary(
    arm: Arm, read: Callable[[Record], float | None], scale: float = 100, digits: int = 2, full: bool = False
) -> Entry:
    """The mean over a arm's finished runs. `full` adds the sample standard deviation and n."""
    values = [scale * value for record in arm.done if (value := read(record)) is not None]
    if not values:
        return Entry(BLANK, arm=arm)
    mean, spread = fmean(values), stdev(values) if len(values) > 1 else None
    text = f"{mean:,.{digits}f}"
    if full:
        text += f"{'' if spread is None else f' ± {spread:,.{digits}f}'} (n={len(values)})"
    return Entry(text, mean, spread, len(values), arm)


def by_dataset(name: str, title: str, arms: Sequence[Arm], entry: Callable[[Arm], Entry], hole: str = BLANK) -> Table:
    """For the arms of one study: routers down, and data sets across."""
    columns = {arm.dataset: arm.column for arm in sorted(arms, key=lambda arm: dataset_order(arm.dataset))}
    rows = []
    for label, own in group(arms, lambda arm: arm.label).items():
        entries = {arm.dataset: entry(arm) for arm in own}
        rows.append([Entry(label), *(entries.get(dataset, Entry(hole)) for dataset in columns)])
    return Table(name, title, ["Router", *columns.values()], rows, labels=1)


def by_arm(name: str, title: str, arms: Sequence[Arm], columns: Mapping[str, Callable[[Arm], Entry]]) -> Table:
    """A row for each arm. A protocol that all share goes into the title."""
    rows = [[*map(Entry, (a.protocol, a.dataset, a.router)), *(entry(a) for entry in columns.values())] for a in arms]
    if len({arm.protocol for arm in arms}) != 1:
        return Table(name, title, ["Protocol", "Data set", "Router", *columns], rows, labels=3)
    return Table(name, f"{title}: {arms[0].protocol}", ["Data set", "Router", *columns], [row[1:] for row in rows], 2)
