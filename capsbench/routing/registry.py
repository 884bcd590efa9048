"""Building a router, and checking its options."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from capsbench.errors import UserError, invalid
from capsbench.extensions.finding import Extension, find
from capsbench.extensions.loading import load_class
from capsbench.routing.router import Router, Shape


def make_router(
    name: str | Path | type[Router],
    /,
    children: int,
    parents: int,
    in_dim: int = 8,
    out_dim: int = 16,
    types: int = 1,
    *,
    grid: tuple[int, int] | None = None,
    **options: Any,
) -> Router:
    """A router for any network: `router(u)` takes [B, children, in_dim] and gives `.pose` and `.presence`.

    `name` is a built-in or installed router, a .py file or a class. The children may lie on a `grid` of
    height and width, row by row, with `types` of them at each position. With `shared_weights=True` it takes any
    number of children. `router(u, mask=mask)` leaves out those whose mask is false.
    """
    router = router_of_shape(name, Shape(children, parents, in_dim, out_dim, types, grid), options)
    if router.options.shared_weights:
        _ = router.child_axes  # now, since a compiled or exported call could not find them
    return router


def router_of_shape(name: str | Path | type[Router], shape: Shape, options: Mapping[str, Any]) -> Router:
    kind = name if isinstance(name, type) else router_class(find("router", str(name)))
    shown = name.__name__ if isinstance(name, type) else Path(name).stem
    return kind(shape, check_options(shown, kind, options))


def router_class(extension: Extension) -> type[Router]:
    return load_class(extension, Router)


def check_options(name: str, kind: type[Router], options: Mapping[str, Any]) -> Router.Options:
    if lacking := lacking_options(name, kind, options):
        raise UserError(next(iter(lacking.values())))
    try:
        checked = kind.Options.model_validate(options)
    except ValidationError as error:
        raise invalid(error) from error
    for option, value in options.items():
        if isinstance(value, bool) and not isinstance(getattr(checked, option), bool):
            raise UserError(f"{option} cannot be {value}: it is not a switch.")
    return checked


def lacking_options(name: str, kind: type[Router], options: Iterable[str]) -> dict[str, str]:
    """A message for each of `options` that the router does not have."""
    known = kind.Options.model_fields
    return {
        option: f"The router {name!r} has no option {option!r}. Its options: {', '.join(sorted(known))}."
        for option in options
        if option not in known
    }
