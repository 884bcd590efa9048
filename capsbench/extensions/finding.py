"""An extension's name and source, found without running it."""

import ast
import re
import sys
from contextlib import suppress
from functools import cache
from importlib import import_module
from importlib.metadata import EntryPoint, entry_points
from importlib.util import decode_source, find_spec
from pathlib import Path
from typing import Any, NamedTuple

from capsbench.errors import UserError, unknown
from capsbench.extensions.fingerprint import fingerprint
from capsbench.extensions.shipped import SHIPPED

# Each kind's group of entry points, which also names its folder in variants/. Routers lie in variants/ itself.
GROUPS = {
    "router": "routers",
    "dataset": "datasets",
    "backbone": "backbones",
    "model": "models",
    "loss": "losses",
    "optimiser": "optimisers",
    "probe": "probes",
}
TORCHVISION = "torchvision:"  # starts the name of one of its data sets or models
TIMM = "timm:"  # starts the name of one of its models, all of which one built-in backbone serves
TORCHVISION_BACKBONE = """from capsbench.model.torchvision_backbone import TorchvisionBackbone


class Chosen(TorchvisionBackbone):
    model, weights = {!r}, {!r}
"""


class Extension(NamedTuple):
    kind: str
    name: str
    source: str | None = None  # None for a built-in one as it was shipped
    path: str | None = None  # for one that was given as a file

    @property
    def label(self) -> str:
        """As tables name it. Each change to its code has its own label."""
        return f"{self.name}@{fingerprint(self.source)[:6]}" if self.source else self.name

    @property
    def reference(self) -> str:
        """As a command names it."""
        return self.path or self.name

    @property
    def title(self) -> str:
        return f"{noun(self.kind)} {self.name!r}"

    @property
    def summary(self) -> str:
        """The first sentence of its file's docstring."""
        with suppress(SyntaxError):
            text = ast.get_docstring(ast.parse(self.source or builtin_source(self.kind, self.name) or "")) or ""
            return " ".join(re.split(r"\n\n|(?<=\.)(?<!\bal\.)\s+(?=[A-Z])", text)[0].split())
        return ""

    def declared(self, attribute: str, default: Any) -> Any:
        """A literal attribute of its class. The report reads these, and neither runs users' code nor loads torch."""
        return _literals(self.source or builtin_source(self.kind, self.name) or "").get(attribute, default)


def noun(kind: str) -> str:
    return kind.replace("dataset", "data set")


def find(kind: str, reference: str | Extension) -> Extension:
    """By a built-in name, an entry point's name, or the path of a .py file."""
    if isinstance(reference, Extension):
        return reference
    for name, file in builtin(kind).items():
        if letters(name) == letters(file_of(reference)):
            source = None if fingerprint(text := _read(kind, file))[:16] == SHIPPED[kind].get(name) else text
            if f"{name}:" == TIMM and not reference[len(TIMM) :]:
                raise UserError(f"Name one of timm's models, as in {TIMM}vit_small_patch14_dinov2.lvd142m.")
            return Extension(kind, reference if reference.startswith(TIMM) else name, source)
    if reference in installed(kind):
        module = installed(kind)[reference].module
        spec = find_spec(module)
        if not (spec and spec.origin):
            raise UserError(f"The installed {noun(kind)} {reference!r} names a missing module, {module}.")
        return Extension(kind, reference, _read(kind, Path(spec.origin)))
    if kind == "backbone" and (match := re.fullmatch(rf"{TORCHVISION}(\w+)(?::(\w+))?", reference)):
        return Extension(kind, reference, TORCHVISION_BACKBONE.format(*match.groups()))
    if reference.lower().endswith(".py"):
        path = Path(reference).expanduser().resolve()
        return Extension(kind, path.stem, _with_helpers(kind, path), str(path))
    raise unknown(noun(kind), reference, [*builtin(kind), *installed(kind)])


def file_of(name: str) -> str:
    """The built-in extension that serves it."""
    return TIMM.rstrip(":") if name.startswith(TIMM) else name


@cache
def builtin(kind: str) -> dict[str, Path]:
    (folder,) = import_module(builtin_package(kind)).__path__
    return {file.stem.replace("_", "-"): file for file in sorted(Path(folder).glob("[!_.]*.py"))}


def builtin_package(kind: str) -> str:
    return "capsbench.variants" if kind == "router" else f"capsbench.variants.{GROUPS[kind]}"


@cache
def builtin_source(kind: str, name: str) -> str | None:
    return _read(kind, file) if (file := builtin(kind).get(file_of(name))) else None


@cache
def installed(kind: str) -> dict[str, EntryPoint]:
    return {entry.name: entry for entry in entry_points(group=f"capsbench.{GROUPS[kind]}")}


def letters(name: str) -> str:
    return re.sub(r"[-_ ]", "", name.lower())


@cache
def _literals(source: str) -> dict[str, Any]:
    literals = {}
    with suppress(SyntaxError):
        classes = [node for node in ast.parse(source).body if isinstance(node, ast.ClassDef)]
        for line in (line for node in classes for line in node.body):
            match line:
                case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                    with suppress(ValueError):
                        literals[name] = ast.literal_eval(value)
    return literals


def _with_helpers(kind: str, path: Path) -> str:
    """Its source. A last line hashes each module that it imports from its folder, so they name its runs too."""
    sources, waiting = {path: _read(kind, path)}, [path]
    while waiting:
        for name in _imported(sources[waiting.pop()]) - {"capsbench", *sys.stdlib_module_names}:
            for file in {*path.parent.glob(f"{name}.py"), *path.parent.glob(f"{name}/**/*.py")} - sources.keys():
                sources[file] = _read(kind, file)
                waiting.append(file)
    source = sources.pop(path)
    helpers = {file.relative_to(path.parent).as_posix(): fingerprint(text)[:16] for file, text in sources.items()}
    return f"{source}\n__helpers__ = {dict(sorted(helpers.items()))}\n" if helpers else source


def _imported(source: str) -> set[str]:
    with suppress(SyntaxError, ValueError):
        nodes = list(ast.walk(ast.parse(source)))
        names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
        names += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.module and not node.level]
        return {name.partition(".")[0] for name in names}
    return set()


def _read(kind: str, path: Path) -> str:
    try:
        return decode_source(path.read_bytes())  # as Python does: a BOM or CRLF changes nothing
    except OSError as error:
        raise UserError(f"Cannot read the {noun(kind)} {path}: {error.strerror}.") from error
    except (SyntaxError, UnicodeError) as error:
        raise UserError(f"Cannot read the {noun(kind)} {path}: save it as UTF-8.") from error
