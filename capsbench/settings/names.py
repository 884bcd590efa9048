"""The built-in routers and data sets, and how users may spell them."""

import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from capsbench.errors import UserError, unknown

BASELINE = "none"  # the router that a report compares the others with, unless told otherwise
DATASETS = ("mnist", "affnist", "affnist-synth", "fashion-mnist", "cifar10", "multimnist", "digits")


@cache
def builtin_routers() -> dict[str, Path]:
    # A checkout that shadows an installed copy has no `capsbench.variants`, only the folder beside it.
    spec = find_spec("capsbench.variants")
    folder = Path(spec.origin).parent if spec and spec.origin else Path(__file__).parents[2] / "variants"
    return {file.stem: file for file in sorted(folder.glob("[!_.]*.py"))}


def find_dataset(reference: str) -> tuple[str, str | None]:
    """A data set's name and, unless it is built in, its path. A name wins: `./mnist` is the folder."""
    for name in DATASETS:
        if re.sub(r"[-_ ]", "", reference.lower()) == name.replace("-", ""):
            return name, None
    path = Path(reference).expanduser()
    if reference and path.exists():
        path = path.resolve()
        return path.name + ("/" if path.is_dir() else ""), str(path)  # so never a built-in's name
    if len(path.parts) > 1 or path.suffix:
        raise UserError(f"The data set {reference} does not exist.")
    raise unknown("data set", reference, DATASETS)
