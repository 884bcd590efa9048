"""Looking at data without training on it."""

from pathlib import Path
from typing import NamedTuple

from capsbench.data.catalog import archives, forget_own_data, load_dataset, load_source
from capsbench.data.download import Archive
from capsbench.data.splits import Splits
from capsbench.data.summary import summary
from capsbench.extensions.finding import Extension
from capsbench.files import make_writable_folder, replacing
from capsbench.runs.resolve import resolve
from capsbench.settings.choices import Choices


class State(NamedTuple):
    missing: list[Archive]
    training_images: int | None = None  # once it is verified


def data_state(dataset: Extension, data_dir: Path, fetch: bool) -> State:
    needed = archives(dataset, data_dir)
    if not needed and dataset.declared("input", "images") == "capsules":
        return State([])  # it is generated, which takes a while and verifies nothing
    missing = [archive for archive in needed if not archive.is_unpacked(data_dir)]
    return State([], len(load_source(dataset, data_dir).train.labels)) if fetch or not missing else State(missing)


def look_at(reference: str, data_dir: Path, sheet: Path | None, choices: Choices) -> tuple[list[str], Path | None]:
    """What `run` would load, in words; and a sheet of sample images."""
    from capsbench.probes.pictures import sample_sheet
    from capsbench.report.style import house_style

    settings = resolve({"dataset": reference} | choices)
    forget_own_data()
    splits = Splits(load_dataset(settings, data_dir), settings.validation, settings.crop, settings.test_limit)
    if splits.train.is_capsules:
        return summary(settings.dataset, splits), None
    sheet = sheet or Path(f"{Path(settings.dataset.replace(':', '-')).stem}-sample.png")
    make_writable_folder(sheet.parent)
    with house_style(), replacing(sheet) as file:
        sample_sheet(splits.train, splits.dataset.classes, settings.dataset).savefig(file, format="png", dpi=130)
    return summary(settings.dataset, splits), sheet
