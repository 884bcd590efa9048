"""Checking what a user chose, and completing it from the preset."""

from collections.abc import Mapping
from functools import cache
from typing import Annotated, Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from capsbench.errors import invalid, unknown
from capsbench.settings.schema import CHOICES

# Settings by name, and a router's options as "options.NAME".
Choices = dict[str, Any]
OPTION = "options."


def check_choice(name: str, value: Any, from_text: bool = False) -> Any:
    """A setting's value with its right type. Only text from the command line is converted."""
    if name not in CHOICES:
        raise unknown("setting", name, CHOICES)
    if from_text and name not in ("router", "dataset"):
        value = value.strip().lower()
    try:
        return _adapter(name).validate_python(value, strict=not from_text)
    except ValidationError as error:
        raise invalid(error, name) from error


def router_options(choices: Mapping[str, Any]) -> dict[str, Any]:
    return {name.removeprefix(OPTION): value for name, value in choices.items() if name.startswith(OPTION)}


def idle_choices(choices: Mapping[str, Any], values: Mapping[str, Any], own_data: bool) -> dict[str, str]:
    """The choices that could change nothing, given the other values, each with the reason."""
    idle = {}
    if values["recon_weight"] == 0:
        idle["decoder"] = "a reconstruction weight of 0 leaves no decoder"
    if values["backbone"] == "resnet":
        idle["padding"] = "the residual backbone is always padded"
    if values["model"] == "cnn":
        capsules_only = ["router", "backbone", "padding", "primary_divisor", "init", "recon_weight", "decoder"]
        capsules_only += [OPTION + name for name in router_options(choices)]
        idle = dict.fromkeys(capsules_only, "the CNN has no capsules, router or decoder")
    if not own_data:
        idle["image_size"] = "a built-in data set has its own size"
    return {name: reason for name, reason in idle.items() if name in choices}


@cache
def _adapter(name: str) -> TypeAdapter[Any]:
    field = CHOICES[name]
    kind: Any = Annotated[(field.annotation, *field.metadata)] if field.metadata else field.annotation
    return TypeAdapter(kind, config=ConfigDict(allow_inf_nan=False))
