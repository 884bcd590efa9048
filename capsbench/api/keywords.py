"""Settings as Python keywords, each named as its flag is."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from capsbench.data.given import are_splits, save_given
from capsbench.data.source import DataSource
from capsbench.errors import UserError
from capsbench.extensions.finding import TORCHVISION, Extension
from capsbench.routing.router import Router
from capsbench.runs.classes import from_class
from capsbench.runs.resolve import PARTS
from capsbench.settings.choices import ALIASES, OPTION, SHORTHANDS, Choices, check_choice
from capsbench.settings.study import Grid

BASES = {"router": Router, "dataset": DataSource} | {kind: base for kind, (base, _) in PARTS.items()}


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
    named: Choices = {}
    for key, value in keywords.items():
        if key in ("option", "options"):
            named |= {OPTION + name: own for name, own in (value or {}).items()}
        elif value is not None:
            named[OPTION + key if key in SHORTHANDS else ALIASES.get(key, key)] = value
    return named


def _checked(name: str, value: Any, results_dir: Path, others: Mapping[str, Any]) -> Any:
    value = value.item() if isinstance(value, np.generic) else str(value) if isinstance(value, Path) else value
    if name.startswith(OPTION):
        return value  # each router checks its own
    if name not in BASES or isinstance(value, str | Extension):
        return check_choice(name, value)
    if name == "dataset" and not isinstance(value, type):
        sides, groups = (np.ravel(others.get(key) or []).tolist() for key in ("image_size", "group"))
        side = max((check_choice("image_size", side) for side in sides), default=None)
        return str(save_given(value, results_dir, side, next(iter(groups), None)))
    if name == "backbone" and not isinstance(value, type):
        if not getattr(value, "__module__", "").startswith("torchvision.") or not hasattr(value, "__name__"):
            raise UserError('A backbone is a subclass of Backbone, or a name such as "torchvision:resnet18:DEFAULT".')
        return f"{TORCHVISION}{value.__name__}"
    return from_class(name, value, BASES[name])
