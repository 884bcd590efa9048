"""The base class of every data set."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

from capsbench.data.download import Archive


class DataSource:
    """A subclass writes `load`. The attributes are read without running the file, so they are written as literals."""

    input: ClassVar[str] = "images"  # or "capsules"
    defaults: ClassVar[dict[str, Any]] = {}  # settings that suit these images, such as {"flip": True}
    presets: ClassVar[dict[str, dict[str, Any]]] = {}  # where it departs from a preset
    note: ClassVar[str] = ""  # goes under each table of its accuracy
    image: ClassVar[tuple[int, int] | None] = None  # channels and side, for `bench --dataset`
    overlapping: ClassVar[int] = 1  # the images in one scene, likewise
    difficulty: ClassVar[dict[str, float]] = {}  # its place on a ladder of data sets, for the figure of that
    column: ClassVar[int] = 99  # a built-in one's place in the tables
    version: ClassVar[int] = 1  # raised when a built-in one makes other images from the same files
    earlier: ClassVar[dict[str, str]] = {}  # what tables call its earlier versions, by the start of their hashes

    literals = ("input", "defaults", "presets")

    def archives(self, data_dir: Path) -> Sequence[Archive]:
        """What must be fetched and verified before `load`."""
        return ()

    def load(self, data_dir: Path) -> Any:
        """A `Dataset`; or arrays or torch data sets, as `capsbench.train` takes them."""
        raise NotImplementedError(f"{type(self).__name__} needs a method load(self, data_dir)")
