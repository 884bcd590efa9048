"""Finding a router by name, file or entry point, and building it."""

import linecache
import sys
import traceback
from collections.abc import Iterable, Mapping
from functools import cache
from importlib.util import decode_source
from pathlib import Path
from types import ModuleType
from typing import Any

from pydantic import ValidationError

from capsbench.errors import UserError, describe, invalid
from capsbench.routing.router import Router, Shape
from capsbench.settings.names import builtin_routers
from capsbench.settings.router_files import find_router, installed_routers, remember_source
from capsbench.settings.schema import source_hash


def make_router(
    name: str | Path, /, children: int, parents: int, in_dim: int = 8, out_dim: int = 16, types: int = 1, **options: Any
) -> Router:
    """A router for any network: `router(u)` takes [B, children, in_dim] and gives `.pose` and `.presence`.

    `name` is a built-in or installed router, or a .py file. `types` matters only with `shared_weights`.
    """
    found = find_router(str(name))
    kind = router_class(found.name, found.source)
    return kind(Shape(children, parents, in_dim, out_dim, types), check_options(found.name, kind, options))


@cache
def router_class(name: str, source: str | None) -> type[Router]:
    """The class of a built-in router, or the one that `source` defines. This runs `source`."""
    if source is None:
        if name not in builtin_routers():
            raise UserError(f"This capsbench has no router {name!r}. Upgrade it.")
        return _run_source(name, decode_source(builtin_routers()[name].read_bytes()))
    remember_source(source)
    if name in installed_routers() and find_router(name).source == source:
        loaded = installed_routers()[name].load()  # imported, so that it can reach the rest of its package
        return loaded if isinstance(loaded, type) and issubclass(loaded, Router) else _only_router(name, loaded)
    return _run_source(name, source)


def check_options(name: str, kind: type[Router], options: Mapping[str, Any]) -> Router.Options:
    for message in lacking_options(name, kind, options).values():
        raise UserError(message)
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


def _run_source(name: str, source: str) -> type[Router]:
    module = ModuleType(f"capsbench_router_{source_hash(source)[:12]}")
    filename = f"{module.__name__}/{name}.py"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    sys.modules[module.__name__] = module
    try:
        exec(compile(source, filename, "exec"), vars(module))
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        where = "".join([f" at line {frame.lineno}" for frame in frames if frame.filename == filename][-1:])
        raise UserError(f"The router {name!r} fails to load{where}: {describe(error)}") from error
    return _only_router(name, module)


def _only_router(name: str, module: ModuleType) -> type[Router]:
    classes = [
        value
        for value in vars(module).values()
        if isinstance(value, type) and issubclass(value, Router) and value.__module__ == module.__name__
    ]
    leaves = {kind for kind in classes if not any(kind in other.__mro__[1:] for other in classes)}
    if len(leaves) != 1:
        raise UserError(f"{name}.py must define one subclass of capsbench.Router, and defines {len(leaves)}.")
    return leaves.pop()
