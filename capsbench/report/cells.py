"""Grouping runs into cells. Runs share a cell only if they differ in nothing but the seed."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any, TypeVar

from capsbench.errors import UserError, unknown
from capsbench.records.plans import ABSENT, Plan
from capsbench.records.schema import Metrics, Record
from capsbench.settings.choices import OPTION, Choices
from capsbench.settings.names import DATASETS
from capsbench.settings.presets import departures, option_departures
from capsbench.settings.schema import CHOICES, Settings
from capsbench.settings.wording import matrix_command, qualified

PRESET_ORDER = ("standard", "paper", "quick")
Key = TypeVar("Key", bound=Hashable)


@dataclass(eq=False)
class Cell:
    settings: Settings  # of any one of its seeds
    all_options: dict[str, Any]
    dataset: str
    data_choices: Choices
    changes: Choices  # to the preset's protocol
    options: dict[str, Any]  # where the router departs from the preset
    runs: dict[int, Record] = field(default_factory=dict)
    expected: set[int] = field(default_factory=set)
    selected: str | None = None  # the setting that was picked by validation accuracy
    candidates: int = 1
    unnamed: tuple[str, ...] = ()  # settings that its labels leave out, because a table shows them apart

    @property
    def protocol(self) -> str:
        changes = {name: value for name, value in self.changes.items() if name not in self.unnamed}
        return qualified(self.settings.preset, changes) + (f", best {self.selected}" if self.selected else "")

    @property
    def arm(self) -> str:
        """The router with its options, or the control: what one row of a table is."""
        return qualified(self.settings.method, self.fixed_options)

    @property
    def fixed_options(self) -> dict[str, Any]:
        return {name: value for name, value in self.options.items() if name not in self.unnamed}

    @property
    def done(self) -> list[Record]:
        return [record for _, record in sorted(self.runs.items()) if record.status == "done"]

    @property
    def accuracies(self) -> dict[int, float]:
        return {record.settings.seed: metrics_of(record).test_accuracy for record in self.done}

    @property
    def unfilled(self) -> list[int]:
        """The seeds that are expected and have no final record."""
        return sorted(self.expected - {seed for seed, record in self.runs.items() if record.is_final})

    @property
    def losses(self) -> list[str]:
        """Such as "1 diverged": every expected run that gave no accuracy."""
        counts = Counter(record.status.replace("running", "unfinished") for record in self.runs.values())
        counts["missing"] = len(self.expected - self.runs.keys())
        return [f"{count} {state}" for state, count in sorted(counts.items()) if count and state != "done"]

    def value_of(self, name: str) -> Any:
        return getattr(self.settings, name) if name in CHOICES else self.all_options.get(name)

    def identity_without(self, *names: str) -> str:
        changes, options = ({k: v for k, v in part.items() if k not in names} for part in (self.changes, self.options))
        return repr((self.settings.preset, changes, self.dataset, self.settings.method, options))

    def command(self, seeds: Iterable[int]) -> str:
        settings = self.settings
        is_capsnet = settings.model == "capsnet"
        choices: Choices = (
            {"router": settings.router_path or settings.router} if is_capsnet else {"model": settings.model}
        )
        choices |= self.data_choices | {"preset": settings.preset} | self.changes
        if "epochs" in self.changes:  # alone, it would clear a preset's number of steps
            choices["max_steps"] = settings.max_steps
        choices |= {OPTION + name: value for name, value in self.options.items()}
        return matrix_command(choices | {"seed": ",".join(map(str, sorted(seeds)))})


def metrics_of(record: Record) -> Metrics:
    assert record.metrics
    return record.metrics


def group(cells: Iterable[Cell], key: Callable[[Cell], Key]) -> dict[Key, list[Cell]]:
    groups = defaultdict(list)
    for cell in cells:
        groups[key(cell)].append(cell)
    return dict(groups)


def gather(records: Sequence[Record], plan: Plan) -> list[Cell]:
    names = _dataset_names([record.settings for record in records] + [row.settings for row in plan.rows])
    cells: dict[str, Cell] = {}

    def cell_for(settings: Settings, all_options: dict[str, Any]) -> Cell:
        changes = departures(settings)
        data = {"dataset": settings.data_path or settings.dataset, "image_size": changes.pop("image_size", None)}
        cell = Cell(
            settings, all_options, names[settings.data_hash], data, changes, option_departures(settings, all_options)
        )
        # The labels alone would do, were a preset never to change between releases.
        same = settings.model_copy(update={"seed": 0, "data_hash": cell.dataset}).run_id
        return cells.setdefault(settings.preset + same, cell)

    for record in sorted(records, key=lambda record: record.run_id):
        cell = cell_for(record.settings, record.router_options)
        cell.runs[record.settings.seed] = record
        cell.expected.add(record.settings.seed)
    for row in plan.rows:
        cell_for(row.settings, row.router_options).expected.update(row.seeds)
    return list(cells.values())


def select(cells: Sequence[Cell], name: str) -> list[Cell]:
    """Of cells that differ only in the setting `name`, the one with the best validation accuracy."""
    known = CHOICES.keys() - {"seed", "router", "model", "dataset", "preset", "image_size"}
    known |= {option for cell in cells for option in cell.all_options}
    if name not in known:
        raise unknown("setting to select", name, known)
    winners = []
    for rivals in group(cells, lambda cell: cell.identity_without(name)).values():
        scores = {cell: _validation(cell) for cell in rivals if cell.done or not cell.unfilled} or {rivals[0]: {}}
        shared = set.intersection(*map(set, scores.values()))  # a lucky extra seed must not decide
        means = {cell: fmean([by_seed[seed] for seed in shared or by_seed] or [0]) for cell, by_seed in scores.items()}
        best = max(sorted(means, key=lambda cell: repr(cell.value_of(name))), key=means.__getitem__)
        winners.append(replace(best, selected=name, unnamed=(name,), candidates=len(scores)))
    return winners


def complete(cells: Sequence[Cell], baseline: str) -> list[Cell]:
    """In the order of the tables, with an empty cell for each hole, and with each data set's seeds expected of all."""
    whole = []
    for table in group(cells, lambda cell: cell.protocol).values():
        arms = group(table, lambda cell: cell.arm)
        for column in group(table, lambda cell: cell.dataset).values():
            seeds = set.union(*(cell.expected for cell in column))
            whole += [replace(cell, expected=seeds) for cell in column]
            for arm in arms.keys() - {cell.arm for cell in column}:
                where = {"dataset": column[0].dataset, "data_choices": column[0].data_choices}
                whole.append(replace(arms[arm][0], runs={}, expected=seeds, **where))  # type: ignore[arg-type]

    def order(cell: Cell) -> tuple[Any, ...]:
        settings = cell.settings
        protocol = PRESET_ORDER.index(settings.preset), cell.protocol
        arm = settings.method != baseline, settings.model != "capsnet", settings.method, cell.arm
        return protocol, dataset_order(cell.dataset), arm

    return sorted(whole, key=order)


def dataset_order(name: str) -> tuple[int, str]:
    return DATASETS.index(name) if name in DATASETS else len(DATASETS), name


def _validation(cell: Cell) -> dict[int, float]:
    scores = {seed: 0.0 for seed, record in cell.runs.items() if record.status == "diverged"}
    for record in cell.done:
        if (accuracy := metrics_of(record).validation_accuracy) is None:
            raise UserError(
                f"The run {record.run_id} held out no validation images, so nothing can be selected on them."
            )
        scores[record.settings.seed] = accuracy
    return scores


def _dataset_names(settings: Sequence[Settings]) -> dict[str, str]:
    """A name for each content. Two contents of one name are told apart by their hashes."""
    names = {s.data_hash: qualified(s.dataset, {"image_size": s.image_size}) for s in settings}
    counts = Counter(name for content, name in names.items() if not content.startswith(ABSENT))
    return {content: f"{name} #{content[:6]}" if counts[name] > 1 else name for content, name in names.items()}
