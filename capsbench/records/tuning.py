"""The search for an arm's learning rate, loss and options. It is the same for all, and is read from the records alone.

It tries three rates, then each alternative at the best point so far, and then the rates nearest to the best.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pydantic import BaseModel

from capsbench.extensions.finding import Extension
from capsbench.records.identity import RunIndex
from capsbench.records.schema import Record
from capsbench.settings.choices import OPTION, Choices
from capsbench.settings.definition import TUNING_SEED, Option, Settings
from capsbench.settings.presets import preset_of

RATIO = 2  # between neighbouring rates
FARTHEST = 8  # rungs from the preset's rate
STEPS = (1, 0.5, 2, 1.5, 3, 2.5, 4, 5, 6, 7, 8)  # in rungs from the best rate, in the order in which they are tried


class Alternative(BaseModel, frozen=True):
    """Another loss, or another value of a router's option."""

    name: str  # "loss", or "options.NAME"
    value: Option
    is_default: bool = False  # of the option, so settings leave it out
    source: str | None = None  # of a loss that is not built in
    path: str | None = None

    def applied(self, settings: Settings) -> Settings:
        if self.name == "loss":
            return settings.with_extension(Extension("loss", str(self.value), self.source, self.path))
        option = self.name.removeprefix(OPTION)
        others = {name: value for name, value in settings.options.items() if name != option}
        return settings.model_copy(update={"options": others if self.is_default else others | {option: self.value}})


class Trial(NamedTuple):
    rung: float
    rate: float
    alternatives: tuple[Alternative, ...]
    record: Record | None = None  # once it has ended

    @property
    def choices(self) -> Choices:
        return {"lr": self.rate} | {own.name: own.value for own in self.alternatives}

    def applied(self, settings: Settings) -> Settings:
        for alternative in self.alternatives:
            settings = alternative.applied(settings)
        return settings.model_copy(update={"lr": self.rate})

    def run(self, settings: Settings) -> Settings:
        return self.applied(settings).model_copy(update={"seed": TUNING_SEED})

    def merit(self) -> tuple[float, ...]:
        """Ties go to the plainer and the middle. If all fail, the lowest rate leads."""
        if (score := validation_score(self.record)) is None:
            return -1, -self.rung, -len(self.alternatives)
        return score, -len(self.alternatives), -abs(self.rung), -self.rung


@dataclass(frozen=True)
class Search:
    settings: Settings  # what is tuned, at any seed
    trials: list[Trial]  # so far, in order
    chosen: Trial | None = None

    @property
    def has_failed(self) -> bool:
        scored = (trial.record for trial in self.trials if validation_score(trial.record) is not None)
        return bool(self.chosen) and not any(record and record.has_learned for record in scored)

    @property
    def at_edge(self) -> bool:
        """No lower rate than the chosen one was tried, or no higher."""
        rungs = [trial.rung for trial in self.trials]
        return self.chosen is not None and self.chosen.rung in (min(rungs), max(rungs))

    def runs(self) -> list[Settings]:
        return [trial.run(self.settings) for trial in self.trials]


def search(settings: Settings, index: RunIndex, budget: int = 0, alternatives: Sequence[Alternative] = ()) -> Search:
    """With no budget of trials, it ends once the rates on both sides of the best have been tried."""
    middle, waiting = preset_of(settings)["lr"], list(alternatives)

    def trial(rung: float, taken: tuple[Alternative, ...] = ()) -> Trial:
        rate = middle * RATIO**rung
        new = Trial(rung, float(f"{rate:.2g}") if rung % 1 else rate, taken)
        record = index.find(new.run(settings))
        return new._replace(record=record) if record and record.is_final else new

    trials = [trial(rung) for rung in (-1, 0, 1)]
    while all(own.record for own in trials):
        best = max(trials, key=Trial.merit)
        rungs = _untried_rungs(best, trials, STEPS if budget else STEPS[:1])
        if len(trials) == budget or not (waiting or rungs):
            return Search(settings, trials, best)
        if waiting:
            new = waiting.pop(0)
            trials.append(trial(best.rung, (*(own for own in best.alternatives if own.name != new.name), new)))
        else:
            trials.append(trial(rungs[0], best.alternatives))
    return Search(settings, trials)


def _untried_rungs(best: Trial, trials: Sequence[Trial], steps: Sequence[float]) -> list[float]:
    """Of two at one distance, first the one that no trial has had."""
    seen, own = {t.rung for t in trials}, {t.rung for t in trials if t.alternatives == best.alternatives}
    near = (rung for step in steps for rung in sorted((best.rung - step, best.rung + step), key=seen.__contains__))
    return [rung for rung in near if rung not in own and abs(rung) <= FARTHEST]


def validation_score(record: Record | None) -> float | None:
    """The verdicts' measure, on the validation images. None for a run that diverged, or collapsed on them."""
    if not (record and record.metrics and record.data):
        return None
    if record.is_collapse(record.metrics.validation_commonest_prediction):
        return None
    balanced = record.metrics.validation_balanced_accuracy
    return balanced if record.data.is_uneven and balanced is not None else record.metrics.validation_accuracy
