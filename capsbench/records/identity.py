"""Telling when two ids are one run: a router may have gained a comment, or a limit may be one that is never reached."""

from collections.abc import Hashable, Iterable
from typing import Any

from capsbench.records.schema import Record
from capsbench.settings.definition import LABELS, Settings
from capsbench.settings.presets import Extent, simplest


class RunIndex:
    """The runs of a results folder, each once: of two records of one run, the finished or else the earlier stands."""

    def __init__(self, records: Iterable[Record]) -> None:
        ordered = sorted(records, key=lambda record: (not record.is_final, record.started, record.run_id))
        self._extents: dict[tuple[str, bool], Extent] = {}
        for record in ordered:
            self._learn_extent(record)
        self._runs: dict[str, Record] = {}
        self.searches: dict[Hashable, Any] = {}  # that were read from these runs
        self._by_id = {r.run_id: self._runs.setdefault(self.identity(r.settings), r) for r in ordered}

    @property
    def records(self) -> list[Record]:
        return list(self._runs.values())

    def simplest(self, settings: Settings) -> Settings:
        extent = self._extents.get((settings.data_hash, settings.validation))
        return simplest(settings, extent) if extent else settings

    def identity(self, settings: Settings) -> str:
        by_code = self.simplest(settings).with_extension(settings.extension("router"))
        return by_code.model_copy(update={"image_size": None}).run_id  # the data's hash is of the resized images

    def get(self, run_id: str) -> Record | None:
        return self._by_id.get(run_id)

    def find(self, settings: Settings) -> Record | None:
        return self._runs.get(self.identity(settings))

    def adopt(self, settings: Settings) -> Settings:
        """The settings as they were spelt for this run before, so that they have its id."""
        record = self.find(settings)
        if record is None:
            return settings
        labelled = record.settings.model_copy(update=settings.model_dump(include=LABELS))
        return labelled.with_extension(settings.extension("dataset"))

    def _learn_extent(self, record: Record) -> None:
        settings, data = record.settings, record.data
        if data and not settings.folds:
            key, limit = (settings.data_hash, settings.validation), settings.test_limit
            scored_all = data.test_images and (limit is None or data.test_images < limit)
            before = self._extents[key].test_images if key in self._extents else None
            size = data.uncropped or data.image[1:]
            self._extents[key] = Extent(data.train_images, data.test_images if scored_all else before, size)
