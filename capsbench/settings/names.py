"""How data sets are named and ordered, and the router that the others are compared with."""

from functools import cache
from pathlib import Path
from typing import NamedTuple

from capsbench.errors import UserError
from capsbench.extensions.finding import TORCHVISION, Extension, builtin, find

BASELINE = "none"  # unless a report is told otherwise


class FoundData(NamedTuple):
    name: str
    extension: Extension | None = None  # None for the user's own images, which are at `path`
    path: str | None = None


@cache
def builtin_datasets() -> tuple[str, ...]:
    """In the order of the tables."""
    return tuple(sorted(builtin("dataset"), key=lambda name: Extension("dataset", name).declared("column", 99)))


def spoken(label: str, is_subject: bool = False) -> str:
    """In a sentence, `none` would read as "nothing"."""
    if label.partition(" ")[0] != BASELINE:
        return label
    return ("the no-routing baseline" if is_subject else "no routing") + label.removeprefix(BASELINE)


def controls() -> list[str]:
    """The built-in networks that have no router. Each is a row of the tables, as a router is."""
    return [name for name in builtin("model") if "router" not in Extension("model", name).declared("takes", ())]


def find_dataset(reference: str | Extension) -> FoundData:
    """A name wins over a path: `./mnist` is the folder. A path's name is never a built-in one."""
    if isinstance(reference, str) and reference.startswith(TORCHVISION):
        return FoundData(reference, None, reference)
    try:
        found = find("dataset", reference)
        return FoundData(f"{found.name}.py" if found.path else found.name, found)
    except UserError:
        path = Path(str(reference)).expanduser()
        if path.suffix.lower() == ".py":
            raise
        if reference and path.exists():
            path = path.resolve()
            return FoundData(f"{path.name}/" if path.is_dir() else path.name, None, str(path))
        if len(path.parts) > 1 or path.suffix:
            raise UserError(f"The data set {reference} does not exist.") from None
        raise
