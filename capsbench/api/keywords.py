"""Settings and the runtime as Python keywords, each named as its flag is."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from capsbench.data.given import are_splits, save_given
from capsbench.data.roles import Reading
from capsbench.data.source import DataSource
from capsbench.errors import UserError
from capsbench.extensions.finding import TORCHVISION, Extension
from capsbench.records.folders import DEFAULT_RESULTS_DIR
from capsbench.routing.router import Router
from capsbench.runs.classes import from_class
from capsbench.runs.resolve import PARTS
from capsbench.runs.runtime import RUNTIME_OPTIONS, Runtime
from capsbench.settings.choices import OPTION, SHORTHANDS, Choices, check_choice
from capsbench.settings.resources import data_folder
from capsbench.settings.study import Grid

BASES = {"router": Router, "dataset": DataSource} | {kind: base for kind, (base, _) in PARTS.items()}


def split_runtime(keywords: Mapping[str, Any]) -> tuple[Runtime, dict[str, Any]]:
    """The runtime that these keywords ask for, and the keywords that are left."""
    left = dict(keywords)
    results_dir = Path(left.pop("results_dir", DEFAULT_RESULTS_DIR)).expanduser()
    data_dir, device = data_folder(left.pop("data_dir", None)), left.pop("device", None)
    others = {name: left.pop(name) for name in RUNTIME_OPTIONS if name in left}
    return Runtime(results_dir, data_dir, None if device is None else str(device), **others), left


def as_choices(keywords: Mapping[str, Any], results_dir: Path) -> Choices:
    return {name: _checked(name, value, results_dir, keywords) for name, value in _named(keywords).items()}


def as_grid(keywords: Mapping[str, Any], results_dir: Path) -> Grid:
    """A list is an axis. So is a tuple, a range or an array, except as data."""
    grid: Grid = {}
    for name, value in _named(keywords).items():
        is_axis = isinstance(value, list if name == "dataset" else list | tuple | range | np.ndarray)
        values = value if is_axis and not are_splits(value) else [value]
        grid[name] = [_checked(name, one, results_dir, keywords) for one in values]
    return grid


def _named(keywords: Mapping[str, Any]) -> dict[str, Any]:
    named = {OPTION + key if key in SHORTHANDS else key: value for key, value in keywords.items() if value is not None}
    for name, value in {**named.pop("option", {}), **named.pop("options", {})}.items():
        if OPTION + name in named:
            raise UserError(f"{name} is given twice: by itself, and among the router's options.")
        named[OPTION + name] = value
    return named


def _checked(name: str, value: Any, results_dir: Path, others: Mapping[str, Any]) -> Any:
    value = value.item() if isinstance(value, np.generic) else str(value) if isinstance(value, Path) else value
    if name.startswith(OPTION):
        return value  # each router checks its own
    if name not in BASES or isinstance(value, str | Extension):
        return check_choice(name, value)
    if name == "dataset" and not isinstance(value, type):
        sides, *named = (np.ravel(others.get(key) or []).tolist() for key in ("image_size", "group", "label_column"))
        side = max((check_choice("image_size", side) for side in sides), default=None)
        group, label = (next(iter(own), None) for own in named)
        return str(save_given(value, results_dir, side, Reading(group, label)))
    if name == "backbone" and not isinstance(value, type):
        if not getattr(value, "__module__", "").startswith("torchvision.") or not hasattr(value, "__name__"):
            raise UserError('A backbone is a subclass of Backbone, or a name such as "torchvision:resnet18:DEFAULT".')
        return f"{TORCHVISION}{value.__name__}"
    return from_class(name, value, BASES[name])
