"""The search for a learning rate, which is the same for every router. Its state is read from the records alone."""

from dataclasses import dataclass

from capsbench.records.identity import RunIndex
from capsbench.records.schema import Record
from capsbench.settings.definition import TUNING_SEED, Settings
from capsbench.settings.presets import preset_of

RATIO = 2  # between neighbouring rates
FARTHEST = 8  # rungs from the preset's rate


@dataclass(frozen=True)
class Search:
    settings: Settings  # what is tuned, at any rate and seed
    tried: dict[float, Record | None]  # the grid so far, in order; None where no run has ended
    rate: float | None = None  # once it is chosen
    at_edge: bool = False  # the best rate is the farthest that may be tried

    @property
    def has_failed(self) -> bool:
        return self.rate is not None and not any(record and record.has_learned for record in self.tried.values())

    def runs(self) -> list[Settings]:
        return [self.settings.model_copy(update={"lr": rate, "seed": TUNING_SEED}) for rate in self.tried]


def search(settings: Settings, index: RunIndex) -> Search:
    """Three rates around the preset's, and one more while the best lies at an edge. Ties go to the middle."""
    middle = preset_of(settings)["lr"]

    def rate(rung: int) -> float:
        return middle * RATIO**rung

    def ended(rung: int) -> Record | None:
        record = index.find(settings.model_copy(update={"lr": rate(rung), "seed": TUNING_SEED}))
        return record if record and record.is_final else None

    def merit(rung: int) -> tuple[float, ...]:
        accuracy = validation_accuracy(runs[rung])
        return (-1, -rung) if accuracy is None else (accuracy, -abs(rung), -rung)  # if all diverge, go lower

    low, high = -1, 1
    while True:
        runs = {rung: ended(rung) for rung in range(low, high + 1)}
        tried = {rate(rung): record for rung, record in runs.items()}
        if not all(runs.values()):
            return Search(settings, tried)
        best = max(runs, key=merit)
        if low < best < high or abs(best) == FARTHEST:
            return Search(settings, tried, rate(best), abs(best) == FARTHEST)
        low, high = min(low, best - 1), max(high, best + 1)


def validation_accuracy(record: Record | None) -> float | None:
    return record.metrics.validation_accuracy if record and record.metrics else None
