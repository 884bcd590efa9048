"""The recipes, as departures from the defaults of `Settings`; and a run's settings, as departures from its recipe."""

import math
from functools import cache
from typing import Any, NamedTuple

from capsbench.errors import UserError
from capsbench.extensions.finding import Extension, builtin
from capsbench.settings.definition import CHOICES, EXTENSIBLE, Settings

SMALL_PRESETS = ("quick", "small")
FAIR_PRESETS = (*SMALL_PRESETS, "standard")  # for comparing routers. The others are the papers' recipes.
_FAIR: dict[str, Any] = {"read_out": "learned"}
_SMALL_NETWORK: dict[str, Any] = _FAIR | {"channels": 32, "types": 8, "lr": 3e-3, "epochs": None}
_MATRIX_NETWORK: dict[str, Any] = {
    "router": "em",
    "model": "matrix",
    "capsule_layers": 3,
    "loss": "spread",
    "batch_size": 64,
    "lr": 3e-3,
    "epochs": 100,
}
_PRESETS: dict[str, dict[str, Any]] = {
    "standard": _FAIR,
    "quick": _SMALL_NETWORK | {"max_steps": 400},
    "small": _SMALL_NETWORK | {"max_steps": 2000, "lr": 6e-3},
    "matrix": _MATRIX_NETWORK | {"channels": 32, "types": 32},
    "matrix-small": _MATRIX_NETWORK | {"channels": 64, "types": 8, "hidden_types": 16},
    "paper": {
        "primary_divisor": 32.0,
        "init": "truncated",
        "schedule": "exponential",
        "epochs": None,
        "max_steps": 300_000,
        "validation": False,
        "recon_weight": 0.01,
        "options": {"class_bias": True, "weight_std": 0.1},
    },
}
# For data that is capsules already, the presets differ only in length.
_CAPSULES: dict[str, Any] = _FAIR | {
    "model": "routed",
    "lr": 0.02,
    "epochs": None,
    "shift": 0,
    "standardise": "dataset",
}
_CAPSULE_STEPS = {"quick": 600, "small": 3000, "standard": 3000}
# So do they for a head on a pretrained backbone. Its images are not augmented, so that its features can be stored.
_PRETRAINED: dict[str, Any] = _FAIR | {
    "types": 8,
    "lr": 3e-3,
    "batch_size": 64,
    "recon_weight": 0.0,
    "scale_votes": True,
}
_PRETRAINED |= {"shift": 0, "options": {"shared_weights": True}, "epochs": None}
_PRETRAINED_LENGTHS = {"quick": {"max_steps": 500}, "small": {"max_steps": 2000}, "standard": {"epochs": 10}}
# Those three presets were made for ten classes of small images on black. Other data saturates the squash without these.
_OWN_DATA: dict[str, dict[str, Any]] = {
    "images": {"scale_votes": True, "standardise": "dataset", "stride": None},
    "capsules": {"scale_votes": True},
}
ONLY_IF_TAKEN = ("scale_votes", "stride")  # of those, the ones that a network may lack

_DEFAULTS: dict[str, Any] = {name: field.default for name, field in CHOICES.items()} | {"options": {}}
_NOT_PROTOCOL = {"router", "dataset", "preset", "seed"}


def preset_values(
    preset: str, dataset: Extension | None, input: str = "images", is_pretrained: bool = False, has_scenes: bool = False
) -> dict[str, Any]:
    """A data set has defaults of its own, and may depart from a preset."""
    if is_pretrained and input == "images":
        if preset not in FAIR_PRESETS:
            raise UserError(f"The {preset} preset has a backbone of its own. Choose from: {', '.join(FAIR_PRESETS)}.")
        return _DEFAULTS | _PRETRAINED | _PRETRAINED_LENGTHS[preset]
    if has_scenes:  # a decoder could not draw their objects apart, and a large image makes no more capsules
        return preset_values(preset, dataset, input) | {"recon_weight": 0.0, "stride": None}
    is_own = not dataset or bool(dataset.path) or dataset.name not in builtin("dataset")
    defaults = _OWN_DATA[input] if is_own and preset in FAIR_PRESETS else {}
    defaults = defaults | (dataset.declared("defaults", {}) if dataset else {})
    departing = dataset.declared("presets", {}) if dataset else {}
    if input == "images":
        return _DEFAULTS | defaults | _PRESETS[preset] | departing.get(preset, {})
    if preset not in _CAPSULE_STEPS:
        raise UserError(f"The {preset} preset is for images. For capsules, choose from: {', '.join(_CAPSULE_STEPS)}.")
    return _DEFAULTS | _CAPSULES | {"max_steps": _CAPSULE_STEPS[preset]} | defaults | departing.get(preset, {})


_shared_values = cache(preset_values)


def preset_of(settings: Settings) -> dict[str, Any]:
    """Not to be changed, since callers share it."""
    return _shared_values(
        settings.preset, settings.extension("dataset"), settings.input, settings.is_pretrained, bool(settings.scenes)
    )


def recipe_of(router: Extension, preset: str) -> dict[str, Any]:
    """The options that a router asks to start from. The papers' presets have their own."""
    return router.declared("recipe", {}) if preset in FAIR_PRESETS else {}


def is_small_network(settings: Settings) -> bool:
    return settings.preset in SMALL_PRESETS and settings.input == "images" and not settings.is_pretrained


def departures(settings: Settings) -> dict[str, Any]:
    """The settings of the protocol that differ from the preset's. A network with no router is a row, not a protocol."""
    preset = preset_of(settings)
    names = CHOICES.keys() - _NOT_PROTOCOL - (set() if settings.has_router else {"model"})
    names -= {name for name in ONLY_IF_TAKEN if not settings.takes(name)}
    names -= {"stride"} - {*settings.extension("backbone").declared("takes", ())}
    values = {
        name: settings.extension(name).label if name in EXTENSIBLE else getattr(settings, name)
        for name in CHOICES
        if name in names
    }
    return {name: value for name, value in values.items() if value != preset[name]}


def option_departures(settings: Settings, all_options: dict[str, Any]) -> dict[str, Any]:
    """The router's options that differ from the preset's, or else from the router's defaults."""
    preset = recipe_of(settings.extension("router"), settings.preset) | preset_of(settings)["options"]
    values = {name: all_options[name] for name in preset if name in all_options} | settings.options
    return {name: values[name] for name in sorted(values) if (name, values[name]) not in preset.items()}


class Extent(NamedTuple):
    """How much data a run has."""

    train_images: int
    test_images: int | None  # before any limit; None if that is not known
    size: tuple[int, int] | None  # of an image before any crop


def simplest(settings: Settings, extent: Extent) -> Settings:
    """The same run, as near to its preset as it can be put: limits that the data never reaches are dropped."""
    if settings.folds:  # whose extents differ from seed to seed
        return settings
    preset, changes = preset_of(settings), dict[str, Any]()
    if settings.batch_size >= extent.train_images:
        changes["batch_size"] = max(preset["batch_size"], extent.train_images)
    if settings.epochs and settings.max_steps:
        epoch_steps = math.ceil(extent.train_images / settings.batch_size)
        if settings.max_steps >= settings.epochs * epoch_steps:
            changes["max_steps"] = None
        else:
            changes["epochs"] = preset["epochs"] if (preset["epochs"] or 0) * epoch_steps > settings.max_steps else None
    if settings.test_limit and extent.test_images and settings.test_limit >= extent.test_images:
        changes["test_limit"] = preset["test_limit"] if (preset["test_limit"] or 0) >= extent.test_images else None
    if extent.size == (settings.crop, settings.crop) and preset["crop"] is None:
        changes["crop"] = None
    return settings.model_copy(update=changes) if changes else settings
