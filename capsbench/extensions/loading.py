"""Running an extension's source, to get its class."""

import linecache
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import reduce
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any, SupportsIndex, TypeVar

from platformdirs import user_cache_path

from capsbench.errors import UserError, describe
from capsbench.extensions.finding import Extension, builtin, builtin_package, builtin_source, file_of, find, installed
from capsbench.extensions.fingerprint import source_hash
from capsbench.migration import migrated_source

T = TypeVar("T")

# By source: classes that were handed over in this process. Each gives None once it is no longer what its source says.
given_classes: dict[str, Callable[[], type | None]] = {}


def load_class(extension: Extension, base: type[T]) -> type[T]:
    """The one subclass of `base` that the extension defines."""
    kind, name, source, _ = extension
    if source is None and file_of(name) not in builtin(kind):
        raise UserError(f"This capsbench has no {extension.title}. Upgrade it.")
    if source is not None:
        _trust(source)
    loaded: Any
    if source in (None, builtin_source(kind, name)):
        loaded = import_module(f"{builtin_package(kind)}.{builtin(kind)[file_of(name)].stem}")
    elif name in installed(kind) and find(kind, name).source == source:
        loaded = installed(kind)[name].load()  # imported, so that it can reach the rest of its package
    else:
        loaded = (source in given_classes and given_classes[source]()) or run_source(extension)
    found = [loaded] if isinstance(loaded, type) else leaf_classes(loaded, base)
    if len(found) != 1 or not issubclass(found[0], base):
        count = sum(issubclass(each, base) for each in found)
        raise UserError(
            f"The {extension.title} must define one subclass of capsbench.{base.__name__}, and defines {count}."
        )
    for attribute in getattr(base, "literals", ()):
        if extension.declared(attribute, getattr(base, attribute)) != getattr(found[0], attribute):
            raise UserError(f"The {extension.title} must write out `{attribute}` as a literal, in its own class.")
    return found[0]


def run_source(extension: Extension) -> ModuleType:
    """Once in a process."""
    source = extension.source or ""
    module = ModuleType(f"capsbench_{extension.kind}_{source_hash(source)[:12]}")
    if module.__name__ in sys.modules:
        return sys.modules[module.__name__]
    filename = f"{module.__name__}/{extension.name}.py"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    vars(module)["__extension__"], sys.modules[module.__name__] = extension, module
    try:
        exec(compile(migrated_source(source), filename, "exec"), vars(module))
    except Exception as error:
        del sys.modules[module.__name__]
        frames = traceback.extract_tb(error.__traceback__)
        where = "".join([f" at line {frame.lineno}" for frame in frames if frame.filename == filename][-1:])
        raise UserError(f"The {extension.title} fails to load{where}: {describe(error)}") from error
    return module


def leaf_classes(module: ModuleType, base: type) -> list[type]:
    classes = {
        value
        for value in vars(module).values()
        if isinstance(value, type) and issubclass(value, base) and value.__module__ == module.__name__
    }
    return [each for each in classes if not any(each in other.__mro__[1:] for other in classes)]


class PicklesWithSource:
    """For layers. Another process could not import a class whose file was run here, so its pickle holds the file."""

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        if extension := getattr(sys.modules.get(type(self).__module__), "__extension__", None):
            return _new_instance, (extension, type(self).__qualname__), self.__getstate__()
        return super().__reduce_ex__(protocol)


def _new_instance(extension: Extension, name: str) -> Any:
    found: Any = reduce(getattr, name.split("."), run_source(extension))
    return found.__new__(found)


def _trust(source: str) -> None:
    with suppress(OSError):
        _marker(source).parent.mkdir(parents=True, exist_ok=True)
        _marker(source).touch()


def is_trusted(source: str) -> bool:
    """A record may come from anyone, so the code in it runs unasked only if this user has run it before."""
    return _marker(source).exists()


def _marker(source: str) -> Path:
    return user_cache_path("capsbench") / "known-routers" / source_hash(source)
