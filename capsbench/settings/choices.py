"""Checking what a user chose."""

import json
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from typing import Annotated, Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from capsbench.errors import invalid, unknown
from capsbench.extensions.finding import Extension
from capsbench.settings.definition import CHOICES, EXTENSIBLE

# Settings by name, and a router's options as "options.NAME".
Choices = dict[str, Any]
OPTION = "options."
SHORTHANDS = ("iterations", "detach", "zero_logit", "shared_weights")  # options that may be given as settings are


def check_choice(name: str, value: Any, from_text: bool = False) -> Any:
    """A setting's value with its right type. Only text from the command line is converted to a number."""
    if name not in CHOICES:
        raise unknown("setting", name, CHOICES)
    if isinstance(value, Extension):
        return value
    if isinstance(value, str) and name not in (*EXTENSIBLE, "group", "label_column", "start_from"):
        value = value.strip().lower()
    try:
        return _adapter(name).validate_python(value, strict=not from_text)
    except ValidationError as error:
        raise invalid(error, name) from error


def literal(text: str) -> Any:
    """A number, true or false as such, and anything else as text."""
    with suppress(ValueError):
        return json.loads(text)
    return text


def as_options(options: Mapping[str, Any]) -> Choices:
    return {OPTION + name: value for name, value in options.items()}


def router_options(choices: Mapping[str, Any]) -> dict[str, Any]:
    return {name.removeprefix(OPTION): value for name, value in choices.items() if name.startswith(OPTION)}


@cache
def _adapter(name: str) -> TypeAdapter[Any]:
    field = CHOICES[name]
    kind: Any = Annotated[(field.annotation, *field.metadata)] if field.metadata else field.annotation
    return TypeAdapter(kind, config=ConfigDict(allow_inf_nan=False))
