"""A class from a notebook or a script as an extension: written out as one file, or failing that pickled into one."""

import __future__

import ast
import base64
import inspect
import io
import linecache
import re
import sys
import uuid
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from symtable import SymbolTable, symtable
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import torch
from pydantic import BaseModel

from capsbench.console import say
from capsbench.errors import UserError
from capsbench.extensions.finding import Extension, builtin, builtin_package, find, noun
from capsbench.extensions.loading import given_classes, leaf_classes, run_source
from capsbench.routing.router import Router, Shape, squash
from capsbench.training.device import configured

MAX_PICKLE_BYTES = 1_000_000  # each record holds it
PICKLED = """\
# This class reads values that source cannot hold, or Python kept no source of it. It loads in Python {python} only.
import base64, pickle, zlib

{name} = pickle.loads(zlib.decompress(base64.b85decode({content!r})))
{name}.__module__ = __name__
{literals}"""
UNWRITTEN = """\
from capsbench import UserError

# This class could be neither written out nor pickled.
raise UserError("Its class, {digest}, lived only in the process that defined it. Put it in a file to use it elsewhere.")
"""


def from_class(kind: str, given: Any, base: type) -> Extension:
    """The first stored form that is faithful to the class. A class that does anything else is another extension."""
    if not (isinstance(given, type) and issubclass(given, base)):
        raise UserError(
            f"A {noun(kind)} is a name, a .py file or a subclass of capsbench.{base.__name__}, not {given!r:.60}."
        )
    package, _, stem = given.__module__.rpartition(".")
    if package == builtin_package(kind) and stem.replace("_", "-") in builtin(kind):
        return find(kind, stem)
    title = f"The {noun(kind)} {given.__name__}"
    remedy = "Put it in a file, with all that it reads, to avoid that."
    for store, is_source in ((_its_file, True), (_written_out, True), (_pickled_into_source, False)):
        with suppress(Exception):  # any of these may run the user's code
            extension = store(kind, given, base)
            (copy,) = leaf_classes(run_source(extension), base)
            if (not is_source or _outline(copy) == _outline(given)) and _routes_alike(copy, given):
                if extension.path is None:
                    given_classes[extension.source or ""] = _while_unchanged(given)
                if not is_source:
                    say(f"{title} is stored as a pickle, so a later session may not find its runs again. {remedy}")
                return extension
    say(f"{title} cannot be stored, nor told from an edited one, so no earlier run of it is used. {remedy}")
    source = UNWRITTEN.format(digest=uuid.uuid4().hex[:16])
    given_classes[source] = lambda: given
    return Extension(kind, given.__name__, source)


def is_unwritten(source: str | None) -> bool:
    """Such a class can serve in this process only."""
    return source is not None and source.startswith(UNWRITTEN.partition("{")[0])


def _while_unchanged(given: type) -> Callable[[], type | None]:
    def state() -> bytes | None:
        with suppress(Exception):
            return _pickle(given, given.__module__)
        return None

    before = state()
    return lambda: given if before and state() == before else None


def _routes_alike(*kinds: type) -> bool:
    """One forward pass, from the same random draws."""

    def outputs(kind: Any) -> object:
        with configured(torch.device("cpu")):
            torch.default_generator.manual_seed(0)
            try:
                router = kind(Shape(6, 3, 8, 16, 2, (1, 3)), kind.Options()).eval()
                return repr([output.tolist() for output in router(squash(torch.randn(2, 6, 8)))])
            except Exception as error:  # the run will show it
                return type(error)

    return not issubclass(kinds[0], Router) or len(set(map(outputs, kinds))) == 1


def _its_file(kind: str, given: type, base: type) -> Extension:
    """The file that was imported for it alone, so that it is the same run as on the command line."""
    module = sys.modules[given.__module__]
    spec = module.__spec__ if module.__name__ != "__main__" else None
    if not (spec and spec.origin) or getattr(spec, "_initializing", False) or leaf_classes(module, base) != [given]:
        raise LookupError("it has no file of its own")
    return find(kind, spec.origin)


def _written_out(kind: str, given: type, base: type) -> Extension:
    lines = [line for line, _ in _statements(given).values()]
    lines.sort(key=lambda line: not line.startswith(("import ", "from ")))
    return Extension(kind, given.__name__, "\n".join(lines) + "\n")


def _pickled_into_source(kind: str, given: type, base: type) -> Extension:
    if len(content := zlib.compress(_pickle(given, given.__module__))) > MAX_PICKLE_BYTES:
        raise OverflowError("it is too large for a record")
    literals = "".join(f"    {name} = {getattr(given, name)!r}\n" for name in getattr(base, "literals", ()))
    source = PICKLED.format(
        python="{}.{}".format(*sys.version_info),
        name=given.__name__,
        content=base64.b85encode(content).decode(),
        literals=literals and f"\nclass _Declared:  # for the report, which runs no code\n{literals}",
    )
    return Extension(kind, given.__name__, source)


def _statements(given: type) -> dict[str, tuple[str, Any]]:
    """For the class and each name that it needs, in order: the statement that gives it its value, and that value."""
    found: dict[str, tuple[str, Any]] = {}

    def add(name: str, value: Any) -> None:
        if name in found:
            return
        if isinstance(value, ModuleType):
            line = f"import {value.__name__}" + ("" if name == value.__name__ else f" as {name}")
        elif isinstance(value, type | FunctionType) and value.__module__ == given.__module__ and any(_functions(value)):
            node, scope = _definition(value)
            found[name] = "", value  # it may refer to itself
            for other in sorted(_outer_names(symtable(ast.unparse(node), "", "exec")) & scope.keys()):
                add(other, scope[other])
            del found[name]
            line = f"\n{ast.unparse(node)}" + ("" if name == value.__name__ else f"\n{name} = {value.__name__}")
        elif origin := _importable(name, value, given.__module__):
            line = "from {} import {}".format(*origin) + ("" if name == origin[1] else f" as {name}")
        else:
            for parent in getattr(value, "__bases__", ()):
                add(parent.__name__, parent)
            line = f"{name} = {value!r}"  # if this does not give the value back, the outlines differ
        found[name] = line, value

    add(given.__name__, given)
    return found


def _outline(given: type) -> list[Any]:
    """Equal for a class and a faithful copy: their statements, and what those left behind, which may have changed."""

    def of(value: Any) -> Any:
        if isinstance(value, type) and value.__module__ == given.__module__:
            return {name: of(member) for name, member in _members(value).items() if member is not value}
        if type(value).__module__ == given.__module__:
            return of(type(value)), of(vars(value))
        if isinstance(value, FunctionType):
            wrapped = getattr(value, "__wrapped__", None)
            return value.__code__.co_name, of(value.__defaults__), of(value.__kwdefaults__), of(wrapped)
        return _pickle(value, given.__module__)

    return [(line if line.startswith("\n") else name, of(value)) for name, (line, value) in _statements(given).items()]


def _importable(name: str, value: Any, home: str) -> tuple[str, str] | None:
    own = getattr(value, "__name__", name)
    modules = (m for m in ("capsbench", "pydantic", "typing", getattr(value, "__module__", None) or "") if m != home)
    return next(((module, own) for module in modules if getattr(sys.modules.get(module), own, ...) is value), None)


def _definition(value: type | FunctionType) -> tuple[ast.AST, dict[str, Any]]:
    """Its statement, and the variables around it. A notebook knows only the cells of functions."""
    functions = list(_functions(value))
    code, everything = functions[0].__code__, functions[0].__globals__
    tree = ast.parse("".join(linecache.getlines(code.co_filename, everything)))
    # The text may have been edited since. A notebook compiles each statement alone, and to other code.
    parts = [tree, *(ast.Module([line], []) for line in tree.body)]
    flags = __future__.annotations.compiler_flag
    compiled = {c for part in parts for c in _nested(compile(part, "", "exec", code.co_flags & flags, True))}
    if not all(function.__code__ in compiled for function in functions):
        raise LookupError("its source is not what runs")
    node = next(
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.ClassDef | ast.FunctionDef) and node.name == value.__name__
        if min(line.lineno for line in (node, *node.decorator_list)) <= code.co_firstlineno <= (node.end_lineno or 0)
    )
    scope = everything | {base.__name__: base for base in getattr(value, "__bases__", ())}
    return node, scope | {n: v for function in functions for n, v in inspect.getclosurevars(function).nonlocals.items()}


def _functions(value: Any) -> Iterator[FunctionType]:
    """Those that somebody wrote, and not those that a dataclass makes."""
    if isinstance(value, FunctionType):
        yield from (inner for inner in [inspect.unwrap(value)] if inner.__code__.co_filename != "<string>")
    elif isinstance(value, type):
        for member in _members(value).values():
            if getattr(member, "__qualname__", "").startswith(f"{value.__qualname__}."):
                yield from _functions(member)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    yield from (inner for constant in code.co_consts if isinstance(constant, CodeType) for inner in _nested(constant))


def _outer_names(table: SymbolTable) -> set[str]:
    own = {symbol.get_name() for symbol in table.get_symbols() if symbol.is_global() and symbol.is_referenced()}
    return own.union(*map(_outer_names, table.get_children()))


def _members(kind: type) -> dict[str, Any]:
    """What the class's own body defines."""
    found = {
        name: getattr(value, "__func__", None) or getattr(value, "fget", value)
        for name, value in vars(kind).items()
        if isinstance(value, FunctionType) or not name.startswith(("__", "_abc"))
    }
    return found | (
        {name: repr(field) for name, field in kind.model_fields.items()} if issubclass(kind, BaseModel) else {}
    )


class _Pickler(cloudpickle.Pickler):
    """Leaves out what differs from one session to the next, and takes a cached function by value too."""

    classes: list[type]

    def reducer_override(self, value: Any) -> Any:
        if type(value) is torch.Tensor:
            return torch.from_numpy, (value.numpy(force=True).copy(),)
        if hasattr(type(value), "cache_clear"):
            return inspect.unwrap, (value.__wrapped__,)
        reduced = super().reducer_override(value)
        if isinstance(value, type) and reduced is not NotImplemented:
            # By its random id, cloudpickle would load the class over the user's own.
            self.classes.append(value)
            build, arguments, *state = reduced
            return build, tuple(None if re.fullmatch("[0-9a-f]{32}", str(a)) else a for a in arguments), *state
        if isinstance(value, CodeType):
            return self.dispatch_table[CodeType](value.replace(co_filename="<class>", co_firstlineno=1))
        return reduced


def _pickle(value: Any, home: str) -> bytes:
    """With all of the module `home` that it refers to."""
    pickler, module = _Pickler(out := io.BytesIO()), sys.modules[home]
    pickler.classes = []
    cloudpickle.register_pickle_by_value(module)
    try:
        pickler.dump(value)
    finally:
        cloudpickle.unregister_pickle_by_value(module)
    content = out.getvalue()
    for number, kind in enumerate(pickler.classes):  # pydantic names a class by its address
        content = content.replace(address := b"%d" % id(kind), (b"%d" % number).zfill(len(address)))
    return content
