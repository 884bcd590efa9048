"""An arm is one router on one data set under the same settings: its runs differ in nothing but the seed."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property
from statistics import fmean, harmonic_mean
from typing import Any, NamedTuple, TypeVar

import numpy as np

from capsbench.errors import UserError
from capsbench.records.frame import measures
from capsbench.records.identity import RunIndex
from capsbench.records.plans import ABSENT, Row
from capsbench.records.schema import Record
from capsbench.records.tuning import Search, validation_score
from capsbench.settings import definition
from capsbench.settings.choices import OPTION, Choices
from capsbench.settings.definition import CHOICES, EXTENSIBLE, Settings
from capsbench.settings.names import builtin_datasets
from capsbench.settings.presets import departures, option_departures
from capsbench.settings.study import TRIALS, TUNE, TUNE_ON
from capsbench.settings.wording import matrix_command, qualified

PRESET_ORDER = ("standard", "paper", "matrix", "matrix-small", "small", "quick")
LENGTHS = {"max_steps", "epochs"}
T = TypeVar("T")
Key = TypeVar("Key", bound=Hashable)


class Tuning(NamedTuple):
    """How an arm's rate was chosen on validation images: by a search, or by `--select lr`."""

    scores: Mapping[float, float | None]  # by rate, in order
    is_search: bool = False
    proxy: Choices = {}  # where the search's runs differ from the arm's
    has_failed: bool = False
    at_edge: bool = False
    is_across_folds: bool = False  # one search served all folds, so it saw the test images of some
    trials: int = 0
    tuned: frozenset[str] = frozenset()  # what the search could change beside the rate
    chosen: Choices = {}  # of those. Under folds, it is the first fold's.


@dataclass(eq=False)
class Arm:
    settings: Settings  # at any of its seeds
    options: dict[str, Any]  # all its router's
    dataset: str  # as tables name it
    seeds: set[int]  # that are planned
    runs: dict[int, Record]
    tuning: Tuning | None = None
    selected: Mapping[str, int] = field(default_factory=dict)  # the setting that `--select` chose, of how many values
    is_published: bool = False  # a rival of an entry
    declared: dict[int, datetime] = field(default_factory=dict)  # when each seed was first planned
    name: str = ""  # of its router, as tables show it
    label: str = ""  # of its row in its study's tables
    column: str = ""  # and of its column

    @cached_property
    def conditions(self) -> Choices:
        """Its preset, and all else that sets it apart but its router and its data."""
        found = {"preset": self.settings.preset} | departures(self.settings)
        if self.settings.protocol_version != definition.PROTOCOL_VERSION:
            found["protocol_version"] = self.settings.protocol_version
        if chosen := [*(["tuned"] if self.is_searched else []), *(f"best {name}" for name in self.selected)]:
            found["chosen"] = ", ".join(chosen)
        return without(found, "image_size", "scenes", self.tuning and "lr", *self.selected)

    @cached_property
    def own_options(self) -> Choices:
        """Where its router departs from the preset."""
        return without(option_departures(self.settings, self.options), *self.selected)

    @property
    def is_searched(self) -> bool:
        return bool(self.tuning and self.tuning.is_search)

    @property
    def is_control(self) -> bool:
        """Whether it does not route."""
        return not self.settings.has_router or self.settings.extension("router").declared("is_control", False)

    @property
    def protocol(self) -> str:
        return protocol_name(self.conditions)

    @property
    def router(self) -> str:
        return qualified(self.name or self.settings.method, self.own_options)

    @cached_property
    def key(self) -> str:
        """Equal for one arm in two studies."""
        chosen = (self.settings.lr, self.tuning.chosen) if self.tuning and self.tuning.is_search else None
        return repr((self.dataset, self.settings.method, self.own_options, self.conditions, chosen))

    @property
    def done(self) -> list[Record]:
        return [record for _, record in sorted(self.runs.items()) if record.status == "done"]

    @cached_property
    def rows(self) -> dict[int, dict[str, Any]]:
        """Of its runs that have ended, in the frame, by seed. One that diverged scores as a guess would."""
        data = next((record.data for record in self.runs.values() if record.data), None)
        chance = dict.fromkeys(("test_accuracy", "balanced_accuracy"), data.chance if data else 0.0)
        ended = sorted((seed, record) for seed, record in self.runs.items() if record.is_final)
        return {seed: measures(record) | (chance if record.status == "diverged" else {}) for seed, record in ended}

    @cached_property
    def rights(self) -> np.ndarray:
        """[runs, images]: which test images each finished run got right, of those that kept that."""
        return np.array([record.right_images for record in self.done if record.right] or np.zeros((0, 0)), np.float32)

    def values(self, column: str, where: str | None = None) -> dict[int, Any]:
        """By seed, from the rows that have one, and in which the column `where` is true."""
        rows = ((seed, row) for seed, row in self.rows.items() if where is None or row.get(where))
        return {seed: row[column] for seed, row in rows if row.get(column) is not None}

    @property
    def is_uneven(self) -> bool:
        return any(self.values("uneven").values())

    @property
    def accuracies(self) -> dict[int, float]:
        return self.values("test_accuracy")

    @cached_property
    def scores(self) -> dict[int, float]:
        """What verdicts go by: balanced accuracy if the classes are uneven. Every run counts."""
        return self.values("balanced_accuracy" if self.is_uneven else "test_accuracy")

    @property
    def test_images(self) -> int:
        """That are independent trials. Under balanced accuracy the small classes weigh more, so they are fewer."""
        images = max(self.values("independent_test_images").values(), default=1)
        counts = next((r.data.test_counts for r in self.done if r.data and r.data.is_uneven), [])
        return (
            min(images, round(len(present) * harmonic_mean(present)))
            if (present := [*filter(None, counts)])
            else images
        )

    @property
    def unfilled(self) -> list[int]:
        """The planned seeds that have no final record."""
        return sorted(self.seeds - {seed for seed, record in self.runs.items() if record.is_final})

    @property
    def caveat(self) -> str:
        """What a verdict on this arm must say of its learning rate."""
        if not self.tuning:
            return "untuned"
        if self.tuning.has_failed:
            return "tuning failed"
        if self.tuning.is_across_folds:
            return "rate chosen on test folds"
        if self.tuning.proxy.keys() & LENGTHS and not self.tuning.trials:  # with trials, it is a quarter or more
            return "short tuning"
        if self.tuning.proxy.keys() - LENGTHS - {"test_limit"}:
            return "borrowed rate"
        return "rate at an edge" if self.tuning.at_edge else ""

    @property
    def rate_effect(self) -> float:
        """How far validation accuracy moved, on average, from its own rate to the two beside it."""
        if self.caveat or not self.tuning or self.settings.lr not in self.tuning.scores:
            return 0
        scores = list(self.tuning.scores.values())
        place = list(self.tuning.scores).index(self.settings.lr)
        beside = [score for score in scores[:place][-1:] + scores[place + 1 :][:1] if score is not None]
        return fmean([abs((scores[place] or 0) - score) for score in beside] or [0])

    def value_of(self, name: str) -> Any:
        if name in EXTENSIBLE:
            return self.settings.extension(name).label
        return getattr(self.settings, name) if name in CHOICES else self.options.get(name)

    def rank(self, name: str) -> tuple[float, str]:
        """Orders the values of a setting, whatever their type."""
        value = self.value_of(name)
        return (value, "") if isinstance(value, int | float) else (math.inf, str(value))

    def key_without(self, *names: str) -> str:
        parts = (without(part, *names) for part in (self.own_options, self.conditions))
        return repr((self.dataset, self.settings.method, *parts))

    def command(self, seeds: Iterable[int]) -> str:
        settings, changes = self.settings, departures(self.settings)
        choices: Choices = {settings.method_extension.kind: None, "dataset": settings.data_reference}
        choices |= {"preset": settings.preset} | changes
        choices |= {kind: settings.extension(kind).reference for kind in choices.keys() & set(EXTENSIBLE) - {"dataset"}}
        if "epochs" in changes:  # alone, it would clear a preset's number of steps
            choices["max_steps"] = settings.max_steps
        choices |= {OPTION + name: value for name, value in option_departures(settings, self.options).items()}
        if self.tuning and self.tuning.is_search:
            tunable = settings.extension("router").declared("tunable", {}).keys() & self.options.keys()
            held = {OPTION + name: self.options[name] for name in sorted(tunable)}
            held["loss"] = settings.extension("loss").reference
            choices |= without(held, *self.tuning.tuned) if self.tuning.trials else {}
            choices |= {"lr": None, TUNE: True, TUNE_ON: self.tuning.proxy, TRIALS: self.tuning.trials}
        return matrix_command(choices | {"seed": ",".join(map(str, sorted(seeds)))})


def group(items: Iterable[T], key: Callable[[T], Key]) -> dict[Key, list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def without(values: Mapping[str, Any], *names: object) -> Choices:
    return {name: value for name, value in values.items() if name not in names}


def protocol_name(conditions: Mapping[str, Any]) -> str:
    """Such as `small (capsule_layers=2), tuned`."""
    changes = without(conditions, "preset", "chosen", "protocol_version")
    version = conditions.get("protocol_version")
    marks = conditions.get("chosen"), version and f"protocol version {version}"
    return ", ".join([qualified(conditions.get("preset", "several presets"), changes), *filter(None, marks)])


def dataset_names(settings: Iterable[Settings]) -> dict[str, str]:
    """By the hash of the content. Two contents of one name are told apart by their hashes."""
    plainest_last = sorted(settings, key=lambda s: (s.image_size is None, s.dataset))
    names = {content: _dataset_name(own) for content, own in {s.data_hash: s for s in plainest_last}.items()}
    counts = Counter(name for content, name in names.items() if not content.startswith(ABSENT))
    return {content: f"{name} #{content[:6]}" if counts[name] > 1 else name for content, name in names.items()}


def _dataset_name(settings: Settings) -> str:
    if earlier := settings.extension("dataset").declared("earlier", {}).get(settings.data_hash[:12]):
        return f"{settings.dataset} ({earlier})"
    return qualified(settings.dataset, {"image_size": settings.image_size, "scenes": settings.scenes})


def arms_of(rows: Iterable[Row], index: RunIndex, datasets: Mapping[str, str]) -> list[Arm]:
    """Each has the runs whose ids its rows hold, and no others."""
    arms: dict[tuple[str, str, str], Arm] = {}
    for row in rows:
        settings, found = index.simplest(row.settings), row.search(index)
        tuning, chosen = (_tuning(row, found, index), found.chosen) if found else (None, None)
        dataset = datasets[settings.data_hash]
        same = index.identity(settings.model_copy(update={"seed": 0, "data_hash": dataset}))
        # Each fold chooses for itself. Otherwise, rows whose searches chose differently are different arms.
        choice = found and (found.settings.fold is not None or (chosen.choices if chosen else {}))
        settings = settings.model_copy(update={"lr": chosen.rate}) if chosen else settings
        arm = arms.setdefault(
            (settings.preset, same, repr(choice)),
            Arm(settings, row.router_options, dataset, set(), {}, tuning, is_published=row.is_published),
        )
        arm.seeds.update(row.seeds)
        arm.declared = (dict.fromkeys(row.seeds, row.declared) if row.declared else {}) | arm.declared
        arm.runs |= {seed: record for seed, run_id in row.run_ids.items() if (record := index.get(run_id))}
    return list(arms.values())


def _tuning(row: Row, found: Search, index: RunIndex) -> Tuning:
    taken = found.chosen.alternatives if found.chosen else ()
    alike = sorted((trial for trial in found.trials if trial.alternatives == taken), key=lambda trial: trial.rate)
    return Tuning(
        {trial.rate: validation_score(trial.record) for trial in alike},
        is_search=True,
        proxy=(proxy := _proxy(index.simplest(row.settings), index.simplest(found.settings))),
        has_failed=found.has_failed,
        at_edge=found.at_edge,
        is_across_folds=bool(row.settings.folds) and found.settings.fold is None and "dataset" not in proxy,
        trials=row.trials,
        tuned=frozenset(own.name for own in row.alternatives),
        chosen={own.name: own.value for own in taken},
    )


def select(arms: Sequence[Arm], name: str) -> list[Arm]:
    """Of arms that differ only in the setting `name`, the one with the best validation accuracy."""
    winners = [
        arm for arm in arms if arm.tuning and name in ("lr", *(n.removeprefix(OPTION) for n in arm.tuning.tuned))
    ]
    for rivals in group((arm for arm in arms if arm not in winners), lambda arm: arm.key_without(name)).values():
        ended = sorted((arm for arm in rivals if arm.done or not arm.unfilled), key=lambda arm: arm.rank(name))
        scores = {arm: _validation(arm) for arm in ended} or {rivals[0]: {}}
        shared = set.intersection(*map(set, scores.values()))  # a lucky extra seed must not decide
        means = {arm: fmean([by_seed[seed] for seed in shared or by_seed] or [0]) for arm, by_seed in scores.items()}
        best, ordered = max(means, key=means.__getitem__), list(means)
        by_value = {arm.value_of(name): mean for arm, mean in means.items()}
        tuning = Tuning(by_value, at_edge=best in (ordered[0], ordered[-1])) if name == "lr" else best.tuning
        winners.append(replace(best, tuning=tuning, selected={name: len(by_value)}))
    return winners


def common_conditions(arms: Collection[Arm]) -> Choices:
    """A network with no router shares whatever means nothing to it."""
    every = {name: value for arm in arms for name, value in arm.conditions.items()}
    return {
        name: value
        for name, value in every.items()
        if all(arm.conditions.get(name, ...) == value for arm in arms if arm.settings.takes(name))
    }


def labelled(arms: Sequence[Arm], baseline: str | None, names: Mapping[str, str]) -> list[Arm]:
    """For one study's tables, in their order. A setting that is the same down a column is named in its heading."""
    arms, everywhere = [replace(arm, name=names.get(arm.settings.method, "")) for arm in arms], common_conditions(arms)
    for column in group(arms, lambda arm: arm.dataset).values():
        shared = common_conditions(column)
        for arm in column:
            arm.column = qualified(arm.dataset, without(shared, *everywhere))
            arm.label = qualified(arm.name or arm.settings.method, arm.own_options | without(arm.conditions, *shared))
        for alike in group(column, lambda arm: arm.label).values():
            for arm in alike if len(alike) > 1 else ():  # their rates come from different searches
                arm.label = qualified(arm.label, {"lr": arm.settings.lr})

    def order(arm: Arm) -> tuple[Any, ...]:
        settings = arm.settings
        changes = sorted(without(arm.conditions, "preset", *everywhere))
        conditions = PRESET_ORDER.index(settings.preset), [(name, arm.rank(name)) for name in changes]
        router = settings.method != baseline, not settings.has_router, settings.method, arm.label
        return dataset_order(arm.dataset), conditions, router

    return sorted(arms, key=order)


def dataset_order(name: str) -> tuple[int, str]:
    return (*builtin_datasets(), plain := name.partition(" (")[0]).index(plain), name


def _proxy(own: Settings, searched: Settings) -> Choices:
    ours, theirs = departures(own), departures(searched)
    names = [name for name in ("router", "model", "preset") if getattr(own, name) != getattr(searched, name)]
    names += [name for name in ours | theirs if name != "lr" and ours.get(name, ...) != theirs.get(name, ...)]
    data = {"dataset": searched.data_reference} if searched.dataset != own.dataset else {}
    options = {OPTION + name: value for name, value in searched.options.items() if own.options.get(name) != value}
    values = {name: value for name in names if (value := getattr(searched, name)) is not None}
    return data | (without(values, "epochs") if "max_steps" in values else values) | options


def _validation(arm: Arm) -> dict[int, float]:
    scores = arm.values("validation_accuracy")
    if lacking := [record.run_id for record in arm.done if record.settings.seed not in scores]:
        raise UserError(f"The run {lacking[0]} held out no validation images, so nothing can be selected on them.")
    return {seed: 0.0 for seed, record in arm.runs.items() if record.status == "diverged"} | scores
