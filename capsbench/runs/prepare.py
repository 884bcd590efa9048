"""Settings meet their data: it is loaded, they are checked against it, and the run gets its id."""

from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch

from capsbench.console import say
from capsbench.data.catalog import data_hash, load_dataset
from capsbench.data.dataset import Dataset
from capsbench.data.folds import fold_of
from capsbench.data.splits import Splits, split
from capsbench.data.summary import summary
from capsbench.errors import UserError
from capsbench.model.features import Features
from capsbench.model.networks import network_class
from capsbench.records.folders import RunFolder, read_runs
from capsbench.records.identity import RunIndex
from capsbench.runs.pretrained import stored_features, with_weights
from capsbench.settings.definition import Settings
from capsbench.settings.presets import Extent, simplest
from capsbench.stop import Stop
from capsbench.training.loop import task_of


def prepare(settings: Settings, data_dir: Path) -> Splits:
    """Load the data, and refuse settings that do not suit it."""
    splits = _splits(load_dataset(settings, data_dir), settings)
    if settings.shift >= max(splits.size):
        raise UserError(f"shift cannot be {settings.shift}: it would move images out of their frame.")
    if splits.dataset.objects > 1 and settings.decoder == "unmasked":
        raise UserError(f"An unmasked decoder cannot draw the overlapping digits of {settings.dataset} apart.")
    if data_hash(settings, data_dir) != settings.data_hash:
        raise UserError(
            f"The content of {settings.dataset} is not what the run {settings.run_id} is defined on: its files, or "
            "the way that it is made, have changed. Trained weights can still predict; to score, train a new run."
        )
    network_class(settings).footprint(settings, task_of(splits), settings.batch_size)
    return splits


def encode_ahead(settings: Settings, data_dir: Path, device: torch.device, stop: Stop) -> Features | None:
    """The features of a frozen backbone, which all folds share."""
    if not settings.is_frozen:
        return None
    return stored_features(settings, load_dataset(settings, data_dir), data_dir, device, stop.check)


def say_data(settings: Settings, data_dir: Path) -> None:
    splits = prepare(settings, data_dir)
    say("\n".join(summary(settings.dataset, splits)))
    if settings.batch_size > (images := len(splits.train.labels)):
        say(f"The batch is larger than the training set, so each step takes all {images:,} images.")


def simplified(settings: Settings, data_dir: Path) -> Settings:
    """`prepare`, and then the settings without any limit that the data never reaches."""
    splits = prepare(settings, data_dir)
    return simplest(settings, Extent(len(splits.train.labels), splits.test_images, splits.uncropped or splits.size))


def identified(settings: Settings, data_dir: Path, results_dir: Path) -> Settings:
    """With its data's hash, and spelt as the folder already has this run, if it does. A finished one needs no data."""
    settings = with_weights(settings, results_dir).model_copy(update={"data_hash": data_hash(settings, data_dir)})
    if RunFolder(results_dir / settings.run_id).has_ended():
        return settings
    index = RunIndex(read_runs(results_dir)[0].values())
    earlier = index.find(settings)
    return index.adopt(settings if earlier and earlier.is_final else simplified(settings, data_dir))


def _splits(dataset: Dataset, settings: Settings) -> Splits:
    how = settings.validation, settings.crop, settings.test_limit
    if not settings.redraw:
        seed = settings.seed if settings.fold is None else settings.fold
        return split(fold_of(dataset, settings.folds, seed) if settings.folds else dataset, *how)
    if not dataset.world:
        raise UserError(f"redraw does not apply: {settings.dataset} cannot generate other data for each seed.")
    if settings.folds:
        raise UserError(f"Folds share one world of {settings.dataset}, so they need --redraw false.")
    return _redrawn(dataset.world, settings.seed, *how) if settings.seed else split(dataset, *how)


@lru_cache(maxsize=1)  # a world may be large, and the next run seldom has the same
def _redrawn(world: Callable[[int], Dataset], seed: int, *how: Any) -> Splits:
    return Splits(world(seed), *how)
