"""A folder's image files, without the clutter that systems and archives leave."""

import re
import unicodedata
from pathlib import Path
from typing import NamedTuple

from PIL import Image

CLUTTER = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "__pycache__"}
MASK = re.compile(r"(?i)[-_. ](mask|seg|segmentation|gt|anno|annotation)([-_ ]?\d+)?$")
MASK_FOLDERS = ("masks", "mask", "segmentations")


class Listing(NamedTuple):
    """One split."""

    origin: str
    files: list[tuple[str, Path]]  # each with its class
    groups: list[str] | None = None


class Tree(NamedTuple):
    path: Path
    images: list[Path]  # that lie directly in it
    others: list[Path]
    folders: list["Tree"]

    @classmethod
    def read(cls, path: Path) -> "Tree":
        readable = {suffix for suffix, kind in Image.registered_extensions().items() if kind in Image.OPEN}
        tree = cls(path, [], [], [])
        for entry in sorted(path.iterdir(), key=lambda entry: composed(entry.name)):
            if entry.name.startswith((".", "~$")) or entry.name.lower() in CLUTTER:
                continue
            if entry.is_dir():
                tree.folders.append(cls.read(entry))
            else:
                (tree.images if entry.suffix.lower() in readable else tree.others).append(entry)
        return tree

    def without_masks(self) -> tuple["Tree", list[Path]]:
        """And the masks: `X_mask.png` beside `X.png`, and a folder `masks` beside `images`."""
        stems = {file.stem for file in self.images}
        names = {folder.name.lower() for folder in self.folders}
        masks = [file for file in self.images if (twin := MASK.sub("", file.stem)) != file.stem and twin in stems]
        folders: list[Tree] = []
        for folder in self.folders:
            is_masks = folder.name.lower() in MASK_FOLDERS and "images" in names
            kept, own = (None, folder.all_images()) if is_masks else folder.without_masks()
            folders, masks = folders + ([kept] if kept else []), masks + own
        left_out = set(masks)
        return self._replace(images=[file for file in self.images if file not in left_out], folders=folders), masks

    @property
    def name(self) -> str:
        return composed(self.path.name)

    @property
    def branches(self) -> list["Tree"]:
        """Its folders that hold images, at any depth."""
        return [folder for folder in self.folders if folder.images or folder.branches]

    def all_images(self) -> list[Path]:
        files = self.images + [file for folder in self.folders for file in folder.all_images()]
        return sorted(files, key=lambda file: [composed(part) for part in file.parts])

    def all_others(self) -> list[Path]:
        return self.others + [file for folder in self.folders for file in folder.all_others()]

    def unwrapped(self) -> "Tree":
        """Past any folders that only hold the next, as unpacking leaves them."""
        branches = self.branches
        return branches[0].unwrapped() if len(branches) == 1 and branches[0].branches else self


def composed(text: str) -> str:
    """macOS stores accents apart from their letters; the name is the same for all that."""
    return unicodedata.normalize("NFC", text.encode(errors="replace").decode())
