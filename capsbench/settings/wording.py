"""Settings as people read and type them."""

import shlex
from collections.abc import Mapping
from typing import Any

from capsbench.settings.choices import OPTION, Choices
from capsbench.settings.definition import Settings
from capsbench.settings.presets import departures, option_departures
from capsbench.settings.study import TUNE, TUNE_ON


def typed(value: Any) -> str:
    if value is None:
        return "null"
    if isinstance(value, bool):
        return str(value).lower()
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


def qualified(name: str, values: Mapping[str, Any]) -> str:
    """Such as `dynamic (iterations=1)`."""
    return f"{name} ({listed})" if (listed := assignments(values)) else name


def backbone_of(settings: Settings) -> str | None:
    """A pretrained one, with all that bears on the time of a step."""
    changes = {"backbone_size": settings.backbone_size, "backbone_lr": settings.backbone_lr or None}
    return qualified(settings.backbone, changes) if settings.is_pretrained else None


def title(settings: Settings, all_options: dict[str, Any]) -> str:
    """A run's label, with all that sets it apart: `em (iterations=2) on mnist (quick, lr=0.01, seed 0)`."""
    changes = departures(settings) | ({"lr": settings.lr} if settings.is_tuning else {})
    parts = [settings.preset, assignments(changes), "tuning" if settings.is_tuning else f"seed {settings.seed}"]
    arm = qualified(settings.method, option_departures(settings, all_options))
    return f"{arm} on {settings.dataset} ({', '.join(filter(None, parts))})"


def assignments(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{key.removeprefix(OPTION)}={typed(value)}" for key, value in values.items() if value is not None)


def flags_for(choices: Choices) -> list[str]:
    words = []
    for name, value in choices.items():
        if name == TUNE:
            words.append("--tune" if value else "--no-tune")
        elif name == TUNE_ON:
            words += [word for key, other in value.items() for word in ("--tune-on", f"{key}={typed(other)}")]
        elif name.startswith(OPTION):
            words += ["--option", f"{name.removeprefix(OPTION)}={typed(value)}"]
        elif value is not None:
            words += [f"--{name.replace('_', '-')}", typed(value)]
    return words


def matrix_command(choices: Choices) -> str:
    return shlex.join(["capsbench", "matrix", *flags_for(choices)])
