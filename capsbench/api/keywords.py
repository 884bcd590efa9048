"""Settings as Python keywords, each named as its flag is."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from capsbench.data.given import save_given
from capsbench.data.source import DataSource
from capsbench.extensions.finding import Extension
from capsbench.routing.router import Router
from capsbench.runs.classes import from_class
from capsbench.runs.resolve import PARTS
from capsbench.settings.choices import ALIASES, OPTION, SHORTHANDS, Choices, check_choice
from capsbench.settings.study import Grid

BASES = {"router": Router, "dataset": DataSource} | {kind: base for kind, (base, _) in PARTS.items()}


def as_choices(keywords: Mapping[str, Any], results_dir: Path) -> Choices:
    return {name: _checked(name, value, results_dir) for name, value in _named(keywords).items()}


def as_grid(keywords: Mapping[str, Any], results_dir: Path) -> Grid:
    """A list is an axis. So is a tuple, a range or an array, except as data."""
    grid: Grid = {}
    for name, value in _named(keywords).items():
        is_axis = isinstance(value, list if name == "dataset" else list | tuple | range | np.ndarray)
        grid[name] = [_checked(name, one, results_dir) for one in (value if is_axis else [value])]
    return grid


def _named(keywords: Mapping[str, Any]) -> dict[str, Any]:
    named: Choices = {}
    for key, value in keywords.items():
        if key in ("option", "options"):
            named |= {OPTION + name: own for name, own in (value or {}).items()}
        elif value is not None:
            named[OPTION + key if key in SHORTHANDS else ALIASES.get(key, key)] = value
    return named


def _checked(name: str, value: Any, results_dir: Path) -> Any:
    value = value.item() if isinstance(value, np.generic) else str(value) if isinstance(value, Path) else value
    if name.startswith(OPTION):
        return value  # each router checks its own
    if name not in BASES or isinstance(value, str | Extension):
        return check_choice(name, value)
    if name == "dataset" and not isinstance(value, type):
        return str(save_given(value, results_dir))
    return from_class(name, value, BASES[name])
