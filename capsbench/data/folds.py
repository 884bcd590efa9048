"""Cross-validation: all the labelled images are dealt into folds, and a run's seed says which is its test."""

from dataclasses import replace
from functools import lru_cache

import torch

from capsbench.data.dataset import Dataset, Split, drawn_for_validation
from capsbench.data.roles import TEST, TRAIN, VALIDATION
from capsbench.data.scenes import as_scenes
from capsbench.errors import UserError
from capsbench.seeds import stream


@lru_cache(maxsize=4)
def fold_of(dataset: Dataset, folds: int, seed: int) -> Dataset:
    """Seeds 0 to `folds` - 1 test each image once, and the next ones deal again. Copies and groups stay together."""
    if dataset.unfamiliar:
        raise UserError("folds does not apply: this data set's test images are unlike its others.")
    whole = Split.join(filter(None, (dataset.train, dataset.validation, dataset.test)))
    labels = as_scenes(whole).labels[:, 0]
    units = torch.arange(len(labels)) if dataset.units is None else dataset.units.unique(return_inverse=True)[1]
    classes = torch.zeros(int(units.max()) + 1, dtype=torch.int64).scatter_reduce(0, units, labels, "amax")
    if folds > len(classes):
        raise UserError(f"folds cannot be {folds}: there are only {len(classes):,} distinct images or groups.")

    order = torch.randperm(len(classes), generator=stream("folds", seed // folds))
    is_test = order[classes[order].argsort(stable=True)].argsort() % folds == seed % folds  # dealt class by class
    is_held = torch.zeros_like(is_test).masked_scatter(~is_test, drawn_for_validation(classes[~is_test]))
    train, validation, test = (whole.take(chosen[units]) for chosen in (~is_test & ~is_held, is_held, is_test))
    if lacking := sorted(set(test.labels.flatten().tolist()) - set(train.labels.flatten().tolist())):
        raise UserError(f"The class {dataset.classes[lacking[0]]!r} is too small for folds: one fold holds all of it.")
    origins = {TRAIN: "the other folds", VALIDATION: "a tenth of those", TEST: f"fold {seed % folds + 1} of {folds}"}
    origin = dataset.origin._replace(splits=origins, copies=0)
    return replace(dataset, train=train, validation=validation, test=test, origin=origin, truth=None, units=None)
