"""Settings as people read and type them."""

import shlex
from collections.abc import Mapping
from typing import Any

from capsbench.settings.presets import departures, option_departures
from capsbench.settings.schema import Settings
from capsbench.settings.study import SHORTHANDS


def typed(value: Any) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value).removesuffix(".0")


def qualified(name: str, values: Mapping[str, Any]) -> str:
    """Such as `dynamic (iterations=1)`."""
    return f"{name} ({', '.join(f'{key}={typed(value)}' for key, value in values.items())})" if values else name


def run_command(settings: Settings, all_options: dict[str, Any], seed: bool = True) -> str:
    """The command that makes this run."""
    is_capsnet = settings.model == "capsnet"
    words = ["--router", settings.router_path or settings.router] if is_capsnet else ["--model", settings.model]
    words += ["--dataset", settings.data_path or settings.dataset, "--preset", settings.preset]
    changed = departures(settings)
    if "epochs" in changed and settings.max_steps:  # --epochs alone would clear a preset's steps
        changed["max_steps"] = settings.max_steps
    for name, value in changed.items():
        if value is not None:
            words += [f"--{name.replace('_', '-')}", typed(value)]
    for name, value in option_departures(settings, all_options).items():
        is_number = name in SHORTHANDS and not isinstance(value, bool)
        words += [f"--{name}", typed(value)] if is_number else ["--option", f"{name}={typed(value)}"]
    return shlex.join(["capsbench", "run", *words, *(["--seed", str(settings.seed)] if seed else [])])
